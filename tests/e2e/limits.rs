//! `accept-queue-overflow`, `descriptor-limit` and `ports-exhausted`.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{
    Lab, MASTER, PYTHON, Program, Running, all_succeed, nccl_libraries, stop_all,
};

const GROUPS: &[&str] = &["init", "many_groups", "finish"];

fn after(command: &str, program: Program) -> Program {
    program.under(&["sh", "-c", &format!("{command}; exec \"$@\""), "sh"])
}

/// A real store that gets no CPU just as the ranks arrive, and its pid.
fn starved_store(lab: &Lab) -> (Running, Pid) {
    let master = lab.run(0, after("echo $$", Program::train(0, 2, &[])));
    lab.wait_for_socket(0, "^ESTAB +0 .*:29500 +[^ ]+ *$");
    let pid = Pid::from_raw(master.output().lines().next().unwrap().parse().unwrap());
    kill(pid, Signal::SIGSTOP).unwrap();
    (master, pid)
}

/// Eight callers in one process, which give up after `seconds`.
fn crowd(seconds: u32) -> Program {
    let code = format!(
        "callers = [socket.create_connection(('{MASTER}', 29500), {seconds}) for _ in range(8)]"
    );
    Program::python(&code).env("MASTER_ADDR", MASTER).env("MASTER_PORT", 29500)
}

#[test]
fn a_stores_accept_queue_overflows_and_the_printed_fix_works() {
    let lab = Lab::new(2);
    lab.sh(0, "sysctl -w net.core.somaxconn=4");
    let (mut master, store) = starved_store(&lab);
    lab.run(1, crowd(8)).fails();
    master.wait_for_live("accept-queue-overflow");
    kill(store, Signal::SIGCONT).unwrap();
    master.stop();
    let report = lab.report();
    report
        .names("accept-queue-overflow", &["node0"])
        .says(&["port 29500 on node0 overflowed at its limit of 4"]);

    lab.sh(0, &report.command());
    lab.forget_captures();
    let (master, store) = starved_store(&lab);
    lab.run(1, crowd(8)).succeeds();
    kill(store, Signal::SIGCONT).unwrap();
    all_succeed([master, lab.run(1, Program::train(1, 2, &[]))]);
    lab.report().is_clean();
}

#[test]
fn a_store_and_gloo_run_out_of_descriptors_and_the_printed_fix_works() {
    let lab = Lab::new(2);
    let job = |command: &str| {
        [
            lab.run(0, after(command, Program::train(0, 2, GROUPS))),
            lab.run(1, Program::train(1, 2, GROUPS)),
        ]
    };
    let mut ranks = job("ulimit -Sn 48");
    ranks[0].wait_for("error[descriptor-limit]");
    stop_all(&mut ranks);
    let report = lab.report();
    report
        .names("descriptor-limit", &["node0"])
        .says(&["rank 0 ran out of file descriptors at its limit of 48", "TCP sockets among them"]);

    lab.forget_captures();
    all_succeed(job(&format!("ulimit -Sn 48; {}", report.command())));
    lab.report().is_clean();
}

#[test]
fn nccl_runs_out_of_descriptors_at_its_hard_limit() {
    for library in nccl_libraries() {
        let lab = Lab::new(2);
        let rank = |rank| lab.nccl(&library, "job", rank, 2);
        let leak = "import os, sys; [os.dup2(0, n) for n in range(3, 2040)]; os.execv(sys.argv[1], sys.argv[1:])";
        let mut ranks = [
            lab.run(0, rank(0)),
            lab.run(1, after("ulimit -n 2048", rank(1).under(&[PYTHON, "-c", leak]))),
        ];
        ranks[1].wait_for("error[descriptor-limit]");
        stop_all(&mut ranks);
        lab.report().names("descriptor-limit", &["node1"]).says(&["have the hard limit raised"]);
    }
}

#[test]
fn a_shortage_of_descriptors_that_passes_is_a_note() {
    let lab = Lab::new(1);
    let steps = ["use_all_descriptors_for_a_moment", "init", "finish"];
    all_succeed([lab.run(0, after("ulimit -Sn 200", Program::train(0, 1, &steps)))]);
    lab.report().notes(&["descriptor-limit"]);
}

#[test]
fn gloo_runs_out_of_ports_and_the_printed_fix_works() {
    let lab = Lab::new(2);
    lab.sh(0, "sysctl -w net.ipv4.ip_local_port_range='40000 40011'");
    let mut ranks = lab.train(GROUPS);
    ranks[0].wait_for("error[ports-exhausted]");
    stop_all(&mut ranks);
    let report = lab.report();
    report
        .names("ports-exhausted", &["node0"])
        .says(&["is 40000-40011, and 12 of its 12 ports", "fell back to listening on 127.0.0.1"]);

    lab.sh(0, &report.command());
    lab.forget_captures();
    all_succeed(lab.train(GROUPS));
    lab.report().is_clean();
}

#[test]
fn an_outsiders_connections_leave_no_port_to_dial_the_master_from() {
    let lab = Lab::new(2);
    let mut master = lab.run(0, Program::train(0, 2, &[]));
    lab.wait_for_socket(0, "LISTEN.*:29500");
    lab.sh(1, "sysctl -w net.ipv4.ip_local_port_range='40000 40007'");
    let _hog = lab.outsider(1, Program::python(
        "held = [socket.create_server(('', port)) for port in range(40000, 40008)]; print('ready'); time.sleep(3600)",
    ));
    lab.run(1, Program::train(1, 2, &[])).wait_for_live("ports-exhausted").stop();
    master.stop();
    lab.report().names("ports-exhausted", &["node1"]).says(&["EADDRNOTAVAIL", "8 of its 8 ports"]);
}

#[test]
fn a_narrow_range_that_suffices_is_fine() {
    let lab = Lab::new(2);
    lab.sh(0, "sysctl -w net.ipv4.ip_local_port_range='40000 40003'");
    all_succeed(lab.train(&[]));
    lab.report().is_clean();
}
