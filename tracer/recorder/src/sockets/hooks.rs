//! What the kernel's hooks report of a socket, as changes.

use std::net::SocketAddr;

use ranksnoop_ebpf::{DataRecord, Kind, SocketRecord};

use super::{Sockets, Tracked, Tuple, event};
use crate::parse::{address, tcp_state};
use ranksnoop_capture::wire::{self, Chunk, Side};
use ranksnoop_capture::{
    Bytes, Change, Direction, Errno, Event, FailedCall, HostTime, Manner, Netns, Options,
    ProcessId, SocketId, TcpState,
};

/// The bit of `skc_flags` that is set when the peer's FIN arrives.
const SOCK_DONE: u64 = 1 << 1;
const BOTH_DIRECTIONS: u8 = 3;

impl Sockets {
    pub fn record(
        &mut self,
        kind: Kind,
        record: &SocketRecord,
        process: Option<ProcessId>,
        out: &mut Vec<Event>,
    ) {
        let t = HostTime(record.head.time);
        let (local, remote) = endpoints(record);
        let tuple = (Netns(record.netns), local, Some(remote).filter(|remote| remote.port() != 0));
        let state = tcp_state(record.state);
        let transition = (record.old_state, record.state);
        let known = self.by_address.get(&record.sock).and_then(|socket| self.tracked.get(socket));
        let is_repeat = known.is_some_and(|tracked| tracked.transition == transition);
        let is_unaccepted =
            known.is_some_and(|tracked| tracked.side == Some(Side::Server) && tracked.inode == 0);
        let kind = match kind {
            Kind::State if is_repeat => return,
            // `listen` itself follows, unless a 32-bit process or io_uring made the call. Such a
            // listener is left for a snapshot to find.
            Kind::Listening if self.hooked_since.is_some_and(|since| since < t) => return,
            Kind::FirstUse if is_unaccepted => Kind::Accept,
            Kind::FirstUse => return,
            kind => kind,
        };
        let Some(socket) = self.identify(kind, record, tuple, out) else { return };
        let listener = self.by_inode.get(&record.argument).copied();
        let Some(tracked) = self.tracked.get_mut(&socket) else { return };
        if kind == Kind::State {
            tracked.transition = transition;
        }
        let errno = (record.errno != 0).then_some(Errno(record.errno));
        let asked = wire::sockaddr(&record.asked);
        let options = Options {
            reuse_address: record.reuse_address != 0,
            reuse_port: record.reuse_port != 0,
            ipv6_only: record.ipv6_only != 0,
        };
        let failed = |process, call| errno.map(|errno| Change::Failed { process, call, errno });
        let change = match (kind, process) {
            (Kind::Bind, Some(process)) => {
                tracked.is_bound |= errno.is_none();
                Some(Change::Bind { process, asked: asked.unwrap_or(local), local, errno, options })
            }
            (Kind::Listen | Kind::Listening, _) if tracked.is_listening && errno.is_none() => None,
            (Kind::Listen | Kind::Listening, Some(process)) => {
                if !std::mem::replace(&mut tracked.is_bound, true) && record.named_port != 0 {
                    let bind = Change::Bind { process, asked: local, local, errno: None, options };
                    out.push(event(t, socket, bind));
                }
                // Without `bind`, it has no port until the call returns.
                tracked.is_listening = errno.is_none() && local.port() != 0;
                let backlog = record.argument as u32;
                Some(Change::Listen { process, local, backlog, errno, options })
            }
            (Kind::Connect, Some(process)) => {
                let errno = errno.filter(|errno| errno.0 != libc::EINPROGRESS && errno.0 < 512);
                let polling = matches!(record.errno, libc::EALREADY | libc::EISCONN);
                asked.filter(|_| !polling).map(|asked| {
                    let mapped = i32::from(record.family) == libc::AF_INET6 && asked.is_ipv4();
                    let manner = Manner { mapped, main_thread: mapped && record.argument != 0 };
                    Change::Connect { process, asked, local, errno, manner }
                })
            }
            (Kind::Accept, Some(process)) if errno.is_none() => {
                Some(Change::Accept { process, listener })
            }
            (Kind::Accept, Some(process)) if record.errno < 512 => {
                failed(process, FailedCall::Accept)
            }
            (Kind::SendFailed, Some(process)) => failed(process, FailedCall::Send),
            (Kind::ReceiveFailed, Some(process)) => failed(process, FailedCall::Receive),
            (Kind::State, Some(process)) => {
                tracked.side = Some(Side::Client);
                Some(Change::Dial { process, remote })
            }
            (Kind::State, None) if state == TcpState::Established => {
                tracked.side.get_or_insert(Side::Server);
                tracked.tuple = Some(tuple);
                self.by_tuple.insert(tuple, socket);
                Some(Change::Established {
                    local,
                    remote,
                    send_sequence: record.snd_nxt,
                    receive_sequence: record.rcv_nxt.wrapping_sub(record.bytes_received as u32),
                })
            }
            (Kind::State, None) if !matches!(state, TcpState::Listen | TcpState::SynReceived) => {
                tracked.is_listening = false;
                let bytes = tracked.bytes_of(record);
                if state != TcpState::CloseWait {
                    tracked.final_written = Some(bytes.written);
                }
                let abandoned = record.shutdown == BOTH_DIRECTIONS && state != TcpState::CloseWait;
                let peer_closed = record.flags & SOCK_DONE != 0;
                Some(Change::State { state, local, errno, abandoned, peer_closed, bytes })
            }
            (Kind::ResetSent, _) => Some(Change::Reset { direction: Direction::Sent }),
            (Kind::ResetReceived, _) => Some(Change::Reset { direction: Direction::Received }),
            (Kind::Destroy, _) => {
                Some(Change::Gone { bytes: tracked.bytes_of(record), spins: record.spins })
            }
            _ => None,
        };
        out.extend(change.map(|change| event(t, socket, change)));
        if kind == Kind::Destroy {
            self.forget(record.sock);
        }
    }

