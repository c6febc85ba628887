//! The only capabilities that the recorder, and any program that it runs, can have.

use anyhow::Result;
use caps::{CapSet, Capability, CapsHashSet};

/// docs/reference/privilege.md says what each is for.
const KEPT: [Capability; 12] = [
    Capability::CAP_BPF,
    Capability::CAP_DAC_READ_SEARCH,
    Capability::CAP_NET_ADMIN,
    Capability::CAP_NET_RAW,
    Capability::CAP_PERFMON,
    Capability::CAP_SETGID,
    Capability::CAP_SETUID,
    Capability::CAP_SYSLOG,
    Capability::CAP_SYS_ADMIN,
    Capability::CAP_SYS_CHROOT,
    Capability::CAP_SYS_PTRACE,
    Capability::CAP_SYS_RESOURCE,
];

/// Capabilities belong to a thread, so this must be called before any is started.
pub fn drop_the_rest() -> Result<()> {
    let kept = CapsHashSet::from(KEPT);
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        for capability in caps::read(None, CapSet::Bounding)?.difference(&kept) {
            caps::drop(None, CapSet::Bounding, *capability)?;
        }
    }
    let held = &caps::read(None, CapSet::Permitted)? & &kept;
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &held)?;
    caps::set(None, CapSet::Permitted, &held)?;
    Ok(nix::sys::prctl::set_no_new_privs()?)
}
