//! Says when a job's process may have gained code to probe, and when its probes must come out.
//!
//! The job is never stopped, so the probes race with its first call. These notices have a ring of
//! their own, whose reader does nothing else.

use aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP;
use aya_ebpf::macros::map;
use aya_ebpf::maps::RingBuf;
use ranksnoop_ebpf::{Field, Happening, Notice, UNTIL_EXEC};

use crate::collectives::image_of;
use crate::kernel::{Object, Registers, Struct};
use crate::maps::launch_of;
use crate::tasks::current_pid;
use crate::{communicators, libraries};

const PROT_EXEC: u64 = 4;
const MAP_ANONYMOUS: u64 = 0x20;

#[map]
static NOTICES: RingBuf = RingBuf::with_byte_size(256 << 10, 0);

/// One that is lost is made up for by the process's next, at the latest when it listens.
#[inline(always)]
pub fn notify(pid: u32, happening: Happening) {
    let notice = Notice { pid, happening: happening as u32 };
    let _ = NOTICES.output::<Notice>(&notice, BPF_RB_FORCE_WAKEUP.into());
}

/// After `mmap`.
#[inline(always)]
pub fn mapped(registers: Registers) {
    if registers.argument::<2>() & PROT_EXEC != 0 && registers.argument::<3>() & MAP_ANONYMOUS == 0
    {
        let pid = current_pid();
        let launch = launch_of(pid);
        if launch != 0 && launch & UNTIL_EXEC == 0 {
            notify(pid, Happening::Mapped);
            libraries::mapping(registers);
        }
    }
}

/// A child inherits the libraries and not the probes. One that shares its parent's memory is about
/// to `exec`.
#[inline(always)]
pub fn forked(child: Object, pid: u32) {
    if child.follow(Field::TaskMm) != Object::current_task().follow(Field::TaskMm) {
        notify(pid, Happening::Forked);
    }
}

/// Both libraries listen while they make a communicator, and NCCL has written the handle by then.
#[inline(always)]
pub fn listened(pid: u32) {
    notify(pid, Happening::Listened);
    let image = image_of(pid);
    if image != 0 {
        communicators::bind_written(image, 0, 0);
    }
}
