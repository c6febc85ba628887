//! What 256 forked workers of a process that has NCCL cost their parent and the host's other forks.

use crate::statistics::heading;
use crate::support::guest::Guest;
use crate::support::{Lab, nccl_library, provided};

const WORKERS: &str = "256";

fn print(kernel: &str, tracer: &str, output: &str) {
    let measured = |name| output.lines().find_map(|line| line.split_once(name)).unwrap().1;
    let probed = output.matches(" functions of ").count();
    println!(
        "| {kernel} | {tracer} | {probed} | {} | {} |",
        measured("fork: "),
        measured("mmap: ")
    );
}

pub fn compare(lab: &Lab) {
    let library = nccl_library("2.21.5").display().to_string();
    let program = lab.nccl_user(&library, &["forks", WORKERS]);
    let columns = ["Kernel", "Tracer", "Processes probed", "A sibling's fork", "The parent's mmap"];
    heading(&format!("{WORKERS} forked workers, for 20 s"), &columns);
    print("This", "untraced", &lab.spawn(0, program.clone()).succeeds());
    let wrapper = [crate::support::RANKSNOOP, "-v", "run", "--dir", &lab.path("captures"), "--"];
    print("This", "ranksnoop run", &lab.spawn(0, program.clone().under(&wrapper)).succeeds());

    for kernel in provided("RANKSNOOP_TEST_KERNELS") {
        let guest = Guest::new(&kernel, "tcp_diag", &[&program.arguments[0]]);
        let release = guest.release().to_owned();
        let needed =
            "/lib/x86_64-linux-gnu/lib{stdc++.so.6,gcc_s.so.1,m.so.6,rt.so.1,dl.so.2,pthread.so.0}";
        let needed = lab.sh(0, &format!("bash -c 'echo {needed}'"));
        let job = format!("nccl_user {library} forks {WORKERS}");
        let script =
            format!("{job}; echo === traced; ranksnoop -v run -- {job} 2>&1 | grep -v joins");
        let output = guest.with_files(&format!("{library} {}", needed.trim())).run(&script);
        let (untraced, traced) = output.split_once("=== traced").unwrap();
        print(&release, "untraced", untraced);
        print(&release, "ranksnoop run", traced);
    }
}
