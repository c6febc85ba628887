//! Builds the GPU check, and runs it on this machine's GPU or on a stub of CUDA.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{bundle, dist, install};

const BUNDLE: &str = "target/gpu-check";
const RESULTS: &str = "target/gpu-results";
const MOST_MEBIBYTES: u32 = 64;

pub enum Device {
    Real,
    Stub,
}

pub fn run(sh: &Shell, device: Device, arguments: &[String]) -> Result<()> {
    bundle::assemble(sh, &dist::compile(sh, &["ranksnoop", "gpu-check"])?, Path::new(BUNDLE))?;
    let usage = cmd!(sh, "du --summarize --apparent-size -m {BUNDLE}").read()?;
    let size: u32 = usage.split('\t').next().unwrap_or_default().parse()?;
    ensure!(size < MOST_MEBIBYTES, "{BUNDLE} has {size} MiB, and must be under {MOST_MEBIBYTES}");
    println!("{BUNDLE} has {size} MiB");

    let (python, stub): (PathBuf, &[&str]) = match device {
        Device::Stub => {
            cmd!(sh, "cargo build --locked --package nccl-double").run()?;
            let python = install::torch_for_cuda(sh)?.join("bin/python");
            (python, &["--rehearse", "target/debug/libnccl_double.so"])
        }
        // sudo would look for python3 on a PATH of its own.
        Device::Real if has_gpu(sh) => {
            (cmd!(sh, "python3 -c 'import sys; print(sys.executable)'").read()?.into(), &[])
        }
        Device::Real => {
            println!("This machine has no GPU, so nothing was checked.");
            println!(
                "Copy {BUNDLE} to one that has, and run as root:\n\n    {BUNDLE}/check {RESULTS}"
            );
            return Ok(());
        }
    };
    let sudo = install::sudo()?;
    Ok(cmd!(
        sh,
        "env {sudo...} {BUNDLE}/check {RESULTS} --python {python} {stub...} {arguments...}"
    )
    .run()?)
}

fn has_gpu(sh: &Shell) -> bool {
    cmd!(sh, "nvidia-smi --list-gpus").ignore_stderr().read().is_ok_and(|list| list.contains("GPU"))
}
