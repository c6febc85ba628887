//! Builds ranksnoop for aarch64 on an x86-64 machine.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::install;

const TARGET: &str = "aarch64-unknown-linux-gnu";
const TARGET_DIR: &str = "target/cross";

/// The path of the binary.
pub fn ranksnoop(sh: &Shell) -> Result<PathBuf> {
    install::debian(sh, &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    let libraries = cmd!(sh, "rustc --print target-libdir --target {TARGET}").read()?;
    if !sh.path_exists(libraries) {
        cmd!(sh, "rustup target add {TARGET}").run().context(
            "Rust has no standard library for aarch64 here; `cargo xtask vm x86-64` needs none",
        )?;
    }
    cmd!(sh, "cargo build --locked --target {TARGET} --target-dir {TARGET_DIR}")
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
        .run()?;
    Ok(sh.current_dir().join(TARGET_DIR).join(TARGET).join("debug/ranksnoop"))
}
