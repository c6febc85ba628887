//! `attach`, to jobs that were stuck before it began. `--all` and `--cgroup` are tried in guests.

use nix::sys::signal::{Signal, kill};

use crate::support::steering::Stopped;
use crate::support::user::{add_user, as_ada};
use crate::support::{
    Lab, MASTER, Outcome, PYTHON, Program, Running, in_tests, nccl_library, squatter, stop_all,
    wait_until,
};

/// Starts a PyTorch rank on each host, untraced.
fn untraced(lab: &Lab, steps: &[&str]) -> [Running; 2] {
    [0, 1].map(|rank| lab.spawn(rank, Program::train(rank, 2, steps)))
}

fn to(lab: &Lab, job: &Running) -> Program {
    lab.attachment(&["--pid", &job.pid().to_string()])
}

fn without_bpf(program: Program) -> Program {
    program.under(&[PYTHON, &in_tests("programs/without_bpf.py")])
}

/// Attaches until it prints `sign`, and then presses Ctrl-C.
fn until(lab: &Lab, host: usize, attachment: Program, sign: &str) -> Outcome {
    let mut attached = lab.spawn(host, attachment);
    attached.wait_for(sign);
    kill(attached.pid(), Signal::SIGINT).unwrap();
    Outcome::printed_by(&mut attached)
}

/// The same verdict with eBPF, with no system-call hook, and from snapshots alone.
fn at_each_depth(lab: &Lab, host: usize, job: &Running, code: &str) -> [Outcome; 3] {
    [
        to(lab, job).args(&["--light"]),
        without_bpf(to(lab, job).args(&["--duration", "170"])),
        to(lab, job),
    ]
    .map(|attachment| {
        let _ = std::fs::remove_dir_all(lab.path("captures"));
        until(lab, host, attachment, &format!("error[{code}]"))
    })
}

#[test]
fn a_rank_that_waits_on_loopback() {
    let lab = Lab::new(2);
    lab[1].set_hosts_file("127.0.1.1 node1\n").unwrap();
    let [mut victim, guilty] = untraced(&lab, &[]);
    victim.fails();
    let reports = at_each_depth(&lab, 1, &guilty, "loopback-advertised");
    for report in reports.iter().chain([&lab.report()]) {
        report
            .names("loopback-advertised", &["node1"])
            .is("likely")
            .says(&["GLOO_SOCKET_IFNAME=eth0", "history is missing"]);
    }
    reports[0].says(&["--light sees no messages"]);
    assert!(reports[1].says(&["going on with snapshots alone"]).json["lost_events"].is_null());
}

#[test]
fn a_rank_behind_a_firewall() {
    let lab = Lab::new(2);
    crate::firewalls::filter(&lab[0], "ip", "input", "drop");
    let ranks = untraced(&lab, &[]);
    lab.wait_for_socket(1, "SYN-SENT.*:[3-6].... *$");
    for report in at_each_depth(&lab, 1, &ranks[1], "firewall-blocked") {
        report.names("firewall-blocked", &[MASTER]).is("likely");
    }
    // Both hosts' captures settle it.
    lab.forget_captures();
    let mut attached = [0, 1].map(|host| lab.spawn(host, to(&lab, &ranks[host])));
    lab.wait_for_finding("error[firewall-blocked]: ");
    stop_all(&mut attached);
    lab.report().names("firewall-blocked", &["node0"]).is("proven").says(&["chain `wall`"]);
}

#[test]
fn a_rank_that_greeted_a_squatter_with_and_without_root() {
    let lab = Lab::new(1);
    add_user(&lab);
    let squatter = lab.outsider(0, squatter(29500));
    let train = Program {
        variables: Program::train(1, 2, &[]).variables,
        ..Program::new(&["python", "train.py"])
    };
    let rank = lab.spawn(0, as_ada(&lab, train));
    lab.wait_for_socket(0, "ESTAB +10 ");
    let reports = at_each_depth(&lab, 0, &rank, "wrong-server");
    for report in reports.iter().chain([&lab.report()]) {
        report.names("wrong-server", &["node0"]).says(&[&format!("pid {}", squatter.0.id())]);
    }
    let snapshot = &reports[2].json["snapshots"][0];
    assert_eq!(snapshot["environment"]["MASTER_PORT"], "29500");
    let waits = |threads: &serde_json::Value| {
        threads["doing"] == "recvfrom" && threads["on"] == "192.168.77.1:29500"
    };
    assert!(snapshot["threads"].as_array().unwrap().iter().any(waits), "{snapshot}");

    let own = as_ada(
        &lab,
        Program::new(&[
            "ranksnoop",
            "attach",
            "--format",
            "json",
            "--duration",
            "170",
            "--pid",
            &rank.pid().to_string(),
        ]),
    );
    until(&lab, 0, own, "error[wrong-server]")
        .names("wrong-server", &["node0"])
        .says(&["sudo did not grant it"]);
}

#[test]
fn a_node_that_sleeps_between_attempts_to_reach_an_absent_master() {
    let lab = Lab::new(2);
    let agent = lab.spawn(
        1,
        Program::torchrun(&format!("--nnodes 2 --node-rank 1 --master-addr {MASTER}"), &[]),
    );
    lab.wait_for_count(1, "TcpAttemptFails", 2);
    let asleep = Stopped::new(agent.pid());
    let report =
        Outcome::printed_by(&mut lab.spawn(1, to(&lab, &agent).args(&["--duration", "1"])));
    report.says(&["at 192.168.77.1 port 29500, and had no socket", "up to 90 s between attempts"]);
    drop(asleep);
    let report = until(&lab, 1, to(&lab, &agent), "note[no-listener]");
    assert!(!report.text.contains("had no socket"));
}

