//! The job's DNS queries and their answers, reached from `sys_exit`.
//!
//! Resolvers connect a UDP socket to port 53, and glibc sends its two questions in one call.
//! It gives up, even on an ICMP error, by closing the socket, so that close is reported too.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use ranksnoop_ebpf::{Call, DataRecord, FIRST_BYTES, Field, Kind};

use crate::calls::Returned;
use crate::data::{EAGAIN, MMSGHDR_LENGTH, MMSGHDR_SIZE, MSGHDR_IOV, WithBytes};
use crate::kernel::{Object, Struct, copy_from_user, user};
use crate::maps::emit;
use crate::tasks::{current_pid, introduce};

const IPPROTO_UDP: u16 = 17;
const DNS_PORT: u16 = 53u16.to_be();
const EBADF: i64 = 9;

/// The sockets that queries went out on, by [`key`]. A closed descriptor leads nowhere.
#[map]
static ASKING: LruHashMap<u64, u64> = LruHashMap::with_max_entries(1024, 0);

#[inline(always)]
fn key(descriptor: u64) -> u64 {
    bpf_get_current_pid_tgid() & !0xffff_ffff | u64::from(descriptor as u32)
}

#[inline(always)]
pub fn closed(descriptor: u64) {
    // SAFETY: the map is preallocated, so a value stays readable after its removal.
    if let Some(&sock) = unsafe { ASKING.get(key(descriptor)) } {
        let _ = ASKING.remove(key(descriptor));
        report(Kind::Answer, current_pid(), Object(sock), 0, -EBADF);
    }
}

#[inline(always)]
pub fn moved(returned: &Returned, sock: Object, sending: bool) {
    if sock.get::<u16>(Field::SockProtocol) != IPPROTO_UDP
        || sock.get::<u16>(Field::SockRemotePort) != DNS_PORT
        || returned.errno() == EAGAIN
    {
        return;
    }
    introduce(returned.pid);
    let _ = ASKING.insert(key(returned.argument::<0>()), sock.0, 0);
    let kind = if sending { Kind::Query } else { Kind::Answer };
    let (buffer, result) = (returned.argument::<1>(), returned.result);
    let first_part = |header: u64| user::<u64>(user(header + MSGHDR_IOV));
    match returned.call {
        _ if result < 0 => report(Kind::Answer, returned.pid, sock, 0, result),
        Call::Write | Call::Read | Call::Receive => {
            report(kind, returned.pid, sock, buffer, result)
        }
        Call::SendMessage | Call::ReceiveMessage => {
            report(kind, returned.pid, sock, first_part(buffer), result);
        }
        Call::SendMessages => {
            for index in 0..2 {
                let header = buffer + index * MMSGHDR_SIZE;
                if (index as i64) < result {
                    let length = user::<u32>(header + MMSGHDR_LENGTH).into();
                    report(kind, returned.pid, sock, first_part(header), length);
                }
            }
        }
        _ => {}
    }
}

#[inline(never)]
fn report(kind: Kind, pid: u32, sock: Object, address: u64, result: i64) {
    emit(kind, pid, |place: &mut WithBytes<DataRecord, FIRST_BYTES>, head| {
        let (offset, length) = (result.min(0).unsigned_abs(), result.max(0) as u64);
        place.record = DataRecord { head, sock: sock.0, offset, length };
        copy_from_user(&mut place.bytes, address, length.min(FIRST_BYTES as u64))
    });
}
