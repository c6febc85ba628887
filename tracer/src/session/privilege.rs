//! Gets root for the recorder and for nothing else.

use std::ffi::CString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{self, Gid, Uid, User};

use super::helpers::{detached, own_program};
use super::private_address;
use crate::record::link;

const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON_AND_BPF: u64 = 1 << 38 | 1 << 39;

pub fn is_root() -> bool {
    unistd::geteuid().is_root()
}

/// Starts a recorder, which does nothing until it is sent a request.
pub fn start_recorder() -> Result<UnixStream> {
    if !is_root() {
        return through_sudo();
    }
    let held = procfs::process::Process::myself()?.status()?.capeff;
    ensure!(
        held & CAP_SYS_ADMIN != 0 || held & CAP_PERFMON_AND_BPF == CAP_PERFMON_AND_BPF,
        "tracing needs CAP_BPF and CAP_PERFMON, which this root user lacks. In a container, start \
         it with --privileged, or run ranksnoop on the host"
    );
    let (ours, theirs) = UnixStream::pair()?;
    spawn_recorder(theirs)?;
    Ok(ours)
}

/// Under `sudo ranksnoop`, root is used to start a recorder and given up whether or not that works.
/// It must be called before any thread is started.
pub fn recorder_under_sudo() -> Result<Option<Result<UnixStream>>> {
    let Some(user) = sudo_user()? else { return Ok(None) };
    let recorder = start_recorder();
    become_user(&user).map(|()| Some(recorder))
}

fn spawn_recorder(collector: UnixStream) -> Result<()> {
    let mut command = own_program(&["internal", "record"]);
    command.env_clear().stdin(OwnedFd::from(collector)).stdout(Stdio::null());
    detached(&mut command).spawn().map(drop).context("cannot start the recorder")
}

/// This program under sudo, which asks for a password only in a terminal's foreground.
pub fn sudo() -> Result<Command> {
    let mut command = Command::new("sudo");
    let in_foreground =
        File::open("/dev/tty").is_ok_and(|tty| unistd::tcgetpgrp(tty) == Ok(unistd::getpgrp()));
    command.args((!in_foreground).then_some("-n"));
    command.args(["-p", "[ranksnoop needs root to trace] password for %p: ", "--"]);
    command.arg(std::env::current_exe()?).stdin(Stdio::null());
    Ok(command)
}

pub const NO_SUDO: &str =
    "tracing needs root, and sudo is not installed. Run ranksnoop as root, or install sudo";

/// sudo must be gone before the job starts: with `use_pty` it would swallow the job's input. So
/// what it runs connects back, leaves a detached recorder behind and exits.
fn through_sudo() -> Result<UnixStream> {
    let (name, address) = private_address()?;
    let listener = UnixListener::bind_addr(&address)?;
    let mut sudo = sudo()?;
    let Ok(output) = sudo.args(["internal", "elevate", &name]).output() else { bail!(NO_SUDO) };
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "tracing needs root, and sudo did not grant it ({}). Run from a terminal where sudo can ask \
         for a password, run as root, or ask an administrator to install a root-owned ranksnoop and \
         allow it with the arguments `internal elevate *`",
        complaint.lines().last().unwrap_or("no reason given")
    );
    listener.set_nonblocking(true)?;
    loop {
        let (stream, _) = listener.accept().context("the recorder did not call back")?;
        if link::peer(&stream)?.uid() == 0 {
            return Ok(stream);
        }
    }
}

/// The far side of [`through_sudo`].
pub fn elevate(name: &str) -> Result<()> {
    let collector = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    // The recorder serves whoever listens at that name, so it must be the one who used sudo.
    let invoker = std::env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
    ensure!(invoker == Some(link::peer(&collector)?.uid()), "that socket is another user's");
    spawn_recorder(collector)
}

/// The ordinary user who ran `sudo ranksnoop`, if that is how this process came to be root.
pub fn sudo_user() -> Result<Option<User>> {
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    let Some(uid) = number("SUDO_UID").filter(|uid| *uid != 0 && is_root()) else {
        return Ok(None);
    };
    // The variable outlives `sudo -i`, in whose shell the user means to be root.
    let program = std::env::current_exe()?;
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    if !std::env::var("SUDO_COMMAND").is_ok_and(|command| command.contains(&*name)) {
        return Ok(None);
    }
    let user = User::from_uid(Uid::from_raw(uid))?
        .with_context(|| format!("SUDO_UID {uid} is no user"))?;
    Ok(Some(User { gid: number("SUDO_GID").map_or(user.gid, Gid::from_raw), ..user }))
}

/// Gives up root for good. It must be called before any thread is started.
pub fn become_user(user: &User) -> Result<()> {
    let switch = || -> Result<()> {
        unistd::initgroups(&CString::new(user.name.as_str())?, user.gid)?;
        unistd::setgid(user.gid)?;
        unistd::setuid(user.uid)?;
        // Changing user hides /proc/self from that user.
        Ok(nix::sys::prctl::set_dumpable(true)?)
    };
    switch().with_context(|| format!("cannot become {}", user.name))?;
    // SAFETY: there is no other thread yet.
    unsafe {
        std::env::set_var("HOME", &user.dir);
        std::env::set_var("USER", &user.name);
        std::env::set_var("LOGNAME", &user.name);
    }
    Ok(())
}
