//! Writes the record of a traced call: its arguments, addresses and bytes.
//!
//! The record is drafted in a map and then copied to the ring buffer, since its length is not known
//! before its pieces have been gathered.

use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::PerCpuArray;
use ranksnoop_ebpf::{
    Call, CallRecord, Entered, FOLLOWED_BYTES, Field, Head, Kind, Spin, UNIX_NAME_BYTES,
};

use crate::calls::Returned;
use crate::data::{MMSGHDR_LENGTH, MMSGHDR_SIZE, MSG_TRUNC, MSGHDR_IOV, MSGHDR_NAME_LENGTH};
use crate::kernel::{Object, Struct, copy_from_kernel, copy_from_user, opaque, user};
use crate::maps::emit_bytes;
use crate::sockets::{AF_UNIX, IPPROTO_TCP, behind, inode_of, unix_name};
use crate::tasks::is_readable;

const MOST_BYTES: u64 = FOLLOWED_BYTES as u64;
/// Each buffer is a step, and so is each message of a batch.
const MOST_STEPS: u32 = 256;
const IOVEC_SIZE: u64 = 16;

#[repr(C)]
struct Draft {
    record: CallRecord,
    /// The verifier bounds a copy's start and its length apart, so there is room for both.
    tail: [u8; 2 * FOLLOWED_BYTES],
    cursor: Cursor,
}

/// How far gathering has come. The verifier does not follow values in a map, and so checks each
/// step of the loop once, and not once for every way to reach it.
#[repr(C)]
struct Cursor {
    /// The next `mmsghdr`.
    message: u64,
    messages_left: u64,
    /// The next `iovec`.
    part: u64,
    parts_left: u64,
    /// Of the present message.
    bytes_left: u64,
}

#[map]
static DRAFT: PerCpuArray<Draft> = PerCpuArray::with_max_entries(1, 0);

#[inline(always)]
pub fn report(returned: &Returned, entered: &Entered, spin: &Spin) -> Option<()> {
    // SAFETY: the slot is this CPU's, and its one program does not run twice at once on a CPU.
    let draft = unsafe { &mut *DRAFT.get_ptr_mut(0)? };
    let record = &mut draft.record;
    // SAFETY: the helper takes no arguments and is valid in every program.
    let time = unsafe { bpf_ktime_get_ns() };
    record.head = Head { time, kind: Kind::Call as u32, pid: returned.pid };
    (record.entered, record.result, record.spin) = (*entered, returned.result, *spin);
    record.arguments =
        [returned.argument::<1>(), returned.argument::<2>(), returned.argument::<3>()];
    (record.captured, record.name_lengths, record.is_cut) = (0, [0; 2], 0);
    copy_pointed_at(returned, record);

    let is_discarded =
        entered.ends.protocol == IPPROTO_TCP && returned.receive_flags() & MSG_TRUNC != 0;
    // What a setuid program sends and receives is not its caller's to read.
    if returned.result > 0 && !is_discarded && is_readable() {
        gather(returned, draft);
    }
    if entered.ends.family == AF_UNIX {
        add_names(returned, draft);
    }

    let [own, peers] = draft.record.name_lengths.map(u64::from);
    let used = opaque(&(draft.record.captured + own + peers));
    if used <= draft.tail.len() as u64 {
        let length = size_of::<CallRecord>() + used as usize;
        // SAFETY: the tail follows the record directly, and `used` is within it.
        emit_bytes(unsafe { core::slice::from_raw_parts((&raw const *draft).cast(), length) });
    }
    Some(())
}

/// Where a receive is to put its sender's address, and where that address's length is.
#[inline(always)]
pub fn sender_place(call: Call, [message, address, length]: [u64; 3]) -> (u64, u64) {
    match call {
        Call::Receive => (address, length),
        _ => (user(message), message + MSGHDR_NAME_LENGTH),
    }
}

#[inline(always)]
fn copy_pointed_at(returned: &Returned, record: &mut CallRecord) {
    let [first, second, third] = record.arguments;
    let (pointer, size) = match returned.call {
        Call::Bind | Call::Connect => (first, second as u32),
        Call::Control => (third, 4),
        Call::Create => (third, if returned.result == 0 { 8 } else { 0 }),
        Call::SendTo => (returned.argument::<4>(), returned.argument::<5>() as u32),
        Call::SendMessage | Call::SendMessages => (user(first), user(first + MSGHDR_NAME_LENGTH)),
        Call::Receive | Call::ReceiveMessage | Call::ReceiveMessages if returned.result >= 0 => {
            let arguments = [first, returned.argument::<4>(), returned.argument::<5>()];
            let (address, length) = sender_place(returned.call, arguments);
            // The kernel gives the whole address's length, even if it had to cut it.
            (address, user::<u32>(length).min(record.entered.address_room))
        }
        _ => (0, 0),
    };
    let size = u64::from(size).min(record.pointed_at.len() as u64);
    let is_copied = pointer != 0 && copy_from_user(&mut record.pointed_at, pointer, size);
    record.pointed_length = if is_copied { size } else { 0 };
}

