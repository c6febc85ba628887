//! What the kernel's socket table shows of a socket, as changes.

use foldhash::HashMap;
use zerocopy::FromZeros;

use super::{Sockets, Tracked, event};
use crate::now;
use crate::parse::tcp_state;
use crate::snapshot::Entry;
use crate::tcp_info::TcpInfo;
use crate::traffic::Progress;
use ranksnoop_capture::wire::Side;
use ranksnoop_capture::{Bytes, Change, Event, Netns, ProcessId, SocketId, TcpState};

impl Sockets {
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
            _ => tracked.counters(entry, info),
        };
        // That a silence has grown is no news.
        let mut news = change.clone();
        if let Change::Sample { movement: Some(movement), .. } = &mut news {
            movement.idle_ms = 0;
        }
        if tracked.sampled.replace(news.clone()) != Some(news) {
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

impl Tracked {
    fn counters(&mut self, entry: &Entry, info: TcpInfo) -> Change {
        use TcpState::{CloseWait, Closing, LastAck};
        let peer_closed = matches!(tcp_state(info.state), CloseWait | LastAck | Closing);
        let acked = if self.side.is_some() { info.bytes_acked } else { info.payload_acked() };
        let stuck_ms = info.stuck_ms(entry.unacked, self.reading.as_ref());
        let first = self.reading.replace((info, stuck_ms)).is_none();
        let bytes =
            self.bytes(acked, entry.unacked, info.bytes_received, entry.unread, peer_closed);
        let (t, total) = (now(), bytes.acked + bytes.arrived);
        if first && self.found.is_some() {
            self.pace.begin_at(t, total, info.idle_ms());
        }
        let movement = self.pace.read(t, total, info.idle_ms());
        Change::Sample { bytes, stall: info.stall(stuck_ms), movement }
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
