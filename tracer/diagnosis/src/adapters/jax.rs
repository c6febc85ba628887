//! JAX: its processes register with process 0, which answers once all have. It never says how many
//! it expects.

use std::collections::BTreeSet;

use ranksnoop_capture::{Framework, Message, Rank};

use crate::durations::AT_ONCE;
use crate::model::{JobRef, LARGEST_WORLD, Model, Place, ProcessRef, Protocol, Refusal, Socket};
use crate::waits::{Holder, On, Wait};

impl Socket {
    fn carries(&self, wanted: &Message) -> bool {
        self.messages.iter().any(|(.., message)| message == wanted)
    }

    pub(crate) fn is_jax_coordination(&self) -> bool {
        self.carries(&Message::JaxRegister)
    }

    fn jax_process(&self) -> Option<Rank> {
        self.messages.iter().find_map(|(.., message)| match message {
            Message::JaxProcess { id } => Some(*id),
            _ => None,
        })
    }
}

pub(super) fn recognise(model: &mut Model) {
    for key in model.process_refs() {
        let sockets = || model.sockets_of(key);
        let client = sockets().find(|one| one.dialled.is_some() && one.is_jax_coordination());
        if let Some(client) = client {
            let id = client.jax_process().or_else(|| model[client.counterpart?].jax_process());
            let (port, process) = (client.target().map(|target| target.port()), &mut model[key]);
            let size = process
                .facts
                .launcher_rank()
                .filter(|(own, _)| Some(*own) == id)
                .and_then(|(_, size)| size);
            (process.stated_rank, process.store_port) = (id.map(|id| (id, size)), port);
            process.framework = Some(Framework::Jax);
        } else if model[key].framework == Some(Framework::Jax)
            && !sockets().any(|one| one.protocol.is_training())
        {
            recognise_attempts(model, key);
        }
    }
}

/// Before any call has shown the coordinator. Exporters and loggers use gRPC too.
fn recognise_attempts(model: &mut Model, key: ProcessRef) {
    let process = &model[key];
    let mut frames = process.stacks.iter().filter_map(|reading| reading.stack.frames.first());
    let is_joining = frames.any(|frame| frame.file == "jax/_src/distributed.py");
    // gRPC reaches IPv4 on IPv6 sockets, which Python's own clients do not.
    let by_grpc = model.sockets_of(key).filter(|one| is_joining && one.dialled_as.mapped);
    let dialled = by_grpc.filter_map(Socket::target).next_back();
    let died_of =
        |refusal: &Refusal| process.exit.is_some_and(|(at, _)| at.since(refusal.at) < AT_ONCE);
    let refused = model.sockets_of(key).find_map(|one| one.refusal.filter(died_of));
    let port = dialled.or(refused.map(|refusal| refusal.address)).map(|address| address.port());
    let attempts = model.sockets_of(key).filter(|one| one.is_attempt() && one.target() == dialled);
    for dial in Vec::from_iter(attempts.map(|one| one.key)) {
        model[dial].protocol = Protocol::Store;
    }
    model[key].store_port = port;
}

/// Process 0 crashes the moment that it finds its port taken, too soon for its libraries to be seen.
/// The others' dials then say what it was.
pub(super) fn recognise_crashed_hosts(model: &mut Model) {
    let of_jax = |dial: &&Socket| {
        dial.owner.is_some_and(|owner| model[owner].framework == Some(Framework::Jax))
    };
    let called = model
        .sockets
        .iter()
        .filter(of_jax)
        .filter_map(|dial| Some((model.far_place(dial)?, dial.target()?.port())));
    let called = BTreeSet::from_iter(called);
    for key in model.socket_refs() {
        let socket = &model[key];
        if let (Some(owner), Some(refusal)) = (socket.owner, socket.refusal)
            && model[owner].facts.libraries.is_none()
            && called.contains(&(Place::Host(socket.host), refusal.address.port()))
        {
            (model[owner].framework, model[owner].store_port) =
                (Some(Framework::Jax), Some(refusal.address.port()));
        }
    }
}

/// The calls that a coordinator has had, in order, unless it has answered them.
pub(super) fn registrations(model: &Model, host: ProcessRef) -> Option<Vec<&Socket>> {
    let calls = model.sockets_of(host).filter(|one| one.is_inbound() && one.is_jax_coordination());
    let calls = Vec::from_iter(calls);
    (!calls.iter().any(|call| call.carries(&Message::JaxJoined))).then_some(calls)
}

pub(super) fn wait_for_processes(model: &Model, job: JobRef, host: ProcessRef) -> Option<Wait> {
    let calls = registrations(model, host)?;
    let last =
        calls.last().filter(|_| !model[model[host].host].has_gap_since(model[host].started))?;
    let came: Option<BTreeSet<_>> = calls.iter().map(|call| call.jax_process()).collect();
    let absent = came.as_ref().and_then(|came| {
        let size = model.world_size(job).unwrap_or(came.last()?.0).min(LARGEST_WORLD);
        Some(BTreeSet::from_iter((0..size).map(Rank).filter(|rank| !came.contains(rank))))
    });
    let holder = absent.filter(|absent| !absent.is_empty()).map_or(Holder::Unknown, Holder::Ranks);
    let callers = calls.iter().filter_map(|call| model[call.counterpart?].owner);
    let waiters = Vec::from_iter(BTreeSet::from_iter(callers.chain([host])));
    Some(Wait {
        job,
        on: On::StoreClients,
        waiters,
        socket: Some(last.key),
        since: last.opened,
        holder,
    })
}