    /// The id of the record's socket: one already known, one from a snapshot, or a new one.
    fn identify(
        &mut self,
        kind: Kind,
        record: &SocketRecord,
        tuple: Tuple,
        out: &mut Vec<Event>,
    ) -> Option<SocketId> {
        let t = HostTime(record.head.time);
        let changed_to = |state| kind == Kind::State && tcp_state(record.state) == state;
        let born =
            changed_to(TcpState::SynReceived) && tcp_state(record.old_state) == TcpState::Listen;
        if let Some(&socket) = self.by_address.get(&record.sock) {
            let tracked = self.tracked.get_mut(&socket)?;
            let redialled = changed_to(TcpState::SynSent) && tracked.side.is_some();
            // Another inode means that the address was reused and the Destroy record was lost.
            let replaced = tracked.inode != 0 && record.inode != 0 && record.inode != tracked.inode;
            if !(born || redialled || (replaced && kind != Kind::Destroy)) {
                if kind == Kind::Accept && tracked.inode == 0 {
                    tracked.inode = record.inode;
                    self.by_inode.insert(record.inode, socket);
                }
                return Some(socket);
            }
            out.push(event(t, socket, Change::Gone { bytes: Bytes::default(), spins: 0 }));
            self.forget(record.sock);
        }
        // A newborn socket still has its listener's inode and, on old kernels, half an address.
        let inode = if born { 0 } else { record.inode };
        let by_tuple = || self.by_tuple.get(&tuple).filter(|_| !born && tuple.2.is_some());
        let socket = match self.by_inode.get(&inode).or_else(by_tuple) {
            Some(found) => *found,
            None if kind == Kind::Destroy => return None,
            None => self.open(t, tuple.0, inode, out),
        };
        self.by_address.insert(record.sock, socket);
        Some(socket)
    }

    fn forget(&mut self, address: u64) {
        self.by_address.remove(&address).into_iter().for_each(|socket| self.remove(socket));
    }

    /// Decodes bytes. Returns whether more of this socket's bytes are wanted.
    pub fn data(
        &mut self,
        direction: Direction,
        record: &DataRecord,
        bytes: &[u8],
        process: ProcessId,
        out: &mut Vec<Event>,
    ) -> bool {
        let Some(&socket) = self.by_address.get(&record.sock) else { return false };
        let tracked = self.tracked.get_mut(&socket).map(Box::as_mut);
        let Some(Tracked { side: Some(own), conversation, .. }) = tracked else { return false };
        let speaker = own.speaker(direction == Direction::Sent);
        let chunk = Chunk { offset: record.offset, length: record.length, bytes };
        for message in conversation.feed(speaker, chunk) {
            let change = Change::Message { process, direction, message };
            out.push(event(HostTime(record.head.time), socket, change));
        }
        !conversation.is_done()
    }
}

impl Tracked {
    fn bytes_of(&self, record: &SocketRecord) -> Bytes {
        if self.tuple.is_none() {
            return Bytes::default();
        }
        let unacked = record.write_seq.wrapping_sub(record.snd_una);
        let unread = record.rcv_nxt.wrapping_sub(record.copied_seq);
        self.bytes(
            record.bytes_acked,
            unacked,
            record.bytes_received,
            unread,
            record.flags & SOCK_DONE != 0,
        )
    }
}

fn endpoints(record: &SocketRecord) -> (SocketAddr, SocketAddr) {
    (
        address(record.family, record.local, record.local_port),
        address(record.family, record.remote, record.remote_port),
    )
}
