//! Installs what builds and tests need, outside the checkout, once.

use std::env;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

const TORCH: &str = "2.13";

fn uid() -> Result<u32> {
    Ok(std::fs::metadata("/proc/self")?.uid())
}

/// `sudo` with its arguments, or nothing for root.
pub fn sudo() -> Result<&'static [&'static str]> {
    Ok(if uid()? == 0 { &[] } else { &["sudo", "--preserve-env"] })
}

/// A setting with which Cargo builds as the user, and runs what it has built as root.
pub fn root_runner() -> Result<String> {
    Ok(format!("target.'cfg(all())'.runner = {:?}", [&["env"], sudo()?].concat()))
}

fn as_root<'a>(sh: &'a Shell, program: &str) -> Result<Cmd<'a>> {
    let sudo = sudo()?;
    Ok(cmd!(sh, "env DEBIAN_FRONTEND=noninteractive {sudo...} {program}"))
}

pub fn on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join(program).exists())
}

/// Where tools are kept. It is world-readable because some tests run as an ordinary user.
fn tools() -> Result<PathBuf> {
    let default = format!("/var/tmp/ranksnoop-tools-{}", uid()?);
    let dir = PathBuf::from(env::var_os("RANKSNOOP_TOOLS").unwrap_or(default.into()));
    std::fs::DirBuilder::new().recursive(true).mode(0o755).create(&dir)?;
    ensure!(
        dir.symlink_metadata()?.uid() == uid()?,
        "{} belongs to another user; set RANKSNOOP_TOOLS to a folder of your own",
        dir.display()
    );
    Ok(dir)
}

/// The folder of tool `name`, which `make` fills unless an earlier run finished doing so.
pub fn once(sh: &Shell, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let dir = tools()?.join(name);
    let done = dir.join(".complete");
    if !done.exists() {
        sh.remove_path(&dir)?;
        make(&dir).with_context(|| format!("cannot install {name}"))?;
        sh.write_file(done, "")?;
    }
    Ok(dir)
}

pub fn debian(sh: &Shell, packages: &[&str]) -> Result<()> {
    if !on_path("apt-get") {
        eprintln!("no apt-get here; assuming the equivalents of {packages:?} are installed");
        return Ok(());
    }
    let installed = |package: &&str| {
        let format = "${db:Status-Status}";
        let status = cmd!(sh, "dpkg-query -W -f {format} {package}").ignore_stderr().read();
        status.is_ok_and(|status| status == "installed")
    };
    let missing: Vec<_> = packages.iter().copied().filter(|package| !installed(package)).collect();
    if !missing.is_empty() {
        // An unrelated source that is unreachable must not stop the install.
        as_root(sh, "apt-get")?.args(["update", "-qq"]).ignore_status().run()?;
        let install = ["install", "-qq", "--yes", "--no-install-recommends"];
        as_root(sh, "apt-get")?.args(install).args(missing).run()?;
    }
    Ok(())
}

/// A virtual environment that holds `packages`.
pub fn venv(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    once(sh, name, |dir| {
        debian(sh, &["python3-venv"])?;
        cmd!(sh, "/usr/bin/python3 -m venv {dir}").run()?;
        Ok(cmd!(sh, "{dir}/bin/pip install --quiet {packages...}").run()?)
    })
}

/// The prefix of an environment with PyTorch.
pub fn torch(sh: &Shell) -> Result<PathBuf> {
    let name = format!("torch-{TORCH}");
    if !on_path("micromamba") {
        return venv(sh, &name, &[&format!("torch=={TORCH}.*"), "numpy"]);
    }
    conda(sh, &name, &[&format!("pytorch-cpu={TORCH}"), "numpy"])
}

/// The prefix of an environment that holds these packages of conda-forge's.
pub fn conda(sh: &Shell, name: &str, packages: &[&str]) -> Result<PathBuf> {
    once(sh, name, |dir| {
        ensure!(on_path("micromamba"), "it comes from conda-forge; install micromamba");
        let create = "create --yes --quiet --always-copy --channel conda-forge".split(' ');
        Ok(cmd!(sh, "micromamba {create...} --prefix {dir} {packages...}").run()?)
    })
}

/// The interpreter of conda-forge's build of this CPython.
pub fn python(sh: &Shell, version: &str) -> Result<PathBuf> {
    let prefix = conda(sh, &format!("python-{version}"), &[&format!("python={version}")])?;
    Ok(prefix.join("bin/python"))
}

/// The prefix of an environment with the CUDA build of PyTorch that tests/nccl-double can carry.
pub fn torch_for_cuda(sh: &Shell) -> Result<PathBuf> {
    venv(sh, "torch-cuda-2.7.1", &["torch==2.7.1", "numpy"])
}

/// The path of `libnccl.so.2` from one of NVIDIA's wheels.
pub fn nccl(sh: &Shell, wheel: &str, version: &str) -> Result<PathBuf> {
    let dir = once(sh, &format!("nccl-{version}"), |dir| {
        let pip = venv(sh, "pip", &["pip"])?.join("bin/pip");
        Ok(cmd!(sh, "{pip} install --quiet --no-deps --target {dir} {wheel}=={version}").run()?)
    })?;
    Ok(dir.join("nvidia/nccl/lib/libnccl.so.2"))
}
