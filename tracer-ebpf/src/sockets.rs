//! Finds a TCP socket, decides whether it is in scope and describes it.

use ranksnoop_ebpf::{BitField, Field, Kind, Loss, SocketRecord};
use zerocopy::transmute;

use crate::kernel::{Object, Struct, Typed, offset};
use crate::maps::{NAMESPACES, count, emit};

pub const AF_UNIX: u16 = 1;
pub const AF_INET: u16 = 2;
const SOCK_STREAM: u16 = 1;
const SOCK_BINDPORT_LOCK: u16 = 8;
pub const IPPROTO_TCP: u16 = 6;
pub const IPPROTO_UDP: u16 = 17;

#[inline(always)]
pub fn is_tcp(sock: impl Struct) -> bool {
    sock.bits(BitField::SockProtocol) == IPPROTO_TCP
        && sock.bits(BitField::SockType) == SOCK_STREAM
        && matches!(sock.get::<u16>(Field::SockFamily), AF_INET | 10)
}

/// The file behind one of the calling process's descriptors, or null.
#[inline(always)]
pub fn file_of(descriptor: u64) -> Object {
    #[inline(always)]
    fn of_task(task: impl Struct, descriptor: u32) -> Object {
        let table = task.follow(Field::TaskFiles).follow(Field::FilesTable);
        if descriptor >= table.get(Field::TableSize) {
            return Object(0);
        }
        Object(Object(table.get(Field::TableFiles)).at(u64::from(descriptor) * 8))
    }
    match Typed::current_task() {
        Some(task) => of_task(task, descriptor as u32),
        None => of_task(Object::current_task(), descriptor as u32),
    }
}

/// The socket, of any kind, behind one of the calling process's descriptors.
#[inline(always)]
pub fn behind(descriptor: u64) -> Option<Object> {
    socket_of(file_of(descriptor))
}

#[inline(always)]
pub fn socket_of(file: Object) -> Option<Object> {
    let socket = file.follow(Field::FilePrivate);
    // Only a socket's private data points back at its file from this offset.
    if socket.0 == 0 || socket.follow(Field::SocketFile) != file {
        return None;
    }
    Some(socket.follow(Field::SocketSock))
}

/// Whether the socket's network namespace is watched. It is from the job's first use of it.
#[inline(always)]
pub fn in_scope(sock: impl Struct, launch: u32) -> bool {
    let netns: u32 = sock.follow(Field::SockNet).get(Field::NetInode);
    NAMESPACES.get_ptr(netns).is_some()
        || launch != 0
            && NAMESPACES.insert(netns, 1, 0).inspect_err(|_| count(Loss::MapFull)).is_ok()
}

#[inline(always)]
pub fn inode_of(sock: impl Struct) -> u64 {
    sock.follow(Field::SockSocket)
        .follow(Field::SocketFile)
        .follow(Field::FileInode)
        .get(Field::InodeNumber)
}

/// Not of a typed socket: the verifier refuses two bytes at a member that has only one.
#[inline(always)]
pub fn named_port(sock: Object) -> u8 {
    (sock.bits(BitField::SockUserLocks) & SOCK_BINDPORT_LOCK) as u8
}

/// The address and length of a Unix socket's `sun_path`. The length is 0 if it has no name.
#[inline(always)]
pub fn unix_name(sock: Object) -> (u64, u64) {
    const FAMILY_BYTES: u32 = 2;
    let address = sock.follow(Field::UnixAddress);
    let length = address.get::<u32>(Field::UnixAddressLength).saturating_sub(FAMILY_BYTES);
    (address.0 + offset(Field::UnixAddressName) + u64::from(FAMILY_BYTES), length.into())
}

/// Reports the socket as it is now. `amend` adds what only the hook knows.
#[inline(always)]
pub fn report(kind: Kind, pid: u32, sock: impl Struct, amend: impl FnOnce(&mut SocketRecord)) {
    emit(kind, pid, |record: &mut SocketRecord, head| {
        record.head = head;
        describe(sock, record);
        amend(record);
        true
    });
}

#[inline(never)]
fn describe(sock: impl Struct, record: &mut SocketRecord) {
    record.sock = sock.address();
    record.argument = 0;
    record.asked[0] = 0;
    record.asked[1] = 0;
    record.inode = inode_of(sock);
    sock.follow(Field::SockNet).copy(Field::NetInode, &mut record.netns);
    sock.copy(Field::SockFamily, &mut record.family);
    let ipv4 = record.family == AF_INET;
    if ipv4 {
        record.local[..4].copy_from_slice(&sock.get::<u32>(Field::SockLocal4).to_ne_bytes());
        record.remote[..4].copy_from_slice(&sock.get::<u32>(Field::SockRemote4).to_ne_bytes());
    } else {
        record.local = transmute!(sock.get::<[u32; 4]>(Field::SockLocal6));
        record.remote = transmute!(sock.get::<[u32; 4]>(Field::SockRemote6));
    }
    // Not `skc_num`, which is zero again by the time a socket closes.
    sock.copy(Field::SockLocalPort, &mut record.local_port);
    sock.copy(Field::SockRemotePort, &mut record.remote_port);
    sock.copy(Field::SockState, &mut record.state);
    sock.copy(Field::SockFlags, &mut record.flags);
    record.reuse_address = sock.bits(BitField::SockReuseAddress) as u8;
    record.reuse_port = sock.bits(BitField::SockReusePort) as u8;
    record.ipv6_only = sock.bits(BitField::SockIpv6Only) as u8;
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
    record.spins = 0;
}
