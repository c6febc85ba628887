//! What can be inferred of a process whose messages were not seen: one that was attached to
//! late, or recorded without system calls.

use std::net::SocketAddr;

use super::{Model, Process, ProcessRef, Protocol, Socket, Stage};
use ranksnoop_capture::Depth;

/// Marks those processes, and the connections that they must have dialled.
pub fn orient(model: &mut Model) {
    for key in model.process_refs() {
        let older = model.sockets_of(key).any(|socket| socket.found.is_some());
        let attached = model[key].launch.is_some_and(|launch| model[launch].attached);
        model[key].undecoded = attached && (older || model[model[key].host].depth != Depth::Full);
    }
    for key in model.socket_refs() {
        let socket = &model[key];
        let Some(owner) = socket.owner.map(|owner| &model[owner]).filter(|owner| owner.undecoded)
        else {
            continue;
        };
        let to_master = socket.remote.is_some_and(|remote| meets_on(owner, remote));
        let far_listener = socket.peer.is_some_and(|peer| model[peer].listener.is_some());
        if socket.found.is_some() && socket.listener.is_none() && (to_master || far_listener) {
            let opened = socket.opened;
            model[key].dialled.get_or_insert(opened);
        }
    }
}

fn meets_on(process: &Process, address: SocketAddr) -> bool {
    process.is_told_to_meet_at(address.port())
        || process.facts.meeting_place().is_some_and(|(_, port)| port == address.port())
}

pub fn label(model: &mut Model) {
    for key in model.socket_refs() {
        let socket = &model[key];
        let Some(owner) = socket.owner.map(|owner| &model[owner]).filter(|owner| owner.undecoded)
        else {
            continue;
        };
        let served = socket.listener.map(|_| socket.local).or(socket.remote);
        let Some(served) = served.filter(|_| socket.protocol == Protocol::Unknown) else {
            continue;
        };
        let (nccl, gloo) = (owner.nccl().is_some(), owner.has_gloo_thread());
        model[key].protocol = match served {
            _ if owner.port_in("NCCL_COMM_ID") == Some(served.port()) => Protocol::BOOTSTRAP,
            _ if meets_on(owner, served) && (owner.has_torch() || owner.is_agent) => {
                Protocol::Store
            }
            _ if !joins_peers(model, socket) || nccl && gloo => Protocol::Unknown,
            _ if nccl => Protocol::Nccl(None),
            _ if gloo || owner.has_torch() && owner.facts.launcher_rank().is_some() => {
                Protocol::Gloo
            }
            _ => Protocol::Unknown,
        };
    }
}

/// Gloo and NCCL listen on ports that the kernel picks, and connect to processes like their own.
pub fn joins_peers(model: &Model, socket: &Socket) -> bool {
    let Some((owner, remote)) = socket.owner.map(|owner| &model[owner]).zip(socket.remote) else {
        return false;
    };
    let served = if socket.listener.is_some() { socket.local } else { remote };
    let far_owner =
        socket.counterpart.and_then(|other| model[other].owner).map(|other| &model[other]);
    let alike = far_owner.is_none_or(|other| {
        other.host != owner.host
            || other.facts.executable == owner.facts.executable
                && other.facts.script == owner.facts.script
    });
    socket.is_connection()
        && !owner.is_agent
        && !meets_on(owner, served)
        && model[socket.host]
            .facts
            .as_ref()
            .is_none_or(|_| model[socket.host].is_ephemeral(served.port()))
        && alike
}

impl Model {
    /// Those on which a rank may be waiting for its peers.
    pub fn peer_listeners(&self, process: ProcessRef) -> impl Iterator<Item = &Socket> {
        self.sockets_of(process).filter(move |socket| {
            socket.listening.is_some()
                && self[socket.host].is_ephemeral(socket.local.port())
                && !meets_on(&self[process], socket.local)
                && !socket.local.ip().is_unspecified()
        })
    }

    pub(super) fn inferred_stage(&self, process: ProcessRef, world_size: Option<u32>) -> Stage {
        let others = world_size.map_or(usize::MAX, |size| size.saturating_sub(1) as usize);
        // Gloo connects every pair, and NCCL begins with a ring.
        let needed = if self[process].nccl().is_some() && !self[process].has_gloo_thread() {
            2
        } else if self[process].nccl().is_some() {
            others.min(2)
        } else {
            others
        };
        let to_peers = self
            .sockets_of(process)
            .filter(|socket| socket.protocol != Protocol::Store && joins_peers(self, socket));
        let dialling =
            self.sockets_of(process).any(|socket| socket.is_attempt() && socket.closed.is_none());
        let listening = self.peer_listeners(process).next().is_some();
        let mut store =
            self.sockets_of(process).filter(|socket| socket.protocol == Protocol::Store);
        match to_peers.count() {
            peers if peers >= needed && (peers > 0 || listening) && !dialling => Stage::Connected,
            _ if listening => Stage::Published,
            _ if store.any(|socket| socket.bytes.arrived > 0) => Stage::ReachedStore,
            _ => Stage::Started,
        }
    }
}
