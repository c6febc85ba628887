//! The sockets whose first bytes have passed, so that bulk traffic leaves `sys_exit` early.
//!
//! They are known by their file, which is four reads nearer to a call than their flow is. A file's
//! memory is used again, but `connect` or `accept` comes before a new socket's first bytes.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;

use crate::kernel::Object;

const SLOT_BITS: u32 = 13;
/// A file's address has room for a flag for each direction.
const FLAGS: u64 = 0b11;

/// A file that is pushed out of its slot only takes the long way once more.
#[map]
static SETTLED: Array<u64> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[inline(always)]
fn slot(file: Object) -> Option<&'static mut u64> {
    let index = file.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS);
    // SAFETY: array values are never freed, and a slot is read and written whole.
    SETTLED.get_ptr_mut(index as u32).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
fn flag(sending: bool) -> u64 {
    1 + u64::from(sending)
}

#[inline(always)]
pub fn contains(file: Object, sending: bool) -> bool {
    slot(file).is_some_and(|slot| *slot & (!FLAGS | flag(sending)) == file.0 | flag(sending))
}

#[inline(always)]
pub fn insert(file: Object, sending: bool) {
    if let Some(slot) = slot(file) {
        let known = *slot;
        *slot = if known & !FLAGS == file.0 { known } else { file.0 } | flag(sending);
    }
}

#[inline(always)]
pub fn remove(file: Object) {
    if let Some(slot) = slot(file) {
        *slot = 0;
    }
}
