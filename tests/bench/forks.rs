//! What probes cost as they go in and out: with 256 forked workers of a process that has NCCL, and
//! when a debugger attaches.

use crate::statistics::heading;
use crate::support::guest::Guest;
use crate::support::{Lab, RANKSNOOP, nccl_library, provided};

const WORKERS: u32 = 256;
const NCCL_NEEDS: [&str; 6] =
    ["stdc++.so.6", "gcc_s.so.1", "m.so.6", "rt.so.1", "dl.so.2", "pthread.so.0"];

fn script(ranksnoop: &str, job: &str) -> String {
    format!(
        "{job} forks {WORKERS}; echo ===
         {ranksnoop} -v run -- {job} forks {WORKERS} 2>&1 | grep -v joins; echo ===
         {ranksnoop} run -- {job} debug 2>&1"
    )
}

fn print(kernel: &str, output: &str) {
    let [untraced, traced, debugged] = Vec::from_iter(output.split("==="))[..] else {
        panic!("{output}")
    };
    let measured = |output: &str, name| {
        output.lines().find_map(|line| line.split_once(name)).unwrap().1.trim().to_owned()
    };
    let out = measured(debugged, "out after: ");
    for (tracer, output, out) in [("untraced", untraced, ""), ("ranksnoop run", traced, &out)] {
        let probed = output.matches(" functions of ").count();
        let [fork, map] = ["fork: ", "mmap: "].map(|name| measured(output, name));
        println!("| {kernel} | {tracer} | {probed} | {fork} | {map} | {out} |");
    }
}

pub fn compare(lab: &Lab) {
    let library = nccl_library("2.21.5").display().to_string();
    let program = lab.nccl_user(&library, &[]).arguments.remove(0);
    let columns = [
        "Kernel",
        "Tracer",
        "Probed",
        "A sibling's fork",
        "The parent's mmap",
        "Out for a debugger",
    ];
    heading(&format!("{WORKERS} forked workers, for 20 s"), &columns);
    let here = script(RANKSNOOP, &format!("{program} {library}"));
    print("This", &lab.sh(0, &format!("cd {}; {here}", lab.path(""))));

    let needed = NCCL_NEEDS.map(|name| format!("/lib/x86_64-linux-gnu/lib{name}")).join(" ");
    for kernel in provided("RANKSNOOP_TEST_KERNELS") {
        let guest =
            Guest::new(&kernel, "tcp_diag", &[&program]).with_files(&format!("{library} {needed}"));
        let inside = script("ranksnoop", &format!("nccl_user {library}"));
        let emulator = guest.emulator("", &format!("( {inside} ) 2>&1 | cat; poweroff -f"));
        // With one processor the kernel has nobody to wait for as it takes a probe out.
        print(
            guest.release(),
            &lab.sh(0, &format!("{emulator} -smp 2 -m 2048 -nic none </dev/null")),
        );
    }
}
