//! For `loopback-advertised`: ranks that a snapshot finds waiting for their peers on loopback.

use std::net::{IpAddr, Ipv4Addr};

use super::interface_advice::working_connection;
use crate::durations::RECOVERY;
use crate::model::{JobRef, Library, Model, ProcessRef, Protocol, Socket, Stage};
use crate::rules::words;

pub struct Waiter<'a> {
    pub job: JobRef,
    pub library: Library,
    pub listener: &'a Socket,
    /// Why its peers must be on other hosts, as something that the rank did.
    pub grounds: String,
}

pub fn waiters(model: &Model) -> impl Iterator<Item = Waiter<'_>> {
    model
        .process_refs()
        .filter(|process| model[*process].undecoded)
        .filter_map(|process| waiter(model, process))
}

fn waiter(model: &Model, key: ProcessRef) -> Option<Waiter<'_>> {
    let (process, job) = (&model[key], model.job_of(key)?);
    let member = process.member.as_ref().filter(|member| member.reached == Stage::Published)?;
    let listeners: Vec<_> = model.peer_listeners(key).collect();
    let listener = *listeners
        .last()
        .filter(|_| listeners.iter().all(|socket| socket.local.ip().is_loopback()))?;
    let host = &model[process.host];
    let own_name = host
        .listed_addresses(&host.facts.as_ref()?.name)
        .any(|ip| ip == listener.local.ip() && ip != Ipv4Addr::LOCALHOST);
    // Debuggers and loggers listen on loopback too.
    let library = match listeners.len() {
        _ if process.has_gloo_thread() || own_name && process.has_torch() => Library::Gloo,
        2.. if process.nccl().is_some() && process.setting("NCCL_SOCKET_IFNAME").is_some() => {
            Library::Nccl
        }
        _ => return None,
    };
    let stirred = model
        .sockets_of(key)
        .filter(|socket| socket.remote.is_some())
        .map(|socket| socket.opened - socket.idle)
        .max();
    if model.last_seen(key).since(stirred.unwrap_or(listener.opened)) < RECOVERY {
        return None;
    }

    let elsewhere =
        working_connection(model, job, process.host).filter(|socket| socket.protocol.is_training());
    // Of two Gloo ranks the one with the greater address dials, so this one may need no caller.
    let dials_out = |socket: &Socket| {
        socket.remote.is_some_and(|remote| remote.ip() < listener.local.ip())
            && socket.end_of_input().is_none()
    };
    if library == Library::Gloo && elsewhere.is_some_and(dials_out) {
        return None;
    }
    let world_size = member.world_size?;
    let master = process.facts.meeting_place().map(|(master, _)| master);
    let master_ip =
        master.and_then(|name| name.parse::<IpAddr>().ok().or(host.listed_addresses(name).next()));
    let clients = model
        .sockets_of(key)
        .filter(|socket| {
            socket.protocol == Protocol::Store
                && socket.listener.is_some()
                && socket.end_of_input().is_none()
        })
        .count();
    let grounds = match process
        .facts
        .variable("LOCAL_WORLD_SIZE")
        .and_then(|size| size.parse::<u32>().ok())
    {
        _ if let Some(place) = elsewhere.and_then(|socket| model.far_place(socket)) => {
            format!("has its job's other ranks on {}", words::place(model, place))
        }
        Some(local) => (local < world_size)
            .then(|| format!("is one of {local} ranks here, out of {world_size}"))?,
        None if master_ip.is_some_and(|ip| !host.has(ip)) => {
            format!("has its master on another host, {}", master?)
        }
        // A store's host opens its listener only after every rank has come.
        None if (1..world_size as usize).contains(&clients)
            && !matches!(master?, "localhost" | "127.0.0.1" | "::1") =>
        {
            format!(
                "hosts the store, which {} of {world_size} ranks reached and have left again",
                world_size as usize - clients
            )
        }
        None => return None,
    };
    Some(Waiter { job, library, listener, grounds })
}
