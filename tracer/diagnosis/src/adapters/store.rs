//! PyTorch's TCPStore, and PaddlePaddle's: what a client waits for, and whether the store's host waits for clients.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use ranksnoop_capture::{Direction, Errno, Message, Rank, StoreOp};

use crate::durations::POLLING;
use crate::model::{JobRef, LARGEST_WORLD, Model, Moment, ProcessRef, Protocol, Socket};
use crate::waits::{Holder, On, Wait};

/// Every client adds 1 to it, and the store's host reads it until all have.
const ARRIVALS_KEY: &str = "init/";
/// VALIDATE and PING.
const GREETING_BYTES: u64 = 10;

pub struct Request<'a> {
    pub at: Moment,
    pub op: StoreOp,
    /// The first few of `key_count`.
    pub keys: &'a [String],
    pub key_count: u32,
}

/// A store whose host has done nothing since it began to count its clients.
pub struct Count<'a> {
    /// The host's own connection to its store.
    pub socket: &'a Socket,
    pub clients: u64,
    pub last_arrival: Moment,
    /// Its reads have gone on since then, which a host that has enough clients does not do.
    pub is_polling: bool,
}

impl Socket {
    /// The client's requests, at either end of the connection.
    pub(crate) fn store_requests(&self) -> impl DoubleEndedIterator<Item = Request<'_>> {
        self.messages.iter().filter_map(|(at, _, message)| match message {
            Message::StoreRequest { op, keys, key_count } => {
                Some(Request { at: *at, op: *op, keys, key_count: *key_count })
            }
            _ => None,
        })
    }

    /// Whether it has answered as a store, or been answered by one.
    pub fn has_store_reply(&self, direction: Direction) -> bool {
        self.messages(direction).any(|(_, message)| matches!(message, Message::StoreReply { .. }))
            || self.is_jax_coordination()
    }

    /// The wait for keys that its client is in, or was in when it gave up.
    pub(crate) fn open_store_wait(&self) -> Option<Request<'_>> {
        // A client sends nothing while it waits. After a timeout, a monitor thread may still poll.
        let mut requests = self.store_requests().rev();
        let last = requests.find(|one| !matches!(one.op, StoreOp::CancelWait | StoreOp::Check))?;
        let ends_it = |(at, _, message): &(Moment, _, Message)| {
            *at >= last.at
                && matches!(message, Message::StoreReply { op, found: true, .. } if *op == last.op)
        };
        let blocks = matches!(last.op, StoreOp::Wait | StoreOp::Barrier);
        (blocks && !self.messages.iter().rev().any(ends_it)).then_some(last)
    }

    pub(crate) fn gave_up_on_store_since(&self, since: Moment) -> bool {
        self.dialled.is_some()
            && self.store_requests().any(|one| one.op == StoreOp::CancelWait && one.at >= since)
    }

    /// When it greeted a store, and whether that was before the recording.
    pub(crate) fn greeted_store(&self) -> Option<(Moment, bool)> {
        let ping = self.store_requests().find(|one| one.op == StoreOp::Ping);
        let earlier = self.found.is_some() && self.bytes.written == GREETING_BYTES;
        ping.map(|ping| (ping.at, false)).or(earlier.then(|| (self.opened - self.idle, true)))
    }

    /// The client's number among all that the store has had.
    pub(crate) fn store_arrival(&self) -> Option<(Moment, u64)> {
        self.messages.iter().find_map(|(at, _, message)| match message {
            Message::StoreArrivals { count } => Some((*at, *count)),
            _ => None,
        })
    }
}

pub fn count(model: &Model, host: ProcessRef) -> Option<Count<'_>> {
    let reads_count = |socket: &&Socket| {
        socket.dialled.is_some()
            && socket.store_requests().next_back().is_some_and(|last| {
                matches!(last.op, StoreOp::Wait | StoreOp::Get) && last.keys == [ARRIVALS_KEY]
            })
    };
    let socket = model.sockets_of(host).rfind(reads_count)?;
    let port = socket.target()?.port();
    let served = model.sockets_of(host).filter(|one| one.is_inbound() && one.local.port() == port);
    let (last_arrival, clients) = served.filter_map(Socket::store_arrival).max()?;
    let is_polling = socket.last_alive().since(last_arrival) >= POLLING;
    Some(Count { socket, clients, last_arrival, is_polling })
}

/// The rank that hosts the store goes no further until every rank has connected.
pub(super) fn wait_for_clients(model: &Model, job: JobRef, host: ProcessRef) -> Option<Wait> {
    let count = count(model, host)?;
    let own_size = model[host].member.as_ref().and_then(|member| member.world_size);
    let is_short = own_size.map_or(count.is_polling, |size| count.clients < size.into());
    if !is_short || model[count.socket.host].has_gap_since(count.socket.opened) {
        return None;
    }
    let captured = model.current_ranks(job).iter().filter(|(_, rank)| {
        model[**rank].member.as_ref().is_some_and(|member| member.reached_store.is_some())
    });
    let came: BTreeSet<_> = (captured.map(|(rank, _)| *rank))
        .chain(model[job].uncaptured.iter().map(|one| one.rank))
        .collect();
    let holder = match own_size.or(model.world_size(job)).filter(|size| *size <= LARGEST_WORLD) {
        Some(size) if count.clients < size.into() => Holder::Among {
            in_group: BTreeSet::new(),
            count: size as usize - count.clients as usize,
            ranges: vec![Rank(0)..=Rank(size - 1)],
            except: came,
        },
        _ => Holder::Unknown,
    };
    let (socket, since) = (Some(count.socket.key), count.last_arrival);
    Some(Wait { job, on: On::StoreClients, waiters: vec![host], socket, since, holder })
}

/// Marks the dials that are a store client's although no byte has shown it and no variable names
/// the port, as when the address is set in code.
pub fn recognise_dials(model: &mut Model) {
    for key in model.process_refs() {
        let process = &model[key];
        let has_met = model.sockets_of(key).any(|socket| socket.protocol.is_training());
        if process.launch.is_none() || !process.has_torch() || has_met {
            continue;
        }
        // Python's own clients reach IPv4 on IPv4 sockets, and gRPC dials on threads of its own.
        let is_c10ds = |socket: &&Socket| {
            socket.is_attempt()
                && socket.dialled_as.mapped
                && socket.dialled_as.main_thread
                && socket.dial_error().is_none_or(|(_, errno)| errno != Errno::NO_ADDRESS)
        };
        let dials: Vec<_> = model.sockets_of(key).filter(is_c10ds).map(|one| one.key).collect();
        for dial in dials {
            model[dial].protocol = Protocol::Store;
            model[key].store_port = model[dial].target().map(|target| target.port());
        }
    }
}

/// Whether a bind failed that is like a store's. A store binds all of IPv6 and IPv4, where Python's
/// web servers bind IPv4 unless they are told otherwise.
pub fn was_refused_its_port(model: &Model, key: ProcessRef) -> bool {
    let mut refusals = model.sockets_of(key).filter_map(|socket| socket.refusal);
    model[key].has_torch() && refusals.any(|one| one.address.ip() == Ipv6Addr::UNSPECIFIED)
}