/// Joins the bytes that the call moved, from all its buffers.
#[inline(always)]
fn gather(returned: &Returned, draft: &mut Draft) {
    let (buffer, size) = (returned.argument::<1>(), returned.argument::<2>());
    let (cursor, moved) = (&mut draft.cursor, returned.result as u64);
    (cursor.messages_left, cursor.parts_left, cursor.bytes_left) = (0, 0, moved);
    match returned.call {
        Call::Write | Call::SendTo | Call::Read | Call::Receive => {
            take(draft, buffer, size);
        }
        Call::WriteVector | Call::ReadVector => (cursor.part, cursor.parts_left) = (buffer, size),
        Call::SendMessage | Call::ReceiveMessage => {
            [cursor.part, cursor.parts_left] = user(buffer + MSGHDR_IOV);
        }
        Call::SendMessages | Call::ReceiveMessages => {
            (cursor.message, cursor.messages_left, cursor.bytes_left) = (buffer, moved, 0);
        }
        _ => return,
    }
    for _ in 0..MOST_STEPS {
        if !step(draft) {
            break;
        }
    }
    draft.record.is_cut = (draft.cursor.bytes_left | draft.cursor.messages_left != 0).into();
}

/// Returns whether there is more to do. Inlined, it gives a loop whose shape Linux 5.10 refuses.
#[inline(never)]
fn step(draft: &mut Draft) -> bool {
    let cursor = &mut draft.cursor;
    if cursor.bytes_left != 0 && cursor.parts_left != 0 {
        let [base, size] = user(cursor.part);
        (cursor.part, cursor.parts_left) = (cursor.part + IOVEC_SIZE, cursor.parts_left - 1);
        return take(draft, base, size);
    }
    if cursor.messages_left == 0 {
        return false;
    }
    [cursor.part, cursor.parts_left] = user(cursor.message + MSGHDR_IOV);
    cursor.bytes_left = user::<u32>(cursor.message + MMSGHDR_LENGTH).into();
    cursor.message += MMSGHDR_SIZE;
    cursor.messages_left -= 1;
    true
}

/// Adds what the call moved of one buffer. Returns whether more can follow it.
#[inline(always)]
fn take(draft: &mut Draft, base: u64, size: u64) -> bool {
    let captured = opaque(&draft.record.captured);
    let Some(place) = room_at::<FOLLOWED_BYTES>(&mut draft.tail, captured) else { return false };
    let length = size.min(draft.cursor.bytes_left).min(MOST_BYTES - captured);
    if !copy_from_user(place, base, length) {
        return false;
    }
    draft.record.captured += length;
    draft.cursor.bytes_left -= length;
    opaque(&draft.record.captured) < MOST_BYTES
}

#[inline(always)]
fn room_at<const N: usize>(tail: &mut [u8], start: u64) -> Option<&mut [u8; N]> {
    let start = start as usize;
    if start > tail.len() - N {
        return None;
    }
    // SAFETY: the `N` bytes from `start` are within `tail`.
    Some(unsafe { &mut *tail.as_mut_ptr().add(start).cast() })
}

/// A socket that the call has closed has no names any more.
#[inline(always)]
fn add_names(returned: &Returned, draft: &mut Draft) -> Option<()> {
    let entered = &draft.record.entered;
    let is_new = matches!(returned.call, Call::Create | Call::Accept) && returned.result > 0;
    let descriptor = if is_new { returned.result as u64 } else { entered.descriptor as u64 };
    let sock = behind(descriptor).filter(|sock| inode_of(*sock) == entered.ends.inode)?;
    draft.record.name_lengths[0] = add_name(draft, sock);
    draft.record.name_lengths[1] = add_name(draft, sock.follow(Field::UnixPeer));
    Some(())
}

#[inline(never)]
fn add_name(draft: &mut Draft, sock: Object) -> u16 {
    let (name, length) = unix_name(sock);
    let start = opaque(&(draft.record.captured + u64::from(draft.record.name_lengths[0])));
    let place = room_at::<UNIX_NAME_BYTES>(&mut draft.tail, start);
    if place.is_some_and(|place| copy_from_kernel(place, name, length)) { length as u16 } else { 0 }
}
