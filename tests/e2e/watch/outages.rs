//! `watch` outlasts a full disk, a folder that hangs and a helper that is killed.

use nix::sys::signal::{SIGKILL, kill};
use nix::unistd::Pid;

use super::{events_of, idle_watch, lone_rank, metric};
use crate::support::steering::Stopped;
use crate::support::{Lab, Program, squatter, wait_until};

fn refused_its_port(lab: &Lab, id: u32) -> Program {
    lone_rank(id, &(lab.gate("go") + "socket.create_server(('', 29500))")).env("MASTER_PORT", 29500)
}

#[test]
fn a_job_is_diagnosed_and_recorded_whole_although_the_disk_was_full_for_a_while() {
    let lab = Lab::new(1);
    let dir = lab.path("captures");
    lab.sh(0, &format!("mkdir {dir}; mount -t tmpfs -o size=1m none {dir}"));
    let _squatter = lab.outsider(0, squatter(29500));
    let mut watch = idle_watch(&lab, 0, &[]);
    lab.sh(0, &format!("! cat /dev/zero > {dir}/filler"));
    let mut job = lab.spawn(0, refused_its_port(&lab, 7));
    watch.wait_for("No space left on device");
    lab.sh(0, &format!("rm {dir}/filler"));
    lab.open_gate();
    job.fails();
    watch.wait_for("[slurm-7] error[port-in-use]").wait_for("[slurm-7] ended; ");
    let report =
        lab.sh(0, &format!("{} report --format json {dir} || true", crate::support::RANKSNOOP));
    assert!(report.contains("port-in-use") && report.contains("\"partial\": false"), "{report}");

    // This one is over before there is room again.
    lab.sh(0, &format!("! cat /dev/zero > {dir}/filler"));
    lab.spawn(0, lone_rank(8, "exit(1)")).fails();
    watch.wait_for("[slurm-8] ended; ");
    lab.sh(0, &format!("rm {dir}/filler"));
    wait_until("it is written", || events_of(&lab, 8).contains(r#""event":"end""#), String::new);
}

#[test]
fn a_metrics_folder_that_hangs_stops_no_diagnosis() {
    let lab = Lab::new(1);
    let server = lab.remote_folder("remote");
    let _squatter = lab.outsider(0, squatter(29500));
    let mut watch = lab.watch(0, &["--metrics", &lab.path("remote/metrics.prom")]);
    let _hung = Stopped::new(server.pid());
    // It takes this long to fill a pipe of the usual size.
    std::thread::sleep(std::time::Duration::from_secs(10));
    let mut job = lab.spawn(0, refused_its_port(&lab, 7));
    watch.wait_for("[slurm-7] found a job");
    lab.open_gate();
    job.fails();
    watch.wait_for("[slurm-7] error[port-in-use]").stop();
    watch.succeeds();
}

#[test]
fn a_killed_metrics_writer_is_replaced() {
    let lab = Lab::new(1);
    let _watch = idle_watch(&lab, 0, &[]);
    let heartbeat = || metric(&lab, "ranksnoop_heartbeat_timestamp_seconds").unwrap_or(0.0);
    for oldest_or_newest in ["-o", "-n", "-o", "-o"] {
        let find = format!(
            "pgrep --ns $$ --nslist net {oldest_or_newest} -f '^ranksnoop internal publish'"
        );
        kill(Pid::from_raw(lab.sh(0, &find).trim().parse().unwrap()), SIGKILL).unwrap();
        let killed = jiff::Timestamp::now().as_second() as f64;
        wait_until("the heartbeat goes on", || heartbeat() > killed + 2.0, String::new);
    }
}
