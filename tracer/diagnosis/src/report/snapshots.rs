//! The processes that were attached to, as they were found.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::Serialize;

use super::section::Section;
use crate::model::{Model, ProcessRef, Socket};
use crate::rules::words;
use ranksnoop_capture::{Pid, Rank, TcpState, Vendor};

const MOST_PROCESSES: usize = 3;
const MOST_SOCKETS: usize = 6;

#[derive(Serialize, JsonSchema)]
pub struct Snapshot {
    pub job: String,
    pub host: String,
    pub pid: Pid,
    pub program: String,
    pub rank: Option<Rank>,
    /// The allow-listed variables that it was started with.
    pub environment: BTreeMap<String, String>,
    pub nccl_version: Option<String>,
    pub threads: Vec<ThreadsRow>,
    /// Those with something amiss first.
    pub sockets: Vec<SocketRow>,
    #[serde(skip)]
    connected: bool,
    #[serde(skip)]
    vendor: Vendor,
}

/// Threads of one name that do the same thing.
#[derive(Serialize, JsonSchema)]
pub struct ThreadsRow {
    pub name: String,
    pub count: u32,
    /// A system call, `running`, `stopped`, or else a kernel function.
    pub doing: String,
    /// The far end of the socket that the call is on, or a listener's own address.
    pub on: Option<SocketAddr>,
}

#[derive(Serialize, JsonSchema)]
pub struct SocketRow {
    pub state: TcpState,
    pub local: SocketAddr,
    pub remote: Option<SocketAddr>,
    /// Bytes, or for a listener connections, that wait for the process.
    pub receive_queue: u32,
    /// Bytes that the peer has not acknowledged, or a listener's backlog.
    pub send_queue: u32,
    pub idle_seconds: f64,
    /// Who holds the other end, where that is known.
    pub peer: Option<String>,
}

pub fn of(model: &Model) -> Vec<Snapshot> {
    model.process_refs().filter_map(|process| snapshot(model, process)).collect()
}

fn snapshot(model: &Model, key: ProcessRef) -> Option<Snapshot> {
    let (process, job) = (&model[key], model.job_of(key)?);
    let mut sockets: Vec<_> =
        model.sockets_of(key).filter_map(|socket| row(model, socket)).collect();
    sockets.sort_by_key(|row| {
        let queued = row.receive_queue > 0 || row.send_queue > 0 && row.remote.is_some();
        (
            matches!(row.state, TcpState::Established | TcpState::Listen),
            !queued,
            row.state != TcpState::Listen,
        )
    });
    let threads = process.threads.iter().map(|threads| ThreadsRow {
        name: threads.name.clone(),
        count: threads.count,
        doing: threads.doing.clone(),
        on: model
            .sockets_of(key)
            .find(|socket| Some(socket.id) == threads.socket)
            .map(|socket| socket.remote.unwrap_or(socket.local)),
    });
    let takes_part = !sockets.is_empty() || process.nccl().is_some() || process.has_torch();
    (takes_part
        && !process.threads.is_empty()
        && process.started < model[process.launch?].started - crate::durations::AT_ONCE
        || process.undecoded && !sockets.is_empty())
    .then(|| Snapshot {
        job: model[job].name.clone(),
        host: model[process.host].name.clone(),
        pid: process.facts.pid,
        program: words::program(process),
        rank: process.member.as_ref().map(|member| member.rank),
        environment: process.facts.environment.clone().unwrap_or_default(),
        nccl_version: process.nccl().and_then(|nccl| nccl.version.clone()),
        threads: threads.collect(),
        sockets,
        connected: process.is_connected(),
        vendor: process.vendor(),
    })
}

fn row(model: &Model, socket: &Socket) -> Option<SocketRow> {
    Some(SocketRow {
        state: socket.found?,
        local: socket.local,
        remote: socket.remote,
        receive_queue: socket.queues[0],
        send_queue: socket.queues[1],
        idle_seconds: if socket.remote.is_some() { socket.idle.as_secs_f64() } else { 0.0 },
        peer: socket
            .counterpart
            .and_then(|other| model[other].owner)
            .map(|owner| words::briefly(model, Some(owner))),
    })
}

/// The first few, with ranks that are stuck ahead of the rest.
pub fn section(snapshots: &[Snapshot]) -> Option<Section> {
    let mut in_order: Vec<_> = snapshots.iter().collect();
    in_order.sort_by_key(|one| (one.rank.is_none(), one.connected, one.rank));
    let mut before: Vec<_> =
        in_order.iter().take(MOST_PROCESSES).flat_map(|one| lines(one)).collect();
    if let Some(more @ 1..) = snapshots.len().checked_sub(MOST_PROCESSES) {
        before.push(format!("and {more} more, which --format json lists"));
    }
    (!before.is_empty()).then(|| Section { before, ..Section::new("Snapshot") })
}

fn lines(one: &Snapshot) -> Vec<String> {
    let rank = one.rank.map_or(String::new(), |rank| format!("rank {rank}, "));
    let nccl = one
        .nccl_version
        .as_ref()
        .map_or(String::new(), |version| format!(", {} {version}", one.vendor.library()));
    let mut lines = vec![format!("{rank}{} (pid {}) on {}{nccl}", one.program, one.pid, one.host)];
    let settings: Vec<_> = one
        .environment
        .iter()
        .map(|(name, value)| format!("{name}={}", words::shell_word(value)))
        .collect();
    lines.extend((!settings.is_empty()).then(|| format!("  set: {}", settings.join(" "))));
    let threads = one.threads.iter().map(|row| {
        let count = if row.count > 1 { format!("{} x ", row.count) } else { String::new() };
        let state = if ["running", "stopped"].contains(&&*row.doing) { "" } else { "in " };
        format!(
            "{count}{} {state}{}{}",
            row.name,
            row.doing,
            row.on.map_or(String::new(), |address| format!(" on {address}"))
        )
    });
    lines.push(format!("  threads: {}", words::list(threads)));
    for row in one.sockets.iter().take(MOST_SOCKETS) {
        let state = serde_json::to_value(row.state).unwrap_or_default();
        let rest = row.remote.map_or(format!(", {} waiting", row.receive_queue), |remote| {
            let peer = row.peer.as_ref().map_or(String::new(), |peer| format!(" ({peer})"));
            format!(
                " to {remote}{peer}, {} B unread, {} B unacknowledged, idle {:.0} s",
                row.receive_queue, row.send_queue, row.idle_seconds
            )
        });
        lines.push(format!("  {} {}{rest}", state.as_str().unwrap_or_default(), row.local));
    }
    lines.extend(
        one.sockets
            .len()
            .checked_sub(MOST_SOCKETS)
            .filter(|more| *more > 0)
            .map(|more| format!("  and {}", words::count(more, "more socket"))),
    );
    lines
}
