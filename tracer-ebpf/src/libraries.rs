//! Says when a process loads a library that trains, on Linux 5.15 and later.
//!
//! This is how a job is noticed while `sys_exit` is off. The hook runs only in an `mmap` that needs
//! a new address, which the loader's first for each library does.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use ranksnoop_ebpf::{Call, Field, HIDDEN_PID, Head, Kind, TRAINING_LIBRARIES};

use crate::kernel::{Registers, Struct, setting};
use crate::maps::{emit, launch_of};
use crate::sockets::file_of;
use crate::tasks::current_pid;

const MAP_ANONYMOUS: u64 = 0x20;

#[btf_tracepoint(function = "vm_unmapped_area")]
pub fn vm_unmapped_area(_: BtfTracePointContext) -> u32 {
    if let Some(registers) = Registers::of_current_call()
        && registers.call() == Call::Map
        && registers.argument::<3>() & MAP_ANONYMOUS == 0
    {
        let file = file_of(registers.argument::<4>());
        let name: u64 = file.follow(Field::FileDentry).follow(Field::DentryName).at(0);
        let is_known =
            |index| name == u64::from_ne_bytes(setting(|config| &config.training_libraries[index]));
        if name != 0 && (0..TRAINING_LIBRARIES).any(is_known) {
            announce(Kind::Loading, current_pid());
        }
    }
    0
}

/// Of a process outside the job, only to a recorder that looks for jobs and can see it.
#[inline(always)]
pub fn announce(kind: Kind, pid: u32) {
    if pid & HIDDEN_PID == 0 && (setting(|config| &config.finds_jobs) != 0 || launch_of(pid) != 0) {
        emit(kind, pid, |record: &mut Head, head| {
            *record = head;
            true
        });
    }
}
