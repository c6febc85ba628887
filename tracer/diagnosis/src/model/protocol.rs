//! Labels connections, from their first messages and from the addresses that were handed out.

use std::collections::{HashMap, HashSet};

use super::{Library, Model, ProcessRef, Socket};
use ranksnoop_capture::{Direction, Message, Protocol};

/// The processes with a sign of NCCL that could not be chance.
fn nccl_processes(model: &Model) -> HashSet<ProcessRef> {
    let sure = |(_, _, message): &(_, _, Message)| {
        matches!(
            message,
            Message::NcclCheckIn { .. }
                | Message::NcclAddress { .. }
                | Message::NcclHello { communicator: None, .. }
        )
    };
    model
        .sockets
        .iter()
        .filter(|socket| socket.messages.iter().any(sure))
        .filter_map(|socket| socket.owner)
        .collect()
}

pub fn label_by_content(model: &mut Model) {
    let nccl = nccl_processes(model);
    for socket in &mut model.sockets {
        let is_nccl = socket.owner.is_some_and(|owner| nccl.contains(&owner));
        let label = |message: &Message| match message {
            Message::NcclHello { .. } if !is_nccl => None,
            Message::Foreign { .. } if socket.is_jax_coordination() => None,
            _ => Protocol::of(message),
        };
        // What the client speaks comes first, whatever the server answers.
        let client = if socket.dialled.is_some() { Direction::Sent } else { Direction::Received };
        let spoken = socket.messages(client).find_map(|(_, message)| label(message));
        let found = spoken.or_else(|| socket.messages.iter().find_map(|entry| label(&entry.2)));
        socket.protocol = found.unwrap_or(Protocol::Unknown);
    }
    share_with_counterparts(model);
}

pub fn label_by_address(model: &mut Model) {
    let nccl = nccl_processes(model);
    let advertised: HashMap<_, _> =
        model.adverts.iter().map(|advert| ((advert.job, advert.address), advert.library)).collect();
    let stores = model.sockets.iter().filter(|socket| socket.protocol == Protocol::Store);
    let stores: HashSet<_> =
        stores.filter_map(|socket| model.job_of_socket(socket).zip(socket.target())).collect();
    let marked = model.sockets.iter().filter(|socket| socket.serves.is_some());
    let marked = marked.filter_map(|socket| Some((socket.owner?, socket))).collect();
    let served = Vec::from_iter(model.sockets.iter().map(|socket| serving(model, &marked, socket)));
    for key in model.socket_refs() {
        let socket = &model[key];
        let Some(job) =
            model.job_of_socket(socket).filter(|_| socket.protocol == Protocol::Unknown)
        else {
            continue;
        };
        // Anybody may connect to a listener: an inbound connection needs bytes, or a job behind it.
        let from_job =
            socket.counterpart.is_some_and(|other| model.job_of_socket(&model[other]).is_some());
        let address =
            socket.target().or((from_job || socket.bytes.arrived > 0).then_some(socket.local));
        let on_nccl_listener =
            socket.listener.is_some_and(|listener| model[listener].listens_like_nccl());
        model[key].protocol = match address.map(|address| advertised.get(&(job, address))) {
            Some(Some(Library::Gloo)) => Protocol::Gloo,
            Some(Some(Library::Nccl)) => Protocol::BOOTSTRAP,
            Some(Some(Library::Mpi)) => Protocol::Mpi,
            // torchrun tries the store's port with an empty connection.
            _ if socket.target().is_some_and(|target| stores.contains(&(job, target))) => {
                Protocol::Store
            }
            Some(None)
                if on_nccl_listener && socket.owner.is_some_and(|owner| nccl.contains(&owner)) =>
            {
                Protocol::Nccl(None)
            }
            // A peer may have no capture, and so no listener that is known.
            _ => match served[key.0] {
                Some(Library::Mpi) if address.is_some() => Protocol::Mpi,
                Some(Library::Gloo) if address.is_some() => Protocol::Gloo,
                _ => Protocol::Unknown,
            },
        };
    }
    share_with_counterparts(model);
}

/// The library of the listener that accepted it, or of one like the listener that it dialled.
fn serving(
    model: &Model,
    marked: &HashMap<ProcessRef, &Socket>,
    socket: &Socket,
) -> Option<Library> {
    if let Some(listener) = socket.listener {
        return model[listener].serves;
    }
    let (target, host) = (socket.target()?, &model[socket.host]);
    let own = marked.get(&socket.owner?)?;
    let is_like = match own.any_port {
        true => host.is_ephemeral(target.port()),
        false => own.local.port().abs_diff(target.port()) < 256,
    };
    own.serves.filter(|_| is_like && !host.has(target.ip()))
}

fn share_with_counterparts(model: &mut Model) {
    for key in model.socket_refs() {
        if let Some(other) =
            model[key].counterpart.filter(|_| model[key].protocol == Protocol::Unknown)
        {
            model[key].protocol = model[other].protocol.clone();
        }
    }
}
