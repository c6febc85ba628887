//! Turns the kernel's socket records and snapshot entries into events about lasting ids.
//!
//! No kernel address and no payload gets past this file.

use std::net::{IpAddr, SocketAddr};

use foldhash::{HashMap, HashSet};
use ranksnoop_ebpf::{DataRecord, Kind, SocketRecord};
use zerocopy::FromZeros;

use super::now;
use super::snapshot::Entry;
use super::tcp_info::TcpInfo;
use super::traffic::Progress;
use crate::capture::{
    Body, Bytes, Change, Direction, Errno, Event, FailedCall, HostTime, Netns, Options, ProcessId,
    SocketId, TcpState,
};
use crate::wire::{self, Chunk, Conversation, Side};

/// The bit of `skc_flags` that is set when the peer's FIN arrives.
const SOCK_DONE: u64 = 1 << 1;
const BOTH_DIRECTIONS: u8 = 3;

type Tuple = (Netns, SocketAddr, Option<SocketAddr>);

#[derive(Default)]
struct Tracked {
    inode: u64,
    tuple: Option<Tuple>,
    /// Which end this is, if the handshake was seen.
    side: Option<Side>,
    /// Set once its FIN is queued, which would count as a byte from then on.
    final_written: Option<u64>,
    sampled: Option<Change>,
    /// Its counters at the latest sample, and for how long they had been stuck then.
    reading: Option<(TcpInfo, u32)>,
    /// Its namespace and state in the latest snapshot, if no record has shown it.
    found: Option<(Netns, TcpState)>,
    /// Its latest change of state, to notice a repeated record.
    transition: (u8, u8),
    conversation: Conversation,
}

#[derive(Default)]
pub struct Sockets {
    tracked: HashMap<SocketId, Box<Tracked>>,
    by_address: HashMap<u64, SocketId>,
    by_inode: HashMap<u64, SocketId>,
    by_tuple: HashMap<Tuple, SocketId>,
    /// Connections that have just ended, which a snapshot may still show.
    departed: HashSet<Tuple>,
    count: u64,
    /// No system call is seen, so a change of state must stand for `listen`.
    light: bool,
}

