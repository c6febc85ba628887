//! Tries each thing that a recording needs, by the same code that a recording uses.

use std::path::Path;

use anyhow::Result;

use super::account::Account;
use super::remote::Remote;
use super::{privilege, sudo};
use ranksnoop_recorder::protocol::{Hooks, Setup};
use ranksnoop_recorder::{firewall, preflight};

pub enum Outcome {
    Good(String),
    /// Tracing works, and shows less.
    Limited(String),
    Bad(String),
}

pub fn all(dir: &Path, verbose: bool) -> Vec<(&'static str, Outcome)> {
    let outcome = |result: Result<()>, good: String| {
        result.map_or_else(|error| Outcome::Bad(format!("{error:#}")), |()| Outcome::Good(good))
    };
    let types = preflight::btf();
    let mut checks = Vec::new();
    if types.is_ok() {
        let through =
            if privilege::is_root() { "running as root" } else { "sudo starts the recorder" };
        match privilege::start_recorder() {
            Ok(recorder) => checks.extend([
                ("privilege", Outcome::Good(through.into())),
                ("eBPF", outcome(load(recorder, verbose), "all programs load and attach".into())),
            ]),
            Err(error) => checks.push(("privilege", outcome(Err(error), String::new()))),
        }
    }
    checks.insert(
        0,
        ("kernel", outcome(types, format!("Linux {}, with BTF", preflight::kernel_release()))),
    );
    let as_user = sudo::caller().and_then(|caller| caller.iter().try_for_each(Account::assume));
    checks.push((
        "folder",
        outcome(as_user.and_then(|()| folder(dir)), format!("{} can be written", dir.display())),
    ));
    checks.push((
        "firewall",
        match ["nft", "iptables-save"].into_iter().find_map(firewall::system_program) {
            Some(tool) => Outcome::Good(format!("{} lists the rules", tool.display())),
            None => Outcome::Limited(
                "findings cannot name a firewall rule until nftables is installed".into(),
            ),
        },
    ));
    checks
}

fn load(recorder: std::os::unix::net::UnixStream, verbose: bool) -> Result<()> {
    Remote::new(recorder)?.start(Setup::new(Hooks::Full, verbose)).map(drop)
}

/// Leaves no folder behind that was not there.
fn folder(dir: &Path) -> Result<()> {
    let missing: Vec<_> =
        dir.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).collect();
    let result = super::writer::try_folder(dir);
    missing.into_iter().for_each(|path| drop(std::fs::remove_dir(path)));
    result
}
