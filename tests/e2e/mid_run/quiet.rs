//! Healthy jobs on real Gloo whose ranks differ in their calls or their pace.

use super::start;
use crate::support::{Lab, all_succeed};

fn is_clean(hosts: u8, arguments: &str) {
    let lab = Lab::new(hosts);
    all_succeed(start(&lab, arguments));
    let report = lab.report();
    assert_eq!(report.is_clean().column("collectives", "rank").len(), usize::from(hosts));
}

#[test]
fn a_long_checkpoint_on_rank_0_that_ends() {
    let lab = Lab::new(2);
    let ranks = start(&lab, "checkpoint 0");
    lab.wait_for_finding("note[rank-stalled]: 1 rank waits for rank 0");
    lab.open_gate();
    all_succeed(ranks);
    lab.report().notes(&["rank-stalled"]).says(&["rank 0 on node0 kept the others waiting for"]);
}

#[test]
fn equally_slow_ranks() {
    is_clean(2, "equally-slow");
}

#[test]
fn a_pipeline_with_uneven_sends_and_receives() {
    is_clean(3, "pipeline");
}

#[test]
fn collectives_whose_sizes_differ_by_rank() {
    is_clean(2, "uneven-sizes");
}

#[test]
fn ddps_join() {
    is_clean(2, "join 1");
}

#[test]
fn fsdp() {
    is_clean(2, "fsdp");
}
