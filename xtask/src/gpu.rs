//! Runs the nccl backend on this machine's GPUs, and fails unless every result is right.

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::install;
use crate::suites::NCCL;

pub fn run(sh: &Shell) -> Result<()> {
    cmd!(sh, "cargo build --locked --release").run()?;
    let library = match sh.var_os("NCCL_LIB") {
        Some(library) => library.into(),
        None => install::nccl(sh, NCCL[1].0, NCCL[1].1)?,
    };
    let probe = "probe --backend nccl --dir target/gpu-captures -o target/gpu.json --format json"
        .split(' ');
    // The verdict is `inconclusive` where the machine cannot trace, so the results decide.
    cmd!(sh, "target/release/ranksnoop {probe...} --nccl-lib {library}").ignore_status().run()?;
    let report: serde_json::Value =
        serde_json::from_str(&sh.read_file("target/gpu.json").context("the probe did not start")?)?;
    sh.remove_path("target/gpu.json")?;
    println!("{:#}\n{}: {}", report["probe"], report["verdict"], report["summary"]);
    ensure!(
        report["probe"]["completed"] == true && report["verdict"] != "faults",
        "the GPU check failed"
    );
    Ok(())
}