#[test]
fn a_collective_that_hangs_in_a_black_hole() {
    let lab = crate::paths::jumbo();
    lab.network.switch.sh(crate::paths::TRUNK).unwrap();
    let ranks = untraced(&lab, &["init", "bulk"]);
    lab.wait_for_socket(1, "ESTAB +[0-9]+ +[0-9]{5,} ");
    until(&lab, 1, to(&lab, &ranks[1]), "error[");
    lab.report().names("mtu-black-hole", &["node1"]);
}

#[test]
fn a_hung_nccl_job_with_clean_sockets_by_its_namespace() {
    let (lab, library) = (Lab::new(2), nccl_library("2.21.5"));
    let mut ranks = [0, 1].map(|rank| {
        lab.spawn(
            rank,
            lab.nccl(&library, "job", rank, 2)
                .env("STAY", 1)
                .env("RANK", rank)
                .env("WORLD_SIZE", 2),
        )
    });
    ranks.iter_mut().for_each(|rank| _ = rank.wait_for("hanging"));
    let _bystander = lab.outsider(0, squatter(8080));
    let mut attached = lab.spawn(0, lab.attachment(&["--netns", &lab[0].netns_path()]));
    attached.wait_for("attached to 1 process;");
    lab.wait_for_finding("TCP is not the cause");
    attached.stop();
    let report = lab.report();
    assert_eq!(report.is_quiet().column("snapshots", "nccl_version"), ["2.21.5"]);
    assert_eq!(report.json["verdict"], "inconclusive");
    assert!(!lab.capture_text(0).contains(":8080"));
}

#[test]
fn a_start_up_that_goes_on_after_the_attachment_is_followed_to_its_end() {
    let lab = Lab::new(2);
    let agent = |node| {
        Program::torchrun(&format!("--nnodes 2 --node-rank {node} --master-addr {MASTER}"), &[])
    };
    let head = lab.spawn(0, agent(0));
    lab.wait_for_socket(0, "LISTEN.*:29500");
    let mut attached = lab.spawn(0, to(&lab, &head));
    attached.wait_for("attached to");
    lab.spawn(1, agent(1)).succeeds();
    assert_eq!(
        Outcome::printed_by(&mut attached).lacks_ranks_of(2).column("ranks", "stage")[0],
        "done"
    );
}

#[test]
fn a_container_from_the_host_and_from_inside() {
    let lab = Lab::new(2);
    // node1 stands for the container's network, and node0 for its host.
    let _squatter = lab.outsider(0, squatter(29500));
    let container = lab.spawn(
        1,
        Program::train(1, 2, &[]).under(&["unshare", "--pid", "--kill-child", "--mount-proc"]),
    );
    lab.wait_for_socket(0, "ESTAB +10 ");
    let outer = lab.sh(0, &format!("pgrep -P {}", container.pid()));

    let from_host = until(&lab, 0, to(&lab, &container), "error[wrong-server]");
    assert_eq!(from_host.column("ranks", "pid"), [outer.trim()]);
    let enter = ["nsenter", "--pid", "--mount", "--target", outer.trim()];
    let inside = Outcome::printed_by(
        &mut lab.spawn(1, lab.attachment(&["--pid", "1", "--duration", "9"]).under(&enter)),
    );
    assert_eq!(inside.column("ranks", "pid"), ["1"]);
    for report in [from_host, inside] {
        report.names("wrong-server", &[MASTER]).says(&["\"local\": \"192.168.77.2:"]);
        assert_eq!(report.column("ranks", "host"), ["node1"]);
    }
    kill(container.pid(), Signal::SIGKILL).unwrap();
}

#[test]
fn what_cannot_be_attached_to_is_named() {
    let lab = Lab::new(1);
    let mut gone = lab.spawn(0, Program::new(&["true"]));
    gone.succeeds();
    for (target, phrase) in [
        (["--pid", &gone.pid().to_string()], "there is no process"),
        (["--cgroup", "/no/such"], "is no cgroup"),
        (["--netns", "/proc/self/ns/uts"], "is no network namespace"),
    ] {
        let output = lab.spawn(0, lab.attachment(&target)).ends_with(2);
        assert!(output.contains(phrase), "{output}");
    }
}

#[test]
fn a_process_that_is_exiting_is_left_out_and_the_rest_is_answered() {
    let lab = Lab::new(1);
    let _squatter = lab.outsider(0, squatter(29500));
    // Its main thread has gone and another lingers, so /proc lists it and has nothing to say of it.
    let exiting = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[3600]).start(); ctypes.CDLL(None).pthread_exit(0)";
    let job = lab.spawn(
        0,
        Program::train(1, 2, &[]).under(&[
            "sh",
            "-c",
            &format!("{PYTHON} -c '{exiting}' & \"$@\""),
            "sh",
        ]),
    );
    lab.wait_for_socket(0, "ESTAB +10 ");
    let has_zombie = || lab.sh(0, &format!("ps -o stat= --ppid {}", job.pid())).contains('Z');
    wait_until("its main thread has gone", has_zombie, String::new);
    until(&lab, 0, to(&lab, &job), "error[wrong-server]")
        .names("wrong-server", &["node0"])
        .says(&["is left out: it ended during the snapshot"]);
}
