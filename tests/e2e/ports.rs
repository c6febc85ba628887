//! `port-in-use`, `port-race` and `port-shared`.

use crate::support::{
    Lab, MASTER, PYTHON, Program, nccl_libraries, nccl_library, squatter, wait_until,
};

/// Leaves the kernel only these ports to hand out.
fn narrow(lab: &Lab, low: u16, high: u16) {
    lab.sh(0, &format!("echo {low} {high} > /proc/sys/net/ipv4/ip_local_port_range"));
}

fn open_gate(lab: &Lab) {
    narrow(lab, 32768, 60999);
    lab.open_gate();
}

/// Real PyTorch, then each real NCCL, as the one rank of a job that needs port 40000.
fn victims(lab: &Lab) -> Vec<Program> {
    let nccl = nccl_libraries().into_iter().map(|library| {
        lab.nccl(&library, "job", 0, 1).env("NCCL_COMM_ID", format!("{MASTER}:40000"))
    });
    [Program::train(0, 1, &[]).env("MASTER_PORT", 40000)].into_iter().chain(nccl).collect()
}

fn for_each_victim(test: impl Fn(&Lab, Program)) {
    for index in 0..=nccl_libraries().len() {
        let lab = Lab::new(2);
        test(&lab, victims(&lab).swap_remove(index));
    }
}

#[test]
fn a_holder_older_than_the_recording_is_named_and_the_printed_fix_works() {
    for_each_victim(|lab, victim| {
        let holder = lab.outsider(0, squatter(40000));
        lab.run(0, victim.clone()).fails();
        let report = lab.report();
        report
            .names("port-in-use", &["node0"])
            .is("proven")
            .says(&[&format!("pid {}, /usr/bin/python3", holder.0.id()), "was already listening"]);
        let (name, value) = report.setting();
        lab.run(0, victim.env(&name, value)).succeeds();
    });
}

#[test]
fn a_holder_that_only_bound() {
    let lab = Lab::new(1);
    let holder = lab.outsider(
        0,
        Program::python(
            "s = socket.socket(); s.bind(('', 29500)); print('ready'); time.sleep(3600)",
        ),
    );
    lab.run(0, Program::python("socket.create_server(('', 29500))")).fails();
    lab.report()
        .names("port-in-use", &["node0"])
        .says(&[&format!("pid {}", holder.0.id()), "without listening"]);
}

#[test]
fn torchrun_c10d_hides_the_failure_and_hangs() {
    let lab = Lab::new(1);
    let _holder = lab.outsider(0, squatter(29400));
    let agent = Program::torchrun(
        "--nnodes 2 --rdzv-backend c10d --rdzv-id job --rdzv-endpoint node0:29400",
        &[],
    );
    let mut job = lab.run(0, agent);
    job.wait_for_live("port-in-use");
    lab.report().names("port-in-use", &["node0"]);
}

#[test]
fn a_thief_by_bind_to_any_port_that_is_gone_by_the_report() {
    for_each_victim(|lab, victim| {
        let mut job = lab.run(
            0,
            lab.gated(victim).under(&["sh", "-c", "\"$@\"; echo failed; exec sleep 3600", "sh"]),
        );
        job.wait_for("ready");
        narrow(lab, 40000, 40000);
        let thief = lab.outsider(0, squatter(0));
        let pid = thief.0.id();
        open_gate(lab);
        job.wait_for("\nfailed\n");
        drop(thief);
        job.stop();
        lab.report().names("port-race", &["node0"]).is("proven").says(&[
            "bind(:0)",
            &format!("pid {pid}, /usr/bin/python3"),
            "was killed by SIGKILL",
        ]);
    });
}

#[test]
fn gloo_takes_the_stores_port_within_one_process() {
    let lab = Lab::new(1);
    narrow(&lab, 40000, 40000);
    lab.run(0, Program::train(0, 1, &["bind_any_port", "init"]).env("MASTER_PORT", 40000)).fails();
    lab.report()
        .names("port-race", &["node0"])
        .says(&["bind(:0) had handed it to the same process", "40000-40000"]);
}

#[test]
fn a_thief_by_outgoing_connection_open_or_in_time_wait() {
    let connect = "s = socket.create_connection(('192.168.77.2', 9100))";
    for (ending, reason) in [
        ("print('ready'); time.sleep(3600)", "had it as its source port"),
        ("s.shutdown(1); s.recv(1); print('ready')", "still in TIME_WAIT"),
    ] {
        for_each_victim(|lab, victim| {
            let _service = lab.outsider(
                1,
                Program::python(
                    "s = socket.create_server(('', 9100)); print('ready'); s.accept()[0].recv(1)",
                ),
            );
            let mut job = lab.run(0, lab.gated(victim));
            job.wait_for("ready");
            narrow(lab, 40000, 40000);
            let thief = lab.outsider(0, Program::python(&format!("{connect}; {ending}")));
            open_gate(lab);
            job.fails();
            lab.report().names("port-race", &["node0"]).says(&[
                reason,
                &format!("pid {}, /usr/bin/python3", thief.0.id()),
                "connected to 192.168.77.2:9100",
            ]);
        });
    }
}

