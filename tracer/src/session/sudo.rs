//! Calls sudo, and finds out who called it and with what environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use nix::unistd::{self, Gid, Uid};
use procfs::process::Process;

use super::account::Account;

/// Where the packages put ranksnoop, and where people do.
const INSTALLED: [&str; 2] = ["/usr/bin/ranksnoop", "/usr/local/bin/ranksnoop"];
/// The arguments that a sudo rule allows begin with these.
const ELEVATE: [&str; 2] = ["internal", "elevate"];

/// Follows the path of a program whose file has no name, as a controller's copy on a host has not.
const UNLINKED: &str = " (deleted)";

pub const MISSING: &str =
    "tracing needs root, and sudo is not installed. Run ranksnoop as root, or install sudo";

/// `internal elevate` under sudo, which asks for a password only in a terminal's foreground.
pub fn elevate(arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new("sudo");
    let in_foreground =
        File::open("/dev/tty").is_ok_and(|tty| unistd::tcgetpgrp(tty) == Ok(unistd::getpgrp()));
    command.args((!in_foreground).then_some("-n"));
    command.args(["-p", "[ranksnoop needs root to trace] password for %p: ", "--"]);
    command.arg(program(arguments)?).args(ELEVATE).args(arguments).stdin(Stdio::null());
    Ok(command)
}

/// This program may be a wheel's copy, which no rule must name. So root runs the installed one, if
/// that is allowed and of the same release.
fn program(arguments: &[&str]) -> Result<PathBuf> {
    let own = std::env::current_exe()?;
    let is_allowed = |path: &Path| {
        let mut ask = Command::new("sudo");
        ask.args(["-n", "-l", "--"]).arg(path).args(ELEVATE).args(arguments);
        ask.output().is_ok_and(|answer| answer.status.success())
    };
    let mut installed = INSTALLED.into_iter().map(Path::new).take_while(|path| *path != own);
    let stand_in = installed.find(|path| is_same_release(path) == Some(true) && is_allowed(path));
    // Anybody could put a program of their own at that path.
    ensure!(
        stand_in.is_some() || !own.to_string_lossy().ends_with(UNLINKED),
        "tracing needs root, which never runs a user's temporary copy of ranksnoop. Log in as \
         root, or have this release installed and `{} internal elevate *` allowed",
        INSTALLED[0]
    );
    Ok(stand_in.map_or(own.clone(), Into::into))
}

/// `None` if there is no such program.
fn is_same_release(program: &Path) -> Option<bool> {
    let answer = Command::new(program).arg("--version").output().ok()?;
    Some(answer.stdout == concat!("ranksnoop ", env!("CARGO_PKG_VERSION"), "\n").as_bytes())
}

/// What to do when sudo has refused.
pub fn remedy() -> String {
    match INSTALLED.into_iter().find(|path| is_same_release(Path::new(path)) == Some(false)) {
        Some(other) => {
            format!("{other} is of another release than this ranksnoop, so run that one")
        }
        None => format!(
            "Run from a terminal where sudo can ask for a password, run as root, or ask an \
             administrator to install the package and allow `{} internal elevate *`",
            INSTALLED[0]
        ),
    }
}

/// The ordinary user who ran `sudo ranksnoop`, if that is how this process came to be root.
pub fn caller() -> Result<Option<Account>> {
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    let Some(uid) = number("SUDO_UID").filter(|uid| *uid != 0 && unistd::geteuid().is_root())
    else {
        return Ok(None);
    };
    // The variable outlives `sudo -i`, in whose shell the user means to be root.
    let program = std::env::current_exe()?;
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    // sudo may have been given a link to a file such as `ranksnoop-0.2.0`.
    let names = [name.trim_end_matches(UNLINKED), "ranksnoop"];
    let command = std::env::var_os("SUDO_COMMAND").unwrap_or_default();
    if !names.iter().any(|name| command.to_string_lossy().contains(name)) {
        return Ok(None);
    }
    let mut account = Account::with_uid(Uid::from_raw(uid))?;
    account.gid = number("SUDO_GID").map_or(account.gid, Gid::from_raw);
    Ok(Some(account))
}

pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    /// The one that sudo was called with, and what has been set on purpose since. It takes root.
    pub fn of_caller() -> Option<Self> {
        let parent = |process: &Process| Process::new(process.stat().ok()?.ppid).ok();
        let mut child = Process::myself().ok()?;
        let sudo = loop {
            let process = parent(&child)?;
            let program = std::fs::metadata(format!("/proc/{}/exe", process.pid));
            if program.is_ok_and(|file| file.mode() & libc::S_ISUID != 0)
                && process.stat().ok()?.comm.starts_with("sudo")
            {
                break process;
            }
            child = process;
        };
        let mut variables: BTreeMap<_, _> = sudo.environ().ok()?.into_iter().collect();
        let (from_sudo, words) =
            (child.environ().ok()?, std::fs::read(format!("/proc/{}/cmdline", sudo.pid)).ok()?);
        let was_assigned = |name: &OsStr, value: &OsStr| {
            let assignment = [name.as_bytes(), b"=", value.as_bytes()].concat();
            words.split(|byte| *byte == 0).any(|word| word == assignment)
        };
        variables.extend(std::env::vars_os().filter(|(name, value)| {
            from_sudo.get(name) != Some(value) || was_assigned(name, value)
        }));
        Some(Self(variables))
    }

    /// It must be called before any thread is started, and never as root.
    pub fn restore(self) {
        // SAFETY: there is no other thread yet.
        unsafe {
            libc::clearenv();
            for (name, value) in self.0.iter().filter(|(name, _)| !name.is_empty()) {
                std::env::set_var(name, value);
            }
        }
    }
}