impl Sockets {
    pub fn new(light: bool) -> Self {
        Self { light, ..Self::default() }
    }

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
        if kind == Kind::State && known.is_some_and(|tracked| tracked.transition == transition) {
            return;
        }
        // `listen` itself follows, unless a 32-bit process or io_uring made the call. Such a
        // listener is left for a snapshot to find.
        if kind == Kind::State && state == TcpState::Listen && !self.light {
            return;
        }
        let Some(socket) = self.identify(kind, record, tuple, out) else { return };
        let listener = self.by_inode.get(&record.argument).copied();
        let Some(tracked) = self.tracked.get_mut(&socket) else { return };
        if kind == Kind::State {
            tracked.transition = transition;
        }
        let errno = (record.errno != 0).then_some(Errno(record.errno));
        let asked = wire::sockaddr(&record.asked);
        let options = Options {
            reuse_address: record.options & 0x0f != 0,
            reuse_port: record.options & 0x10 != 0,
            ipv6_only: record.options & 0x20 != 0,
        };
        let failed = |process, call| errno.map(|errno| Change::Failed { process, call, errno });
        let change = match (kind, process) {
            (Kind::Bind, Some(process)) => {
                Some(Change::Bind { process, asked: asked.unwrap_or(local), local, errno, options })
            }
            (Kind::Listen | Kind::State, Some(process))
                if kind == Kind::Listen || state == TcpState::Listen =>
            {
                Some(Change::Listen {
                    process,
                    local,
                    backlog: record.argument as u32,
                    errno,
                    options,
                })
            }
            (Kind::Connect, Some(process)) => {
                let errno = errno.filter(|errno| errno.0 != libc::EINPROGRESS && errno.0 < 512);
                let polling = matches!(record.errno, libc::EALREADY | libc::EISCONN);
                asked.filter(|_| !polling).map(|asked| Change::Connect {
                    process,
                    asked,
                    local,
                    errno,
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

    fn open(&mut self, t: HostTime, netns: Netns, inode: u64, out: &mut Vec<Event>) -> SocketId {
        self.count += 1;
        let socket = SocketId(self.count);
        self.tracked.insert(socket, Box::new(Tracked { inode, ..Tracked::default() }));
        if inode != 0 {
            self.by_inode.insert(inode, socket);
        }
        out.push(event(t, socket, Change::Open { netns, inode }));
        socket
    }

    fn forget(&mut self, address: u64) {
        self.by_address.remove(&address).into_iter().for_each(|socket| self.remove(socket));
    }

    fn remove(&mut self, socket: SocketId) {
        let Some(tracked) = self.tracked.remove(&socket) else { return };
        self.by_inode.remove(&tracked.inode);
        if let Some(tuple) = tracked.tuple.filter(|tuple| self.by_tuple.get(tuple) == Some(&socket))
        {
            self.by_tuple.remove(&tuple);
            self.departed.insert(tuple);
        }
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

    pub fn with_inode(&self, inode: u64) -> Option<SocketId> {
        self.by_inode.get(&inode).copied()
    }

    pub fn id_of(&self, netns: Netns, entry: &Entry) -> Option<SocketId> {
        self.by_tuple
            .get(&(netns, entry.local, entry.remote))
            .copied()
            .or(self.with_inode(entry.inode))
    }

    pub fn knows(&self, netns: Netns, entry: &Entry) -> bool {
        self.id_of(netns, entry).is_some()
            || self.departed.contains(&(netns, entry.local, entry.remote))
    }

    /// Stands in for the hooks where there are none: reports what has changed state or gone.
    pub fn compare(&mut self, netns: Netns, entries: &[Entry], out: &mut Vec<Event>) {
        let listed: HashMap<_, _> =
            entries.iter().filter_map(|entry| Some((self.id_of(netns, entry)?, entry))).collect();
        let mut gone = Vec::new();
        for (socket, tracked) in &mut self.tracked {
            match (tracked.found, listed.get(socket)) {
                (Some((own, _)), None) if own == netns => gone.push(*socket),
                (Some((_, state)), Some(entry)) if state != entry.state => {
                    tracked.found = Some((netns, entry.state));
                    out.push(event(now(), *socket, as_found(entry, None)));
                }
                _ => {}
            }
        }
        for socket in gone {
            out.push(event(now(), socket, Change::Gone { bytes: Bytes::default(), spins: 0 }));
            self.remove(socket);
        }
    }

    /// Adds a socket that only a snapshot has shown.
    pub fn found(
        &mut self,
        netns: Netns,
        entry: &Entry,
        process: Option<ProcessId>,
        out: &mut Vec<Event>,
    ) {
        let &Entry { state, local, remote, inode, .. } = entry;
        let (t, tuple) = (now(), (netns, local, remote));
        let socket = self.open(t, netns, inode, out);
        out.push(event(t, socket, as_found(entry, process)));
        // No hook fires for these stubs, and their addresses may be reused at any time.
        if inode == 0 && entry.info.is_none() {
            self.tracked.remove(&socket);
            self.departed.insert(tuple);
        } else if let Some(tracked) = self.tracked.get_mut(&socket) {
            tracked.found = Some((netns, state));
            tracked.side = (state == TcpState::SynSent).then_some(Side::Client);
            if remote.is_some() {
                tracked.tuple = Some(tuple);
                self.by_tuple.insert(tuple, socket);
            }
        }
    }

    /// Lets TIME_WAIT entries be found afresh.
    pub fn forget_the_departed(&mut self) {
        self.departed.clear();
    }

    /// Reports the socket's counters if they have moved, and gives their progress since last time.
    pub fn sample(
        &mut self,
        socket: SocketId,
        entry: &Entry,
        out: &mut Vec<Event>,
    ) -> Option<Progress> {
        let (tracked, info) = (self.tracked.get_mut(&socket)?, entry.info?);
        let before = tracked
            .reading
            .map(|(before, _)| before)
            .or(tracked.found.is_none().then(TcpInfo::new_zeroed));
        let change = match entry.state {
            TcpState::SynSent | TcpState::SynReceived => return None,
            TcpState::Listen
                if entry.drops == 0 && entry.unread == 0 && tracked.sampled.is_none() =>
            {
                return None;
            }
            TcpState::Listen => {
                Change::Queue { waiting: entry.unread, limit: entry.unacked, drops: entry.drops }
            }
            _ => tracked.sample(entry, info),
        };
        if tracked.sampled.replace(change.clone()).as_ref() != Some(&change) {
            out.push(event(now(), socket, change));
        }
        Some(Progress {
            socket,
            addresses: (entry.local.ip(), entry.remote?.ip()),
            before: before?,
            after: info,
        })
    }
}

fn as_found(entry: &Entry, process: Option<ProcessId>) -> Change {
    let &Entry { state, local, remote, unread, unacked, .. } = entry;
    let idle_ms = entry.info.map_or(0, |info| match state {
        // The timeout is a second at first, and how soon it grows depends on the kernel.
        TcpState::SynSent => u32::from(info.retransmits) * 1000,
        _ => info.idle_ms(),
    });
    Change::Found { process, state, local, remote, idle_ms, queues: [unread, unacked] }
}

impl Tracked {
    fn sample(&mut self, entry: &Entry, info: TcpInfo) -> Change {
        use TcpState::{CloseWait, Closing, LastAck};
        let peer_closed = matches!(tcp_state(info.state), CloseWait | LastAck | Closing);
        let acked = if self.side.is_some() { info.bytes_acked } else { info.payload_acked() };
        let stuck_ms = info.stuck_ms(entry.unacked, self.reading.as_ref());
        self.reading = Some((info, stuck_ms));
        let bytes =
            self.bytes(acked, entry.unacked, info.bytes_received, entry.unread, peer_closed);
        Change::Sample { bytes, stall: info.stall(stuck_ms) }
    }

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

    /// The kernel's counters include a client's SYN and either side's FIN.
    fn bytes(
        &self,
        acked: u64,
        unacked: u32,
        received: u64,
        unread: u32,
        peer_closed: bool,
    ) -> Bytes {
        let acked = acked.saturating_sub((self.side == Some(Side::Client)).into());
        let written = self.final_written.unwrap_or(acked + u64::from(unacked));
        let arrived = received.saturating_sub(peer_closed.into());
        let read = received.saturating_sub(unread.into()).min(arrived);
        Bytes { written, acked: acked.min(written), arrived, read }
    }
}

fn event(t: HostTime, socket: SocketId, change: Change) -> Event {
    Event { t, body: Body::Socket { socket, change } }
}

fn endpoints(record: &SocketRecord) -> (SocketAddr, SocketAddr) {
    (
        address(record.family, record.local, record.local_port),
        address(record.family, record.remote, record.remote_port),
    )
}

/// From the fields of a record.
pub fn address(family: u16, ip: [u8; 16], port: [u8; 2]) -> SocketAddr {
    let [a, b, c, d, ..] = ip;
    let ip = if i32::from(family) == libc::AF_INET {
        IpAddr::from([a, b, c, d])
    } else {
        IpAddr::from(ip).to_canonical()
    };
    SocketAddr::new(ip, u16::from_be_bytes(port))
}

/// The numbers are part of the kernel's interface.
pub fn tcp_state(number: u8) -> TcpState {
    match number {
        1 => TcpState::Established,
        2 => TcpState::SynSent,
        3 | 12 => TcpState::SynReceived,
        4 => TcpState::FinWait1,
        5 => TcpState::FinWait2,
        6 => TcpState::TimeWait,
        8 => TcpState::CloseWait,
        9 => TcpState::LastAck,
        10 => TcpState::Listen,
        11 => TcpState::Closing,
        _ => TcpState::Closed,
    }
}
