//! Builds ranksnoop for aarch64 on an x86-64 machine.

use std::path::PathBuf;

use anyhow::Result;
use xshell::Shell;

use crate::{install, toolchain};

const TARGET: &str = "aarch64-unknown-linux-gnu";
const TARGET_DIR: &str = "target/cross";

/// The path of the binary.
pub fn ranksnoop(sh: &Shell) -> Result<PathBuf> {
    install::debian(sh, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    toolchain::cargo(sh, "build")?
        .args(["--package", "ranksnoop", "-Zbuild-std"])
        .args(["--target", TARGET, "--target-dir", TARGET_DIR])
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        .run()?;
    Ok(sh.current_dir().join(TARGET_DIR).join(TARGET).join("debug/ranksnoop"))
}
