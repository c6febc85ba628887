//! A job's process running out of descriptors, reached from `sys_exit`.
//!
//! Any call may be the one that fails. The limit is read here, since programs change their own.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use ranksnoop_ebpf::{Field, Kind, LimitRecord};

use crate::kernel::{Object, Struct};
use crate::maps::{INTRODUCED, emit, launch_of};
use crate::tasks::{current_pid, introduce};

const ENFILE: i64 = 23;
const EMFILE: i64 = 24;
/// A listener can spin on the error.
const NANOSECONDS_BETWEEN_REPORTS: u64 = 1_000_000_000;

#[inline(always)]
pub fn is_out_of_descriptors(result: i64) -> bool {
    result == -EMFILE || result == -ENFILE
}

#[inline(always)]
pub fn report(result: i64) -> Option<()> {
    let pid = Some(current_pid()).filter(|pid| launch_of(*pid) != 0)?;
    introduce(pid);
    // SAFETY: the map is preallocated, and the helper is valid in every program.
    let (last, now) = unsafe { (&mut *INTRODUCED.get_ptr_mut(pid)?, bpf_ktime_get_ns()) };
    if now - *last < NANOSECONDS_BETWEEN_REPORTS {
        return None;
    }
    *last = now;
    emit(Kind::NoDescriptor, pid, |record: &mut LimitRecord, head| {
        (record.head, record.errno) = (head, -result as i32);
        let signal = Object::current_task().follow(Field::TaskSignal);
        signal.copy(Field::SignalFileLimit, &mut record.limits);
        true
    });
    Some(())
}
