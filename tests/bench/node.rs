//! What `watch` takes of a node with many jobs.

use std::fs;
use std::time::{Duration, Instant};

use crate::footprint::{PARTS, parts};
use crate::statistics::heading;
use crate::support::{Lab, Program, Running, stop_all, wait_until};

fn start(lab: &Lab, options: &[&str]) -> Running {
    let _ = fs::remove_dir_all(lab.path("captures"));
    lab.watch(0, &[&["--metrics", &lab.path("metrics")], options].concat())
}

fn metric(lab: &Lab, name: &str) -> f64 {
    let text = fs::read_to_string(lab.path("metrics")).unwrap();
    let value = |line: &str| line.strip_prefix(&format!("ranksnoop_{name} "))?.parse().ok();
    text.lines().find_map(value).unwrap()
}

pub fn eight_jobs(lab: &Lab) {
    let (mut watch, began) = (start(lab, &[]), Instant::now());
    let rank = |index: usize| {
        let program = Program::train(index % 2, 2, &["init", "work"]).env("TRAIN_COMPUTE", 0.2);
        lab.spawn(0, program.env("MASTER_PORT", 29500 + index / 2).env("SLURM_JOB_ID", index / 2))
    };
    let mut ranks: Vec<_> = (0..16).map(rank).collect();
    ranks.iter_mut().for_each(|rank| _ = rank.wait_for("at work"));
    println!("\nEight jobs took {:.0?} to get to work.", began.elapsed());
    let columns = ["Seconds", "Jobs", "Seconds hooked", "Share hooked"];
    heading("Eight Gloo jobs of two ranks", &[&columns[..], &PARTS].concat());
    for pause in [10, 60, 120] {
        std::thread::sleep(Duration::from_secs(pause));
        let (seconds, hooked) =
            (began.elapsed().as_secs_f64(), metric(lab, "syscalls_hooked_seconds_total"));
        let (jobs, share) = (metric(lab, "jobs"), hooked / seconds * 100.0);
        println!("| {seconds:.0} | {jobs} | {hooked:.1} | {share:.0}% | {} |", parts(lab));
    }
    stop_all(&mut ranks);
    watch.stop();
}

/// Each job is a rank that makes a few connections, and lives for a second.
pub fn a_thousand_jobs(lab: &Lab) {
    let mut watch = start(lab, &["--keep", "4M"]);
    let code = format!("time.sleep(0.5)\n{}time.sleep(0.5)", crate::support::steering::churn(20));
    let rank = Program::python(&code).env("RANK", 0).env("WORLD_SIZE", 1);
    let columns = ["Jobs", "Concluded", "Events lost", "Folder, KiB", "Descriptors"];
    heading("Short jobs, eight at a time", &[&columns[..], &PARTS].concat());
    for done in (8..=2000).step_by(8) {
        let batch = (done - 8..done).map(|id| lab.spawn(0, rank.clone().env("SLURM_JOB_ID", id)));
        Vec::from_iter(batch).iter_mut().for_each(|job| drop(job.succeeds()));
        if [104, 504, 1000, 2000].contains(&done) {
            wait_until("they are over", || metric(lab, "jobs") == 0.0, String::new);
            let concluded = watch.output().matches("] ended; ").count();
            let folder = lab.sh(0, &format!("du -sk {} | cut -f1", lab.path("captures")));
            let count = |pid| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
            let descriptors: usize = lab.named("'ranksnoop.*'").into_iter().map(count).sum();
            let (lost, folder) = (metric(lab, "lost_events_total"), folder.trim());
            println!(
                "| {done} | {concluded} | {lost} | {folder} | {descriptors} | {} |",
                parts(lab)
            );
        }
    }
    watch.stop();
}
