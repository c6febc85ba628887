//! Finds a TCP socket, decides whether it is in scope and describes it.

use ranksnoop_ebpf::{Field, Kind, SocketRecord};

use crate::kernel::Object;
use crate::maps::{FLOWS, NAMESPACES, emit};

pub const AF_INET: u16 = 2;
const SOCK_STREAM: u16 = 1;
const IPPROTO_TCP: u16 = 6;

#[inline(always)]
pub fn is_tcp(sock: Object) -> bool {
    sock.get::<u16>(Field::SockProtocol) == IPPROTO_TCP
        && sock.get::<u16>(Field::SockType) == SOCK_STREAM
        && matches!(sock.get::<u16>(Field::SockFamily), AF_INET | 10)
}

/// The socket, of any kind, behind one of the calling process's descriptors.
#[inline(always)]
pub fn behind(descriptor: u64) -> Option<Object> {
    let descriptor = descriptor as u32;
    let table = Object::current_task().follow(Field::TaskFiles).follow(Field::FilesTable);
    if descriptor >= table.get(Field::TableSize) {
        return None;
    }
    let file = Object(table.follow(Field::TableFiles).at(u64::from(descriptor) * 8));
    let socket = file.follow(Field::FilePrivate);
    // Only a socket's private data points back at its file from this offset.
    if socket.0 == 0 || socket.follow(Field::SocketFile) != file {
        return None;
    }
    Some(socket.follow(Field::SocketSock))
}

/// Whether the socket's network namespace is watched. It is from the job's first use of it.
#[inline(always)]
pub fn in_scope(sock: Object, launch: u32) -> bool {
    let netns: u32 = sock.follow(Field::SockNet).get(Field::NetInode);
    NAMESPACES.get_ptr(netns).is_some() || (launch != 0 && NAMESPACES.insert(netns, 1, 0).is_ok())
}

#[inline(always)]
pub fn inode_of(sock: Object) -> u64 {
    sock.follow(Field::SockSocket)
        .follow(Field::SocketFile)
        .follow(Field::FileInode)
        .get(Field::InodeNumber)
}

/// Reports the socket as it is now. `amend` adds what only the hook knows.
#[inline(always)]
pub fn report(kind: Kind, pid: u32, sock: Object, amend: impl FnOnce(&mut SocketRecord)) {
    emit(kind, pid, |record: &mut SocketRecord, head| {
        record.head = head;
        describe(sock, record);
        amend(record);
        true
    });
}

#[inline(never)]
fn describe(sock: Object, record: &mut SocketRecord) {
    record.sock = sock.0;
    record.argument = 0;
    record.asked[0] = 0;
    record.asked[1] = 0;
    record.inode = inode_of(sock);
    sock.follow(Field::SockNet).copy(Field::NetInode, &mut record.netns);
    sock.copy(Field::SockFamily, &mut record.family);
    let ipv4 = record.family == AF_INET;
    if ipv4 {
        sock.copy(Field::SockLocal4, &mut record.local);
        sock.copy(Field::SockRemote4, &mut record.remote);
    } else {
        sock.copy(Field::SockLocal6, &mut record.local);
        sock.copy(Field::SockRemote6, &mut record.remote);
    }
    // Not `skc_num`, which is zero again by the time a socket closes.
    sock.copy(Field::SockLocalPort, &mut record.local_port);
    sock.copy(Field::SockRemotePort, &mut record.remote_port);
    sock.copy(Field::SockState, &mut record.state);
    sock.copy(Field::SockFlags, &mut record.flags);
    sock.copy(Field::SockOptions, &mut record.options);
    sock.copy(Field::SockShutdown, &mut record.shutdown);
    sock.copy(Field::SockError, &mut record.errno);
    sock.copy(Field::TcpSndNxt, &mut record.snd_nxt);
    sock.copy(Field::TcpSndUna, &mut record.snd_una);
    sock.copy(Field::TcpWriteSeq, &mut record.write_seq);
    sock.copy(Field::TcpRcvNxt, &mut record.rcv_nxt);
    sock.copy(Field::TcpCopiedSeq, &mut record.copied_seq);
    sock.copy(Field::TcpBytesAcked, &mut record.bytes_acked);
    sock.copy(Field::TcpBytesReceived, &mut record.bytes_received);
    record.old_state = record.state;
    // SAFETY: the map is preallocated, so a value stays readable after its removal.
    record.spins = unsafe { FLOWS.get(sock.0) }.map_or(0, |flow| flow.spins);
}
