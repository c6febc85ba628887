//! What a reader gives up before it touches the job's memory.

use std::fs::{self, File};
use std::time::Duration;

use anyhow::Result;
use caps::{CapSet, Capability, CapsHashSet};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{Gid, Uid, alarm, geteuid, setgroups, setresgid, setresuid};
use serde::{Deserialize, Serialize};

use super::Subject;
use crate::proc::Handle;

const LIMITS: [(Resource, u64); 5] = [
    (Resource::RLIMIT_CPU, 5),
    (Resource::RLIMIT_DATA, 256 << 20),
    (Resource::RLIMIT_CORE, 0),
    (Resource::RLIMIT_FSIZE, 0),
    (Resource::RLIMIT_NPROC, 0),
];

#[derive(Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    gid: u32,
    groups: Vec<u32>,
}

impl User {
    pub fn of(process: &Handle) -> Option<Self> {
        let status = process.status()?;
        Some(Self { uid: status.ruid, gid: status.rgid, groups: status.groups })
    }
}

/// It must be called before any thread is started.
pub fn enter(user: &User, subjects: &[Subject], lifetime: Duration) -> Result<()> {
    // The recorder may be gone before the time is up.
    // SAFETY: the default action runs no code of ours.
    unsafe { signal(Signal::SIGALRM, SigHandler::SigDfl) }?;
    SigSet::from(Signal::SIGALRM).thread_unblock()?;
    alarm::set(lifetime.as_secs() as u32);
    for (resource, limit) in LIMITS {
        let limit = limit.min(getrlimit(resource)?.1);
        setrlimit(resource, limit, limit)?;
    }
    prctl::set_no_new_privs()?;
    let permitted = caps::read(None, CapSet::Permitted)?;
    let may_ptrace = permitted.contains(&Capability::CAP_SYS_PTRACE);
    let mut kept = match subjects.first().and_then(Subject::open) {
        Some(rank) if !may_ptrace => shared_with(&rank, permitted).unwrap_or_default(),
        _ => CapsHashSet::new(),
    };
    if geteuid().is_root() && caps::has_cap(None, CapSet::Effective, Capability::CAP_SETUID)? {
        let (uid, gid) = (Uid::from(user.uid), Gid::from(user.gid));
        prctl::set_keepcaps(true)?;
        setgroups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from)))?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
    }
    prctl::set_dumpable(false)?;

    caps::clear(None, CapSet::Effective)?;
    if may_ptrace && needs_ptrace(subjects) {
        kept.insert(Capability::CAP_SYS_PTRACE);
    }
    caps::set(None, CapSet::Permitted, &kept)?;
    Ok(caps::set(None, CapSet::Effective, &kept)?)
}

/// Without CAP_SYS_PTRACE, as in an ordinary container, the kernel lets only the rank's equal read it.
/// The rank gains nothing from a reader with its own capabilities, if they mean the same to both.
fn shared_with(rank: &Handle, mut own: CapsHashSet) -> Option<CapsHashSet> {
    let held = rank.status()?.capprm;
    own.retain(|capability| held & capability.bitmask() != 0);
    let theirs = fs::read_link(rank.path("ns/user")).ok()?;
    (theirs == fs::read_link("/proc/self/ns/user").ok()?).then_some(own)
}

/// Where being the job's user is enough, the kernel keeps a reader from everybody else's memory.
fn needs_ptrace(subjects: &[Subject]) -> bool {
    // Yama logs each attempt that it refuses.
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let rank = subjects.first().and_then(Subject::open);
    scope.is_ok_and(|scope| scope.trim() != "0")
        || rank.is_none_or(|rank| File::open(rank.path("mem")).is_err())
}
