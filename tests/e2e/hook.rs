//! What `run` still sees once the hook on system calls has come off.

use crate::support::{Lab, Program, Running, all_succeed, nccl_library, stop_all};

/// Whether the first host's capture says that the hook came off, back on, and so on.
fn changes(lab: &Lab) -> Vec<bool> {
    lab.events("event", "syscall-hook").iter().map(|event| event["on"] == true).collect()
}

/// A job on two hosts that has trained, waits at the gate with the hooks off, and then takes `steps`.
fn settled(lab: &Lab, ranks: usize, steps: &[&str]) -> Vec<Running> {
    let steps = [&["init", "reduce", "gate"], steps].concat();
    let start = |rank| {
        lab.run(
            rank * 2 / ranks,
            Program::train(rank, ranks, &steps).env("GLOO_SOCKET_IFNAME", "eth0"),
        )
    };
    let mut job: Vec<_> = (0..ranks).map(start).collect();
    job.iter_mut().for_each(|rank| _ = rank.wait_for("at the gate"));
    wait_for_hooks_off(lab);
    job
}

fn wait_for_hooks_off(lab: &Lab) {
    (0..lab.network.hosts.len()).for_each(|host| lab.wait_until_unhooked(host));
}

#[test]
fn a_late_subgroup_whose_first_rank_is_missing() {
    let lab = Lab::new(2);
    let mut job = settled(&lab, 4, &["upper_half_without_its_first"]);
    lab.open_gate();
    // The lower half has gone on to a collective, which shows who it is that the subgroup lacks.
    lab.wait_for_finding("[rank-missing]: rank 2 of 4");
    stop_all(&mut job);
    lab.report().names_ranks("rank-missing", &["node1"], "rank 2").says(&[
        "is in hang (train.py:",
        "for the set-up of a Gloo group",
        "for all-reduce 2 of the world",
    ]);
    let alone = lab.report_of(0);
    alone.says(&["after joining the job, for the set-up of a Gloo group", "rank 2 on node1"]);
}

#[test]
fn a_late_group_that_is_whole_is_clean_and_brings_the_hook_back() {
    let lab = Lab::new(2);
    let job = settled(&lab, 2, &["many_groups", "reduce", "finish"]);
    let before = changes(&lab).len();
    lab.open_gate();
    all_succeed(job);
    lab.report().is_clean();
    assert_eq!(changes(&lab).get(before), Some(&true));
}

#[test]
fn a_late_group_that_advertises_loopback() {
    let lab = Lab::new(2);
    lab[1].set_hosts_file("127.0.1.1 node1\n").unwrap();
    let mut job = settled(&lab, 2, &["group_without_interface"]);
    lab.open_gate();
    lab.wait_for_finding("error[loopback-advertised]");
    stop_all(&mut job);
    lab.report().names("loopback-advertised", &["node1"]);
}

#[test]
fn a_late_nccl_communicator_whose_first_rank_is_missing() {
    let lab = Lab::new(2);
    let code = format!(
        "double.await_probes(); double.join('world', rank, 2).all_reduce(1); print('trained')\n{}\
         if rank == 0: double.shared_id('late', rank); time.sleep(3600)\n\
         double.join('late', rank, 2)",
        lab.gate("late")
    );
    let mut job = lab.run_each(|rank| Program::on_double(&nccl_library("2.21.5"), rank, &code));
    job.iter_mut().for_each(|rank| _ = rank.wait_for("trained"));
    wait_for_hooks_off(&lab);
    lab.open("late");
    lab.wait_for_finding("[rank-missing]");
    stop_all(&mut job);
    lab.report().names_ranks("rank-missing", &["node0"], "rank 0");
}
