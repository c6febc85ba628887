//! Unpacks packages of other Debian releases, mostly for guests. Nothing is installed on the host.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::install;

/// Its C library must be no older than the cross compiler's.
const USERLAND_SUITE: &str = "trixie";
const USERLAND: &[&str] = &["busybox-static", "dash", "iproute2", "libgcc-s1", "nftables"];

#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    Amd64,
    Arm64,
    /// With 16 KiB pages, the largest that Debian builds for.
    Arm64LargePages,
}

impl Flavour {
    fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
            Self::Arm64LargePages => "arm64-16k",
        }
    }

    fn architecture(self) -> &'static str {
        if self == Self::Amd64 { "amd64" } else { "arm64" }
    }
}

/// The folder that a Debian `suite`'s kernel is unpacked in.
pub fn kernel(sh: &Shell, suite: &str, flavour: Flavour) -> Result<PathBuf> {
    let name = match flavour {
        Flavour::Amd64 => format!("kernel-{suite}"),
        _ => format!("kernel-{}-{suite}", flavour.name()),
    };
    install::once(sh, &name, |dir| {
        let apt = Apt::new(sh, dir, suite, flavour.architecture())?;
        let (private, newest) = (&apt.options, format!("linux-image-{}", flavour.name()));
        let depends = cmd!(sh, "apt-cache {private...} depends {newest}").read()?;
        let package = depends
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Depends: "))
            .find(|package| package.starts_with("linux-image-"))
            .with_context(|| format!("{suite} has no kernel package"))?;
        apt.unpack(sh, &["download", package], dir)?;
        if dir.join("usr/lib/modules").exists() {
            cmd!(sh, "ln -s usr/lib {dir}/lib").run()?;
        }
        let release = package.trim_start_matches("linux-image-");
        Ok(cmd!(sh, "/sbin/depmod --basedir {dir} {release}").run()?)
    })
}

/// The folder that an aarch64 guest's programs and their libraries are unpacked in.
pub fn arm64_userland(sh: &Shell) -> Result<PathBuf> {
    with_dependencies(sh, "userland-arm64", "arm64", USERLAND)
}

/// The folder that RCCL is unpacked in, with the C library that it needs.
pub fn rccl(sh: &Shell) -> Result<PathBuf> {
    with_dependencies(sh, "rccl", "amd64", &["librccl1"])
}

fn with_dependencies(
    sh: &Shell,
    name: &str,
    architecture: &str,
    packages: &[&str],
) -> Result<PathBuf> {
    install::once(sh, &format!("{name}-{USERLAND_SUITE}"), |dir| {
        let fetch = ["install", "--download-only", "--yes", "--no-install-recommends"];
        Apt::new(sh, dir, USERLAND_SUITE, architecture)?.unpack(
            sh,
            &[&fetch, packages].concat(),
            dir,
        )
    })
}

/// An apt that knows one suite of one architecture, and shares no state with the host's.
struct Apt {
    state: PathBuf,
    options: Vec<String>,
}

impl Apt {
    fn new(sh: &Shell, dir: &Path, suite: &str, architecture: &str) -> Result<Self> {
        install::debian(sh, &["debian-archive-keyring"])?;
        let state = dir.join("apt");
        sh.create_dir(state.join("lists/partial"))?;
        sh.create_dir(state.join("archives/partial"))?;
        let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
        sh.write_file(
            state.join("sources.list"),
            format!("deb [signed-by={keyring}] {} {suite} main\n", mirror(sh)?),
        )?;
        let options = vec![
            format!("-oDir::Etc::SourceList={}/sources.list", state.display()),
            "-oDir::Etc::SourceParts=/dev/null".into(),
            format!("-oDir::State={}", state.display()),
            format!("-oDir::Cache={}", state.display()),
            "-oDir::State::Status=/dev/null".into(),
            format!("-oAPT::Architecture={architecture}"),
            format!("-oAPT::Architectures={architecture}"),
            "-oAPT::Sandbox::User=root".into(),
            "-oDebug::NoLocking=true".into(),
        ];
        let private = &options;
        cmd!(sh, "apt-get {private...} update -qq").run()?;
        Ok(Self { state, options })
    }

    /// Unpacks into `dir` the packages that `apt-get FETCH...` downloads.
    fn unpack(&self, sh: &Shell, fetch: &[&str], dir: &Path) -> Result<()> {
        let private = &self.options;
        let in_archives = sh.push_dir(self.state.join("archives"));
        cmd!(sh, "apt-get {private...} -qq {fetch...}").run()?;
        for file in sh.read_dir(".")? {
            if file.extension().is_some_and(|kind| kind == "deb") {
                cmd!(sh, "dpkg -x {file} {dir}").quiet().run()?;
            }
        }
        drop(in_archives);
        Ok(sh.remove_path(&self.state)?)
    }
}

/// The Debian mirror that this machine already uses, or `DEBIAN_MIRROR`.
pub fn mirror(sh: &Shell) -> Result<String> {
    if let Ok(mirror) = sh.var("DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    let format = "$(REPO_URI)";
    let targets = cmd!(sh, "apt-get indextargets --no-release-info --format {format}").read()?;
    let mirror = targets.lines().find(|uri| uri.trim_end_matches('/').ends_with("/debian"));
    Ok(mirror.context("apt uses no Debian mirror; set DEBIAN_MIRROR to one")?.into())
}
