//! One command for many hosts. The tests of `--all-nodes` are with the rest of Slurm's.

mod kubernetes;
mod pods;
mod probe;
mod ssh;
mod stand_ins;

use crate::support::site::Site;
use crate::support::{MASTER, Program, Running, in_tests, torch};

/// tests/programs/training_loop.py with a rank on each of the first nodes, once it is at work.
fn train(site: &Site, ranks: usize, odd_rank: usize) -> Vec<Running> {
    let rank = |rank| {
        let program = Program::new(&[&torch("python"), &in_tests("programs/training_loop.py")])
            .args(&["until-gate", &odd_rank.to_string()])
            .env("RANK", rank)
            .env("WORLD_SIZE", ranks)
            .env("MASTER_ADDR", MASTER)
            .env("MASTER_PORT", 29500);
        site.spawn(rank, program)
    };
    let mut ranks = Vec::from_iter((0..ranks).map(rank));
    ranks.iter_mut().for_each(|rank| _ = rank.wait_for("at work"));
    ranks
}

/// A process that counts as a rank, and costs nothing.
fn idler(site: &Site, node: usize, uid: &str) -> Running {
    let program = Program::new(&["sh", "-c", "echo ready; exec sleep 3600"]).under(&[
        "setpriv",
        "--reuid",
        uid,
        "--regid",
        uid,
        "--clear-groups",
    ]);
    let mut idler = site.spawn(node, program.env("RANK", node).env("WORLD_SIZE", 9));
    idler.wait_for("ready");
    idler
}
