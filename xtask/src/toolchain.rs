//! A private copy of a pinned Rust, which can build the standard library for any target. The user's
//! own is left alone.

use std::env;
use std::path::PathBuf;

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::install;

const RUST: &str = "1.95.0";

pub fn folder(sh: &Shell) -> Result<PathBuf> {
    install::once(sh, &format!("rust-{RUST}"), |dir| {
        let mut rustc = vec!["rustc"];
        if !cmd!(sh, "rustc --version").read()?.contains(RUST) {
            cmd!(sh, "rustup toolchain install {RUST} --profile default -c rust-src").run()?;
            rustc = vec!["rustup", "run", RUST, "rustc"];
        }
        let sysroot = PathBuf::from(cmd!(sh, "env {rustc...} --print sysroot").read()?);
        if !sysroot.join("lib/rustlib/src/rust").exists() {
            if install::on_path("micromamba") {
                let create = "create --yes --quiet --no-deps --channel conda-forge".split(' ');
                cmd!(sh, "micromamba {create...} --prefix {dir} rust-src={RUST}").run()?;
            } else {
                cmd!(sh, "rustup component add rust-src").run()?;
            }
        }
        sh.create_dir(dir)?;
        Ok(cmd!(sh, "cp -r {sysroot}/bin {sysroot}/lib {dir}").run()?)
    })
}

/// Its cargo, which takes `-Zbuild-std`.
pub fn cargo<'a>(sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
    let toolchain = folder(sh)?;
    Ok(cmd!(sh, "{toolchain}/bin/cargo {subcommand} --locked")
        .env("PATH", format!("{}/bin:{}", toolchain.display(), env::var("PATH")?))
        .env("RUSTC", toolchain.join("bin/rustc"))
        .env("RUSTC_BOOTSTRAP", "1")
        .env_remove("LD_LIBRARY_PATH"))
}
