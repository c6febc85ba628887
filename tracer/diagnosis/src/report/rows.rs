//! The report's lists of ranks and connections.

use std::collections::{BTreeMap, HashSet};

use schemars::JsonSchema;
use serde::Serialize;

use crate::model::{JobRef, Model, Moment, ProcessRef, Socket, Stage, Uncaptured};
use crate::rules::words;
use ranksnoop_capture::{Pid, Rank};

#[derive(Serialize, JsonSchema)]
pub struct RankRow {
    pub job: String,
    pub rank: Rank,
    pub world_size: Option<u32>,
    pub host: String,
    /// Null for a rank without a capture that did not tell it.
    pub pid: Option<Pid>,
    pub stage: Stage,
    /// The furthest stage of start-up that it is known to have got to.
    pub reached: Stage,
    /// How it ended, as `was stopped by SIGTERM`. Null if it succeeded or has not ended.
    pub ending: Option<String>,
    /// False if it is known only from what it told a captured host.
    pub captured: bool,
    pub times: Times,
}

/// Each is null where it did not happen or was not seen.
#[derive(Default, Serialize, JsonSchema)]
pub struct Times {
    pub started: Option<f64>,
    pub reached_store: Option<f64>,
    pub published: Option<f64>,
    pub connected: Option<f64>,
    pub ended: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
pub struct AbsentRow {
    pub job: String,
    pub rank: Rank,
}

#[derive(Serialize, JsonSchema)]
pub struct ConnectionRow {
    pub job: String,
    /// `nccl-bootstrap`, `nccl-proxy`, `nccl-data`, `nccl-ib-setup`, `nccl-ras`, `nccl` (before 2.16), `gloo`, `mpi`,
    /// `tcpstore`, `jax-coordinator`, `http`, `http2`, `tls`, `ssh` or `unknown`.
    pub protocol: String,
    pub time: f64,
    /// The job's end: the one that dialled, where both are the job's.
    pub host: String,
    pub pid: Pid,
    pub local: String,
    pub remote: String,
    /// A name, or an address for a host without a capture.
    pub peer_host: String,
    /// Another process stands in the middle of it.
    pub relayed: bool,
    pub bytes_sent: u64,
    pub bytes_received: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct FailedRow {
    pub job: String,
    /// Of the first attempt.
    pub time: f64,
    pub host: String,
    pub pid: Pid,
    pub remote: String,
    pub peer_host: String,
    /// An errno's name, or `unanswered`.
    pub error: String,
    pub attempts: u32,
}

pub(super) fn rank_rows(model: &Model) -> Vec<RankRow> {
    let of_job = |job: JobRef| {
        let captured = model[job].ranks.iter().filter_map(|process| captured(model, job, *process));
        let mut rows: Vec<_> = captured
            .chain(model[job].uncaptured.iter().map(|one| uncaptured(model, job, one)))
            .collect();
        rows.sort_by_key(|row| row.rank);
        rows
    };
    model.job_refs().flat_map(of_job).collect()
}

fn captured(model: &Model, job: JobRef, key: ProcessRef) -> Option<RankRow> {
    let process = &model[key];
    let member = process.member.as_ref()?;
    Some(RankRow {
        job: model[job].name.clone(),
        rank: member.rank,
        world_size: member.world_size,
        host: model[process.host].name.clone(),
        pid: Some(process.facts.pid),
        stage: process.stage()?,
        reached: member.reached,
        ending: model.ending_of(key).filter(|end| !end.is_success()).map(|end| end.to_string()),
        captured: true,
        times: Times {
            started: Some(process.started.seconds()),
            reached_store: member.reached_store.map(Moment::seconds),
            published: member.joinings.first().map(|joining| joining.published.seconds()),
            connected: member.first_connected.map(Moment::seconds),
            ended: process.exit.map(|(at, _)| at.seconds()),
        },
    })
}

fn uncaptured(
    model: &Model,
    job: JobRef,
    Uncaptured { rank, pid, advert, .. }: &Uncaptured,
) -> RankRow {
    RankRow {
        job: model[job].name.clone(),
        rank: *rank,
        world_size: advert.world_size,
        host: words::origin(model, advert),
        pid: *pid,
        stage: Stage::Published,
        reached: Stage::Published,
        ending: None,
        captured: false,
        times: Times { published: Some(advert.at.seconds()), ..Times::default() },
    }
}

pub(super) fn absent_rows(model: &Model) -> Vec<AbsentRow> {
    let mut rows = Vec::new();
    for (job, root) in model.job_refs().filter_map(|job| Some((job, model.root(job)?))) {
        let heard: HashSet<_> = model[job].uncaptured.iter().map(|one| one.rank).collect();
        let is_unknown =
            |rank: &&Rank| !model.current_ranks(job).contains_key(rank) && !heard.contains(rank);
        let unknown = root.suspects.named().into_iter().flatten().filter(is_unknown);
        rows.extend(unknown.map(|rank| AbsentRow { job: model[job].name.clone(), rank: *rank }));
    }
    rows
}

pub(super) fn connection_rows(model: &Model) -> Vec<ConnectionRow> {
    model.sockets.iter().filter_map(|socket| connection(model, socket)).collect()
}

fn connection(model: &Model, socket: &Socket) -> Option<ConnectionRow> {
    let job = model.job_of_socket(socket).filter(|_| socket.is_connection())?;
    let listed_at_other_end = socket.counterpart.map(|other| &model[other]).is_some_and(|other| {
        model.job_of_socket(other).is_some()
            && (other.dialled.is_none(), other.key) < (socket.dialled.is_none(), socket.key)
    });
    if listed_at_other_end {
        return None;
    }
    Some(ConnectionRow {
        job: model[job].name.clone(),
        protocol: match socket.is_jax_coordination() {
            true => "jax-coordinator".into(),
            false => socket.protocol.to_string(),
        },
        time: socket.opened.seconds(),
        host: model[socket.host].name.clone(),
        pid: model[socket.owner?].facts.pid,
        local: socket.local.to_string(),
        remote: socket.target().or(socket.remote)?.to_string(),
        peer_host: words::place(model, model.far_place(socket)?),
        relayed: socket.peer != socket.counterpart,
        bytes_sent: socket.bytes.written,
        bytes_received: socket.bytes.arrived,
    })
}

pub(super) fn failed_rows(model: &Model) -> Vec<FailedRow> {
    let mut attempts: BTreeMap<_, Vec<&Socket>> = BTreeMap::new();
    for dial in model.sockets.iter().filter(|socket| socket.is_attempt()) {
        dial.target()
            .into_iter()
            .for_each(|target| attempts.entry((dial.host, target)).or_default().push(dial));
    }
    let reached = model.reached();
    let row = |((host, target), dials): (_, Vec<&Socket>)| {
        Some(FailedRow {
            job: model
                [model.job_of_socket(dials[0]).filter(|_| !reached.contains(&(host, target)))?]
            .name
            .clone(),
            time: dials[0].opened.seconds(),
            host: model[dials[0].host].name.clone(),
            pid: model[dials[0].owner?].facts.pid,
            remote: dials[0].target()?.to_string(),
            peer_host: words::place(model, model.far_place(dials[0])?),
            error: dials[0]
                .dial_error()
                .map_or("unanswered".into(), |(_, errno)| errno.to_string()),
            attempts: dials.len() as u32,
        })
    };
    attempts.into_iter().filter_map(row).collect()
}
