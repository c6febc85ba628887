//! Whether memory stays flat while a job keeps making things that end.

use std::fs::File;
use std::io::Write;

use crate::footprint::{PARTS, parts};
use crate::reporting;
use crate::statistics::heading;
use crate::support::{Lab, Program, RANKSNOOP, torch};

/// Runs `body` under `run` for each `n` up to the last of `counts`, and measures at each of them.
fn repeated(lab: &Lab, title: &str, python: Program, [start, body]: [&str; 2], counts: [u32; 3]) {
    let _ = std::fs::remove_dir_all(lab.path("captures"));
    let code = format!(
        "import os, signal\n{start}\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
for n in range(1, {}):
    {body}
    if n in {counts:?}: print('at', n, 'of', os.getpid(), flush=True); signal.sigwait([signal.SIGUSR1])",
        counts[2] + 1
    );
    let mut job = lab.run(0, python.args(&["-c", &code]));
    heading(title, &[&["After"], &PARTS[..]].concat());
    for count in counts {
        let reached = format!("at {count} of ");
        while !job.output().contains(&reached) {
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
        println!("| {count} | {} |", parts(lab));
        let output = job.output();
        let pid = output.split(&reached).nth(1).and_then(|rest| rest.lines().next()).unwrap();
        lab.sh(0, &format!("kill -USR1 {pid}"));
    }
    println!("\n{}", job.succeeds().lines().rev().nth(1).unwrap());
}

pub fn parents(lab: &Lab) {
    let python = Program::new(&[crate::support::PYTHON]).env("RANK", 0).env("WORLD_SIZE", 1);
    let body = "os.system('/bin/true; :')";
    repeated(lab, "Processes that had a child", python, ["", body], [60_000, 120_000, 180_000]);
}

pub fn groups(lab: &Lab) {
    let mut python = Program::train(0, 2, &[]);
    python.arguments = vec![torch("python")];
    let start = "import torch, torch.distributed as dist
rank = int(os.fork() == 0); dist.init_process_group('gloo', rank=rank, world_size=2)
def once(): group = dist.new_group(); dist.barrier(group); dist.destroy_process_group(group)
while rank:
    try: once()
    except RuntimeError: os._exit(0)";
    repeated(lab, "Gloo groups of two ranks", python, [start, "once()"], [10_000, 20_000, 30_000]);
}

/// Only a later release writes these, so only `report` meets them.
pub fn unknown_events(lab: &Lab) {
    let _ = std::fs::remove_dir_all(lab.path("captures"));
    lab.run(0, Program::new(&["true"])).succeeds();
    let (whole, path) = (lab.capture_text(0), lab.path("later.jsonl"));
    let (start, end) = whole.trim_end().rsplit_once('\n').unwrap();
    heading("Unknown events", &["Events", "Peak memory of `report`, MiB"]);
    for count in [10_000, 1_000_000, 4_000_000] {
        let mut file = std::io::BufWriter::new(File::create(&path).unwrap());
        writeln!(file, "{start}").unwrap();
        (0..count)
            .for_each(|t| writeln!(file, r#"{{"t":{t},"event":"of-a-later-release"}}"#).unwrap());
        writeln!(file, "{end}").unwrap();
        drop(file);
        println!(
            "| {count} | {:.0} |",
            reporting::run(lab, &[RANKSNOOP, "report", &path]).mebibytes
        );
    }
}
