//! Gets root for the recorder and for nothing else.

use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{self, Uid};

use super::account::Account;
use super::helpers::{detached, own_program};
use super::{private_address, sudo};
use ranksnoop_recorder::link;

const CAP_SYS_ADMIN: u64 = 1 << 21;
const CAP_PERFMON_AND_BPF: u64 = 1 << 38 | 1 << 39;

/// A recorder that was started before root was given up, or why there is none.
pub type EarlyRecorder = Option<Result<UnixStream>>;

/// Whose processes the recorder of `sudo ranksnoop` may follow.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// For a wrapper, which the caller can debug as any process of theirs.
    Caller,
    Everyone,
}

pub fn is_root() -> bool {
    unistd::geteuid().is_root()
}

/// Starts a recorder, which does nothing until it is sent a request.
pub fn start_recorder() -> Result<UnixStream> {
    if is_root() { start_as_root(None) } else { through_sudo() }
}

fn start_as_root(for_user: Option<Uid>) -> Result<UnixStream> {
    let held = procfs::process::Process::myself()?.status()?.capeff;
    ensure!(
        held & CAP_SYS_ADMIN != 0 || held & CAP_PERFMON_AND_BPF == CAP_PERFMON_AND_BPF,
        "tracing needs CAP_BPF and CAP_PERFMON, which this root user lacks. In a container, start \
         it with --privileged, or run ranksnoop on the host"
    );
    let (ours, theirs) = UnixStream::pair()?;
    spawn_recorder(theirs, for_user)?;
    Ok(ours)
}

/// Under `sudo ranksnoop`, root is used to start a recorder and given up whether or not that works.
/// It must be called before any thread is started.
pub fn recorder_under_sudo(reach: Reach) -> Result<EarlyRecorder> {
    let Some(caller) = sudo::caller()? else { return Ok(None) };
    let environment = sudo::Environment::of_caller();
    let recorder = start_as_root((reach == Reach::Caller).then_some(caller.uid));
    caller.assume()?;
    if reach == Reach::Caller {
        nix::sys::prctl::set_dumpable(true)?;
        environment.into_iter().for_each(sudo::Environment::restore);
    }
    Ok(Some(recorder))
}

/// For a command that records nothing here: under sudo, it goes on as the caller would have.
/// It must be called before any thread is started.
pub fn give_up_sudo() -> Result<()> {
    let Some(caller) = sudo::caller()? else { return Ok(()) };
    let environment = sudo::Environment::of_caller();
    caller.assume()?;
    environment.into_iter().for_each(sudo::Environment::restore);
    Ok(())
}

/// As [`recorder_under_sudo`] for root, on behalf of a user whose processes alone the recorder may follow.
pub fn recorder_for(user: &Account) -> Result<EarlyRecorder> {
    let recorder = start_as_root(Some(user.uid));
    user.assume().map(|()| Some(recorder))
}

fn spawn_recorder(collector: UnixStream, for_user: Option<Uid>) -> Result<()> {
    let mut command = own_program(&["internal", "record"]);
    command.args(for_user.map(|uid| uid.to_string()));
    command.env_clear().stdin(OwnedFd::from(collector)).stdout(Stdio::null());
    detached(&mut command).spawn().map(drop).context("cannot start the recorder")
}

/// sudo must be gone before the job starts: with `use_pty` it would swallow the job's input. So
/// what it runs connects back, leaves a detached recorder behind and exits.
fn through_sudo() -> Result<UnixStream> {
    let (name, address) = private_address()?;
    let listener = UnixListener::bind_addr(&address)?;
    let Ok(output) = sudo::elevate(&["record", &name])?.output() else { bail!(sudo::MISSING) };
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "tracing needs root, and sudo did not grant it ({}). {}",
        complaint.lines().last().unwrap_or("no reason given"),
        sudo::remedy()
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
    spawn_recorder(collector, None)
}
