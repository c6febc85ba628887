//! Hangs, mismatches and stragglers after the start-up.

mod gloo;
mod quiet;

use crate::support::{Lab, MASTER, Program, Running, in_tests, torch};

/// One rank of tests/programs/training_loop.py on real Gloo.
fn rank(lab: &Lab, rank: usize, arguments: &str) -> Program {
    Program::new(&[&torch("python"), &in_tests("programs/training_loop.py")])
        .args(&Vec::from_iter(arguments.split(' ')))
        .env("RANK", rank)
        .env("WORLD_SIZE", lab.network.hosts.len())
        .env("MASTER_ADDR", MASTER)
        .env("MASTER_PORT", 29500)
}

fn start(lab: &Lab, arguments: &str) -> Vec<Running> {
    lab.run_each(|host| rank(lab, host, arguments))
}

/// `training_loop.py:LINE`, for the line that has this text.
fn line_with(text: &str) -> String {
    let source = std::fs::read_to_string(in_tests("programs/training_loop.py")).unwrap();
    format!("training_loop.py:{}", source.lines().position(|line| line.contains(text)).unwrap() + 1)
}
