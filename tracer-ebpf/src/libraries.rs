//! Says when a process loads a library that trains.
//!
//! On Linux 5.15 and later, this is how a job is noticed while `sys_exit` is off. The hook runs only
//! in an `mmap` that needs a new address, which the loader's first for a library does. For one that
//! is aligned to 2 MiB, as NCCL is, glibc reserves that address without naming the file. So
//! `sys_exit` reports a job's libraries too.

use aya_ebpf::macros::btf_tracepoint;
use aya_ebpf::programs::BtfTracePointContext;
use ranksnoop_ebpf::{Call, Field, Kind, LibraryRecord, TRAINING_LIBRARIES};

use crate::kernel::{Object, Registers, Struct, setting};
use crate::maps::{emit, launch_of};
use crate::sockets::file_of;
use crate::tasks::{copy_path, current_pid, describe, is_pointed_out, is_searched};

const MAP_ANONYMOUS: u64 = 0x20;

#[btf_tracepoint(function = "vm_unmapped_area")]
pub fn vm_unmapped_area(_: BtfTracePointContext) -> u32 {
    if let Some(registers) = Registers::of_current_call()
        && registers.call() == Call::Map
        && registers.argument::<3>() & MAP_ANONYMOUS == 0
    {
        mapping(registers);
    }
    0
}

/// For an `mmap` of a file.
#[inline(always)]
pub fn mapping(registers: Registers) {
    let file = file_of(registers.argument::<4>());
    let name: u64 = file.follow(Field::FileDentry).follow(Field::DentryName).at(0);
    let is_known =
        |index| name == u64::from_ne_bytes(setting(|config| &config.training_libraries[index]));
    if name != 0 && (0..TRAINING_LIBRARIES).any(is_known) {
        announce(file);
    }
}

/// With the library's path, since the process may end before its mappings are read.
#[inline(never)]
fn announce(library: Object) {
    let pid = current_pid();
    let is_of_job = launch_of(pid) != 0;
    let is_described = !is_of_job && is_searched(pid) && describe(Kind::Trainee, pid, true);
    if is_of_job || is_described || is_pointed_out(pid) {
        emit(Kind::Loading, pid, |record: &mut LibraryRecord, head| {
            record.head = head;
            copy_path(library, &mut record.path);
            true
        });
    }
}
