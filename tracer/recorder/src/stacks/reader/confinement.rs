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
    if geteuid().is_root() && caps::has_cap(None, CapSet::Effective, Capability::CAP_SETUID)? {
        let (uid, gid) = (Uid::from(user.uid), Gid::from(user.gid));
        prctl::set_keepcaps(true)?;
        setgroups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from)))?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
    }
    prctl::set_dumpable(false)?;

    caps::clear(None, CapSet::Effective)?;
    let mut kept = CapsHashSet::new();
    if caps::has_cap(None, CapSet::Permitted, Capability::CAP_SYS_PTRACE)? && needs_ptrace(subjects)
    {
        kept.insert(Capability::CAP_SYS_PTRACE);
    }
    caps::set(None, CapSet::Permitted, &kept)?;
    Ok(caps::set(None, CapSet::Effective, &kept)?)
}

/// Where being the job's user is enough, the kernel keeps a reader from everybody else's memory.
fn needs_ptrace(subjects: &[Subject]) -> bool {
    // Yama logs each attempt that it refuses.
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let rank = subjects.first().and_then(Subject::open);
    scope.is_ok_and(|scope| scope.trim() != "0")
        || rank.is_none_or(|rank| File::open(rank.path("mem")).is_err())
}
