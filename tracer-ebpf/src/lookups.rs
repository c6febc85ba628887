//! The job's DNS queries and their answers, reached from `sys_exit`.
//!
//! Resolvers connect a UDP socket to port 53, and glibc sends its two questions in one call.

use ranksnoop_ebpf::{Call, DataRecord, FIRST_BYTES, Field, Kind};

use crate::calls::Returned;
use crate::data::{EAGAIN, MMSGHDR_LENGTH, MMSGHDR_SIZE, MSGHDR_IOV, WithBytes};
use crate::kernel::{Object, copy_from_user, user};
use crate::maps::emit;
use crate::tasks::introduce;

const IPPROTO_UDP: u16 = 17;
const DNS_PORT: u16 = 53u16.to_be();

#[inline(always)]
pub fn moved(returned: &Returned, sock: Object, sending: bool) {
    if sock.get::<u16>(Field::SockProtocol) != IPPROTO_UDP
        || sock.get::<u16>(Field::SockRemotePort) != DNS_PORT
        || returned.errno() == EAGAIN
    {
        return;
    }
    introduce(returned.pid);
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