#[test]
fn a_time_wait_entry_older_than_the_recording() {
    let lab = Lab::new(1);
    narrow(&lab, 40000, 40000);
    let leave_entry = "s = socket.create_server(('', 9100)); c = socket.create_connection(('127.0.0.1', 9100)); c.close(); s.accept()[0].recv(1)";
    lab.spawn(0, Program::python(leave_entry)).succeeds();
    lab.run(0, Program::python("socket.create_server(('', 40000))")).fails();
    lab.report().names("port-race", &["node0"]).says(&["TIME_WAIT, with no owner"]);
}

#[test]
fn a_waiting_torch_rank_connects_to_itself() {
    let lab = Lab::new(1);
    narrow(&lab, 40000, 40000);
    let rank = |rank| Program::train(rank, 2, &[]).env("MASTER_PORT", 40000);
    let mut waiting = lab.run(0, rank(1));
    waiting.wait_for("Ping failed");
    lab.run(0, rank(0)).fails();
    waiting.stop();
    lab.report().names("port-race", &["node0"]).says(&["rank 1 had connected to itself"]);
}

#[test]
fn failures_that_are_got_over_are_no_fault() {
    let lab = Lab::new(1);
    let _holder = lab.outsider(0, squatter(8265));
    let scan = "for port in 8265, 8266:\n try: s = socket.create_server(('', port))\n except OSError: pass\nsys.exit(1)";
    lab.run(0, Program::python(scan)).fails();
    lab.report().is_quiet();
}

#[test]
fn two_nccl_jobs_with_one_comm_id() {
    for library in nccl_libraries() {
        for both_traced in [false, true] {
            let lab = Lab::new(1);
            let root =
                |job| lab.nccl(&library, job, 0, 2).env("NCCL_COMM_ID", format!("{MASTER}:29400"));
            let mut other =
                if both_traced { lab.run(0, root("other")) } else { lab.spawn(0, root("other")) };
            wait_until("it listens", || lab.sh(0, "ss -ltn").contains(":29400"), || other.output());
            let mut ours = lab.run(0, root("ours"));
            let named = || (ours.output() + &other.output()).contains("error[port-shared]");
            wait_until("it is named", named, || ours.output());
            ours.stop();
            other.stop();
            lab.report()
                .names("port-shared", &["node0"])
                .says(&["shares 192.168.77.1:29400", "NCCL_COMM_ID"]);
        }
    }
}

#[test]
fn ports_that_are_shared_by_design() {
    let (lab, library) = (Lab::new(1), nccl_library("2.32"));
    let waiting = lab.spawn(0, lab.nccl(&library, "other", 0, 1).env("STAY", 1));
    wait_until("RAS listens", || lab.sh(0, "ss -ltn").contains(":28028"), || waiting.output());
    lab.run(0, lab.nccl(&library, "ours", 0, 1)).succeeds();
    let workers = "s = socket.create_server(('', 8000), reuse_port=True)\n\
                   if os.fork(): os.wait()\nelse: socket.create_server(('', 8000), reuse_port=True)";
    lab.run(0, Program::python(workers)).succeeds();
    lab.report().is_clean();
}

#[test]
fn a_helper_that_cannot_bind_is_not_the_jobs_fault() {
    let lab = Lab::new(1);
    let _holder = lab.outsider(0, squatter(6006));
    let helper =
        format!("{} -c 'import socket; socket.create_server((\"\", 6006))'; exec \"$@\"", PYTHON);
    let mut job =
        lab.run(0, Program::train(0, 1, &["init", "hang"]).under(&["sh", "-c", &helper, "sh"]));
    job.wait_for("hanging").stop();
    assert!(!job.output().contains("error["));
    lab.report().is_quiet();
}

#[test]
fn a_second_job_in_the_same_folder_gets_its_own_finding() {
    let lab = Lab::new(1);
    let mut first = lab.run(0, Program::train(0, 1, &["init", "hang"]));
    first.wait_for("hanging");
    assert!(lab.run(0, Program::train(0, 1, &[])).fails().contains("error[port-in-use]"));
    assert!(!first.output().contains("error["));
}
