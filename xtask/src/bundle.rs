//! Puts the GPU check and all that it needs, except PyTorch, in one folder.

use std::path::Path;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::install;

/// What makes the hosts and the redirect. A GPU machine's image often has neither.
const TOOLS: [&str; 2] = ["ip", "nft"];

/// `binaries` is the folder in which Cargo left `ranksnoop` and `gpu-check`.
pub fn assemble(sh: &Shell, binaries: &Path, bundle: &Path) -> Result<()> {
    install::debian(sh, &["iproute2", "nftables"])?;
    sh.remove_path(bundle)?;
    sh.create_dir(bundle)?;
    sh.copy_file(binaries.join("gpu-check"), bundle.join("check"))?;
    sh.copy_file(binaries.join("ranksnoop"), bundle)?;
    for file in ["tests/gpu/rank.py", "tests/programs/topology.xml"] {
        sh.copy_file(file, bundle)?;
    }
    TOOLS.iter().try_for_each(|tool| carry(sh, tool, bundle))?;
    Ok(cmd!(sh, "chmod -R a+rx {bundle}/tools").quiet().run()?)
}

/// Copies a program of this machine's with its libraries and their loader, so that it runs on any.
fn carry(sh: &Shell, tool: &str, bundle: &Path) -> Result<()> {
    let program = ["/usr/sbin", "/sbin", "/usr/bin", "/bin"]
        .map(|folder| Path::new(folder).join(tool))
        .into_iter()
        .find(|path| path.exists())
        .with_context(|| format!("{tool} is not installed"))?;
    let listing = cmd!(sh, "ldd {program}").read()?;
    let libraries = || listing.split_whitespace().filter(|word| word.starts_with('/'));
    let lib = sh.create_dir(bundle.join("lib"))?;
    sh.copy_file(&program, &lib)?;
    libraries().try_for_each(|library| sh.copy_file(library, &lib))?;
    let loader = libraries()
        .filter_map(|path| path.rsplit('/').next())
        .find(|name| name.starts_with("ld-"))
        .with_context(|| format!("ldd names no loader for {tool}"))?;
    let script = format!(
        "#!/bin/sh\nlib=${{0%/*}}/../lib\nexec \"$lib/{loader}\" --library-path \"$lib\" \"$lib/{tool}\" \"$@\"\n"
    );
    Ok(sh.write_file(bundle.join("tools").join(tool), script)?)
}
