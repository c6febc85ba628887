//! Gives each socket a lasting id, whether a hook or a snapshot shows it first.
//!
//! No kernel address and no payload gets past this module.

mod hooks;
mod pace;
mod snapshots;

use std::net::SocketAddr;

use foldhash::{HashMap, HashSet};

use crate::tcp_info::TcpInfo;
use ranksnoop_capture::wire::{Conversation, Side};
use ranksnoop_capture::{Body, Bytes, Change, Event, HostTime, Netns, SocketId, TcpState};

type Tuple = (Netns, SocketAddr, Option<SocketAddr>);

#[derive(Default)]
struct Tracked {
    netns: Option<Netns>,
    inode: u64,
    tuple: Option<Tuple>,
    /// Which end this is, if the handshake was seen.
    side: Option<Side>,
    /// These have been reported, from the call itself or from what stands in for it.
    is_bound: bool,
    is_listening: bool,
    /// Set once its FIN is queued, which would count as a byte from then on.
    final_written: Option<u64>,
    sampled: Option<Change>,
    pace: pace::Pace,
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
    /// Since when system calls are seen. Before that, a change of state must stand for them.
    pub hooked_since: Option<HostTime>,
}

impl Sockets {
    pub fn forget_namespace(&mut self, netns: Netns) {
        let inside = self.tracked.iter().filter(|(_, tracked)| tracked.netns == Some(netns));
        for socket in inside.map(|(socket, _)| *socket).collect::<Vec<_>>() {
            self.remove(socket);
        }
        self.by_address.retain(|_, socket| self.tracked.contains_key(socket));
        self.departed.retain(|(own, ..)| *own != netns);
    }

    fn open(&mut self, t: HostTime, netns: Netns, inode: u64, out: &mut Vec<Event>) -> SocketId {
        self.count += 1;
        let socket = SocketId(self.count);
        self.tracked
            .insert(socket, Box::new(Tracked { netns: Some(netns), inode, ..Tracked::default() }));
        if inode != 0 {
            self.by_inode.insert(inode, socket);
        }
        out.push(event(t, socket, Change::Open { netns, inode }));
        socket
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

    pub fn with_inode(&self, inode: u64) -> Option<SocketId> {
        self.by_inode.get(&inode).copied()
    }
}

impl Tracked {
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
