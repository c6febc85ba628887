//! The sockets whose first bytes have passed, so that bulk traffic leaves its hook early.
//!
//! Each is known by what is nearest to that hook. At the socket layer that is the socket, which is
//! removed when it is destroyed. At `sys_exit` it is the file, whose memory is used again, but
//! `connect` or `accept` comes before a new socket's first bytes.

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;

use crate::kernel::Object;

const SLOT_BITS: u32 = 13;
/// An address has room for a flag for each direction.
const FLAGS: u64 = 0b11;

/// One that is pushed out of its slot only takes the long way once more.
#[map]
static SETTLED: Array<u64> = Array::with_max_entries(1 << SLOT_BITS, 0);

#[inline(always)]
fn slot(key: Object) -> Option<&'static mut u64> {
    let index = key.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS);
    // SAFETY: array values are never freed, and a slot is read and written whole.
    SETTLED.get_ptr_mut(index as u32).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
fn flag(sending: bool) -> u64 {
    1 + u64::from(sending)
}

#[inline(always)]
pub fn contains(key: Object, sending: bool) -> bool {
    slot(key).is_some_and(|slot| *slot & (!FLAGS | flag(sending)) == key.0 | flag(sending))
}

#[inline(always)]
pub fn insert(key: Object, sending: bool) {
    if let Some(slot) = slot(key) {
        let known = *slot;
        *slot = if known & !FLAGS == key.0 { known } else { key.0 } | flag(sending);
    }
}

#[inline(always)]
pub fn remove(key: Object) {
    if let Some(slot) = slot(key) {
        *slot = 0;
    }
}
