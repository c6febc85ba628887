//! Who can read what `watch` writes, and how much of it stays.

use std::fs;

use super::{as_user, events_of, idle_watch, lone_rank, wait_for_metric};
use crate::support::steering::{RECORDER, Stopped, churn};
use crate::support::{Lab, Program, RANKSNOOP, Running, ranksnoop, stop_all, wait_until};

#[test]
fn a_user_reads_only_their_own_jobs() {
    let lab = Lab::new(1);
    let own_copy = lab.path("ranksnoop");
    lab.sh(0, &format!("chmod 755 {}; cp {RANKSNOOP} {own_copy}", lab.path("")));
    let mut watch = idle_watch(&lab, 0, &[]);
    let wait = format!("while not os.path.exists('{}'): time.sleep(0.01)\n", lab.path("go"));
    let start = |uid: u32, code: &str| {
        let rank =
            lone_rank(uid, &format!("{wait}{code}")).env("MASTER_ADDR", format!("head-of-{uid}"));
        lab.spawn(0, as_user(uid, rank.env("MASTER_PORT", 29500)))
    };
    let mut holder = start(4242, "s = socket.create_server(('', 29500)); time.sleep(3600)");
    let mut victim = start(
        4343,
        "while ':733C ' not in open('/proc/net/tcp').read(): time.sleep(0.01)\nsocket.create_server(('', 29500))",
    );
    watch.wait_for("found a job of user 4242").wait_for("found a job of user 4343");
    lab.open_gate();
    victim.fails();
    watch.wait_for("[slurm-4343] ended; ");
    holder.stop();
    watch.wait_for("[slurm-4242] ended; ");

    let own = lab.path("captures/users/4343");
    let report = |uid| lab.spawn(0, as_user(uid, Program::new(&[&own_copy, "report", &own])));
    let text = report(4343).ends_with(1);
    assert!(
        text.contains("error[port-in-use]") && text.contains(&format!("pid {}", holder.pid())),
        "{text}"
    );
    assert!(report(4242).ends_with(2).contains("Permission denied"));
    let events = lab.sh(0, &format!("zstdcat {own}/*/*"));
    assert!(events.contains("head-of-4343") && !events.contains("head-of-4242"));
    assert!(events.contains(r#""label":"slurm-4343""#));
    lab.spawn(0, as_user(4343, Program::new(&["touch", &format!("{own}/slurm-4343/mine")])))
        .fails();

    // Only the recorder has any privilege.
    for pid in lab.named("ranksnoop") {
        let status = procfs::process::Process::new(pid.as_raw()).unwrap().status().unwrap();
        assert_eq!(status.capprm, 0);
        assert!(pid != watch.pid() || status.ruid != 0);
    }
}

#[test]
fn a_job_that_root_hands_to_a_user_is_that_users() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &[]);
    let wait =
        format!("echo waiting; until [ -e {} ]; do sleep 0.02; done; \"$@\"; exit", lab.path("go"));
    let mut job = lab.spawn(
        0,
        as_user(4242, lone_rank(7, "time.sleep(3600)")).under(&["sh", "-c", &wait, "sh"]),
    );
    watch.wait_for("found a job of user 0");
    lab.open_gate();
    watch.wait_for("[slurm-7] found a job of user 4242");
    job.end_orphans();
    job.status();
    wait_for_metric(&lab, "ranksnoop_jobs", 0.0);
    let events = lab.sh(0, &format!("zstdcat {}/*/*", lab.path("captures/users/4242")));
    assert!(events.contains(r#""uid":4242"#) && !events.contains(r#""uid":0"#), "{events}");
}

#[test]
fn a_job_that_is_found_amid_exec_has_its_label() {
    let lab = Lab::new(1);
    let watch = idle_watch(&lab, 0, &[]);
    for id in 1..=12 {
        let mut job = lab.spawn(0, lone_rank(id, "time.sleep(3600)").under(&["env"; 200]));
        let count = |output: String| output.matches("found a job").count();
        wait_until("it is found", || count(watch.output()) == id as usize, || watch.output());
        assert!(watch.output().contains(&format!("[slurm-{id}] found a job")));
        job.stop();
    }
}

#[test]
fn the_oldest_captures_go_and_nothing_else() {
    let lab = Lab::new(1);
    lab.watch(0, &[]).stop();
    let users = lab.path("captures/users");
    lab.sh(
        0,
        &format!(
            "cd {users}; for job in 1 2 3 4 5 6 7 8; do
             mkdir -p 7/slurm-$job; truncate -s 100K 7/slurm-$job/old.jsonl.zst
             touch -d 2020-01-0$job 7/slurm-$job/old.jsonl.zst
         done
         touch -d 2019-01-01 7/slurm-2/notes.txt ../other.jsonl.zst; chown -R --reference=. ."
        ),
    );
    let mut watch = idle_watch(&lab, 0, &["--keep", "512K"]);
    let left = || lab.sh(0, &format!("cd {users}; echo 7/*/*.zst")).matches("old").count();
    assert_eq!(left(), 4);

    for ids in [100..110, 110..120, 120..130] {
        let mut jobs =
            Vec::from_iter(ids.clone().map(|id| lab.spawn(0, lone_rank(id, "time.sleep(3600)"))));
        ids.clone().for_each(|id| _ = watch.wait_for(&format!("[slurm-{id}] found a job")));
        stop_all(&mut jobs);
        ids.for_each(|id| _ = watch.wait_for(&format!("[slurm-{id}] ended; ")));
    }
    wait_for_metric(&lab, "ranksnoop_jobs", 0.0);
    let used = || lab.sh(0, &format!("du -sk {users} | cut -f1")).trim().parse::<u32>().unwrap();
    wait_until("it is within its size", || used() <= 512 && left() < 4, || used().to_string());
    for kept in ["7/slurm-2/notes.txt", "../other.jsonl.zst", "0/slurm-129"] {
        assert!(fs::exists(format!("{users}/{kept}")).unwrap(), "{kept}");
    }
    assert!(!fs::exists(format!("{users}/7/slurm-1")).unwrap());
}

/// Runs ten short jobs of root's at a time, which together take well over 256 KiB.
fn many_short_jobs(lab: &Lab, watch: &mut Running) {
    for ids in [100..110, 110..120, 120..130, 130..140] {
        ids.clone().for_each(|id| drop(lab.spawn(0, lone_rank(id, "exit(1)")).fails()));
        ids.for_each(|id| _ = watch.wait_for(&format!("[slurm-{id}] ended; ")));
    }
    let count = || fs::read_dir(lab.path("captures/users/0")).unwrap().count();
    wait_until("the oldest have gone", || count() < 25, String::new);
}

#[test]
fn one_users_jobs_do_not_push_out_anothers() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &["--keep", "256K"]);
    lab.spawn(0, as_user(4242, lone_rank(7, "import time; time.sleep(1); exit(1)"))).fails();
    watch.wait_for("[slurm-7] ended; ");
    many_short_jobs(&lab, &mut watch);
    assert!(events_of(&lab, 7).contains(r#""event":"end""#));
}

#[test]
fn another_nodes_open_capture_is_not_deleted() {
    let lab = Lab::new(2);
    let [mut busy, mut other] = [0, 1].map(|host| idle_watch(&lab, host, &["--keep", "256K"]));
    let mut job = lab.spawn(1, lone_rank(7, "time.sleep(3600)"));
    other.wait_for("[slurm-7] found a job");
    // So that its capture is the oldest, as it may seem to be through NFS's caches.
    wait_until("it is written", || events_of(&lab, 7).contains("launch"), String::new);
    let stopped = Stopped::new(other.pid());
    many_short_jobs(&lab, &mut busy);
    drop(stopped);
    job.stop();
    other.wait_for("[slurm-7] ended; ");
    assert!(events_of(&lab, 7).contains(r#""event":"end""#));
}

#[test]
fn events_that_a_capture_has_no_room_for_are_counted_as_lost() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &["--keep", "256K"]);
    lab.spawn(0, lone_rank(7, &format!("time.sleep(1)\n{}", churn(3000)))).succeeds();
    watch.wait_for("[slurm-7] ended; ");
    assert!(events_of(&lab, 7).contains(r#""stage":"size-limit""#));
    let is_counted = || super::metric(&lab, "ranksnoop_lost_events_total") > Some(1000.0);
    wait_until("they are counted", is_counted, String::new);
}

#[test]
fn it_says_when_it_is_ready_and_fails_if_its_recorder_dies() {
    let lab = Lab::new(1);
    let ready = lab.path("ready");
    let mut watch = lab.watch(0, &["--ready", &ready]);
    wait_until("it is ready", || fs::exists(&ready).unwrap(), String::new);
    nix::sys::signal::kill(lab.helper(RECORDER), nix::sys::signal::SIGKILL).unwrap();
    assert!(watch.fails().contains("the recorder has ended"));
    assert!(!fs::exists(&ready).unwrap());
}

#[test]
fn bad_options_are_refused_with_a_remedy() {
    let lab = Lab::new(1);
    let (captures, netns) = (lab.path("captures"), lab[0].netns_path());
    let refusal = |options: &[&str]| {
        let watch = Program::new(&[RANKSNOOP, "watch", "--netns", &netns, "--dir", &captures]);
        lab.spawn(0, watch.args(options)).ends_with(2)
    };
    assert!(refusal(&["--metrics", &lab.path("nowhere/m.prom")]).contains("a folder that exists"));
    assert!(refusal(&["--metrics", &lab.path("")]).contains("no plain file"));
    assert!(ranksnoop(&["watch", "--keep", "1K"]).2.contains("at least 256K"));
    lab.sh(0, &format!("mkdir {captures} {0}; ln -s {0} {captures}/users", lab.path("theirs")));
    assert!(refusal(&[]).contains("Name another folder"));
    assert_eq!(lab.sh(0, &format!("stat -c %u {}", lab.path("theirs"))), "0\n");
    lab.sh(0, &format!("rm {captures}/users; mkdir -p {captures}/users/ada"));
    let refusal = refusal(&[]);
    assert!(refusal.contains("Name another folder") && !refusal.contains("chown"), "{refusal}");
}
