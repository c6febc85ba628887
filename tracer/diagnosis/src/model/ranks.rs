//! Which processes are ranks, and how far each got.

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::Serialize;

use super::{Advert, JobRef, Library, Model, Moment, Process, ProcessRef, Protocol, Socket};
use ranksnoop_capture::{Direction, Message, Rank};

use crate::adapters::{launchers, store, torch};
use crate::durations::TOGETHER;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    Started,
    ReachedStore,
    Published,
    Connected,
    /// It exited with status 0.
    Done,
    /// It ended in any other way.
    Exited,
}

pub struct Member {
    pub rank: Rank,
    pub world_size: Option<u32>,
    /// The furthest that it got in its latest group, whether or not it has ended since.
    pub reached: Stage,
    /// When it had all the connections of its first group.
    pub first_connected: Option<Moment>,
    /// When it first tried to reach the others.
    pub arrived: Option<Moment>,
    pub reached_store: Option<Moment>,
    /// For each address that it published, in order.
    pub joinings: Vec<Joining>,
}

#[derive(Clone, Copy)]
pub struct Joining {
    pub library: Library,
    pub published: Moment,
    /// When the address had served its purpose.
    pub connected: Option<Moment>,
}

impl Process {
    pub fn stage(&self) -> Option<Stage> {
        let ended = self
            .exit
            .map(|(_, status)| if status.succeeded() { Stage::Done } else { Stage::Exited });
        self.member.as_ref().map(|member| ended.unwrap_or(member.reached))
    }

    /// Whether it is a rank that has all the connections that it set out to make.
    pub fn is_connected(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.reached == Stage::Connected)
    }
}

pub fn identify(model: &mut Model) {
    let mut published: HashMap<ProcessRef, Vec<&Advert>> = HashMap::new();
    for advert in model.adverts.iter().filter(|advert| advert.rank.is_some()) {
        advert
            .publisher
            .into_iter()
            .for_each(|process| published.entry(process).or_default().push(advert));
    }
    let participants = model.process_refs().filter(|process| takes_part(model, *process));
    let by_variable = launchers::ranks_by_variable(model, participants);
    let member_of = |process| {
        let published = published.get(&process).map_or(&[][..], Vec::as_slice);
        member(model, process, published, by_variable.get(&process).copied())
    };
    let members: Vec<_> = model.process_refs().map(member_of).collect();
    model.processes.iter_mut().zip(members).for_each(|(process, member)| process.member = member);
    dismiss_probes(model);
    for job in model.job_refs() {
        let mut ranks: Vec<_> = model[job]
            .processes
            .iter()
            .copied()
            .filter(|process| model[*process].member.is_some())
            .collect();
        ranks.sort_by_key(|process| {
            (model[*process].member.as_ref().map(|member| member.rank), model[*process].started)
        });
        let member = |process: &ProcessRef| model[*process].member.as_ref();
        let current: BTreeMap<_, _> =
            ranks.iter().filter_map(|process| Some((member(process)?.rank, *process))).collect();
        let world_size = current.values().filter_map(|process| member(process)?.world_size).max();
        let job = &mut model[job];
        (job.ranks, job.current, job.world_size) = (ranks, current, world_size);
    }
}

pub fn note_start_ups(model: &mut Model) {
    for job in model.job_refs() {
        model[job].started_up = model.is_through_startup(job);
    }
}

/// A script that waits for the master with one short process after another gives each its rank's
/// variables.
fn dismiss_probes(model: &mut Model) {
    let place = |key: ProcessRef| Some((model[key].launch?, model[key].member.as_ref()?.rank));
    // The script's own process, which is the oldest, may become the rank by `exec`.
    let began =
        |key| model.sockets_of(key).map(|one| one.opened).min().unwrap_or(model[key].started);
    let mut latest = HashMap::new();
    for key in model.process_refs() {
        let known = latest.entry(place(key)).or_insert(began(key));
        *known = began(key).max(*known);
    }
    let is_probe = |key: &ProcessRef| {
        let process = &model[*key];
        let never_joined = process.member.as_ref().is_some_and(|member| member.joinings.is_empty());
        let was_followed = process.exit.is_some() && began(*key) < latest[&place(*key)];
        // A rank of an agent's earlier attempt has spoken to the store, or has PyTorch at least.
        let is_earlier_attempt = process.attempt().is_some()
            && (process.has_torch() || model.sockets_of(*key).any(|one| !one.messages.is_empty()));
        let overlaps = process.has_torch() && model.last_seen(*key) > latest[&place(*key)];
        never_joined && was_followed && !(process.undecoded || is_earlier_attempt || overlaps)
    };
    let probes: Vec<_> = model.process_refs().filter(is_probe).collect();
    probes.into_iter().for_each(|key| model[key].member = None);
}

fn meets(process: &Process, socket: &Socket) -> bool {
    let at_master = |port: u16| process.port_in("MASTER_PORT") == Some(port);
    socket.protocol.is_training()
        || socket.target().is_some_and(|target| at_master(target.port()))
        || socket.refusal.is_some_and(|refusal| at_master(refusal.address.port()))
}

/// Shells and helpers inherit a rank's variables, so those alone make no rank.
fn takes_part(model: &Model, key: ProcessRef) -> bool {
    let process = &model[key];
    let master = process.facts.variable("MASTER_ADDR");
    let looks_for_master = (process.lookups.iter())
        .any(|(_, lookup)| master.is_some_and(|master| master.eq_ignore_ascii_case(&lookup.name)));
    let listens_for_nccl =
        || process.nccl().is_some() && model.peer_listeners(key).next().is_some();
    process.launch.is_some()
        && (looks_for_master
            || !process.handles.is_empty()
            || model.entered_mpi(key).is_some()
            || model.sockets_of(key).any(|socket| socket.serves.is_some())
            || model.sockets_of(key).any(|socket| !socket.relays && meets(process, socket))
            || process.undecoded && listens_for_nccl())
}

/// Whoever hosts the store that the job's groups use is rank 0, whatever its variables say.
fn hosts_store(model: &Model, key: ProcessRef) -> bool {
    let of_groups = |socket: &Socket| {
        let mut keys = socket.store_requests().flat_map(|request| request.keys);
        socket.is_inbound() && keys.any(|key| torch::meaning(key) != torch::Key::Other)
    };
    !model[key].is_agent
        && store::count(model, key).is_some()
        && model.sockets_of(key).any(of_groups)
}

fn member(
    model: &Model,
    key: ProcessRef,
    published: &[&Advert],
    by_variable: Option<(Rank, Option<u32>)>,
) -> Option<Member> {
    let process = &model[key];
    process.launch?;
    let sockets = || model.sockets_of(key).filter(|socket| !socket.relays);
    // A rank has another number in each smaller group that it joins.
    let largest =
        published.iter().max_by_key(|advert| (advert.world_size, std::cmp::Reverse(advert.at)));
    let by_wire = largest.and_then(|advert| Some((advert.rank?, advert.world_size)));
    let by_ledger = || {
        let numbered = model.handles_of(key).filter_map(|one| Some((one.rank?, one.size)));
        numbered.min_by_key(|(_, size)| std::cmp::Reverse(*size))
    };
    let first_call = model.handles_of(key).filter_map(|one| Some(one.calls.get(&1)?.at)).min();
    let (rank, world_size) = match (by_variable, by_wire.or_else(by_ledger)) {
        // Without a size, a variable still knows better than a group that may be a subgroup.
        (Some((rank, None)), Some((_, size))) => (rank, size.filter(|size| rank.0 < *size)),
        (Some(own), Some(stated)) => std::cmp::max_by_key(own, stated, |(_, size)| *size),
        (Some(only), None) | (None, Some(only)) => only,
        (None, None) => hosts_store(model, key).then_some((Rank(0), None))?,
    };

    let joinings = joinings(model, key, published);
    let replies = sockets().flat_map(|socket| socket.messages(Direction::Received));
    let reached_store = replies
        .filter(|(_, message)| matches!(message, Message::StoreReply { .. }))
        .map(|(at, _)| at)
        .chain(sockets().filter(|one| one.is_jax_coordination()).filter_map(|one| one.dialled))
        .min();
    // MPI connects two ranks when they first exchange something, so one connection is all there may be.
    let by_mpi = sockets().filter(|one| {
        one.protocol == Protocol::Mpi
            && !process.has_torch()
            && one.bytes.arrived.min(one.bytes.written) > 0
    });
    let first_call = by_mpi.filter_map(|one| one.established).chain(first_call).min();
    let reached = match joinings.iter().all(|joining| joining.connected.is_some()) {
        _ if published.is_empty() && process.undecoded => model.inferred_stage(key, world_size),
        _ if published.is_empty() && first_call.is_some() => Stage::Connected,
        _ if published.is_empty() && sockets().any(|one| one.serves.is_some()) => Stage::Published,
        _ if published.is_empty() && reached_store.is_some() => Stage::ReachedStore,
        _ if published.is_empty() => Stage::Started,
        true => Stage::Connected,
        false => Stage::Published,
    };
    let dials =
        sockets().filter(|socket| meets(process, socket)).filter_map(|socket| socket.dialled);
    let arrived = dials.min().filter(|_| !process.undecoded).map(|dialled| {
        // The look-up of the master is part of the attempt.
        let waits = model.dns_waits(key);
        waits
            .iter()
            .find(|wait| wait.from <= dialled && dialled.since(wait.until) < TOGETHER)
            .map_or(dialled, |wait| wait.from)
    });
    let inferred = (process.undecoded && reached == Stage::Connected)
        .then(|| sockets().map(|socket| socket.established.unwrap_or(socket.opened)).max());
    let first_connected =
        joinings.first().map_or(inferred.flatten().or(first_call), |joining| joining.connected);
    Some(Member { rank, world_size, reached, first_connected, arrived, reached_store, joinings })
}

fn joinings(model: &Model, process: ProcessRef, published: &[&Advert]) -> Vec<Joining> {
    let mut published = published.to_vec();
    published.sort_by_key(|advert| advert.at);
    let gloo = model.sockets_of(process).filter(|socket| socket.protocol == Protocol::Gloo);
    let mut pairs: Vec<_> = gloo.filter_map(|socket| socket.established).collect();
    pairs.sort();
    // It has gone on from the groups whose sockets may have been retired.
    let is_recent = |advert: &&&Advert| Some(advert.at) > model.groups_retired_until;
    let first_recent = published.iter().find(is_recent).map(|advert| advert.at);
    if first_recent > published.first().map(|advert| advert.at) {
        pairs.retain(|established| Some(*established) >= first_recent);
    }
    let mut peers = 0;
    let mut connected = |advert: &Advert| match advert.library {
        _ if Some(advert.at) < first_recent => Some(advert.at),
        // Gloo connects every pair, and does not finish one group before it has them all.
        Library::Gloo => {
            peers += advert.world_size.map_or(0, |size| size.saturating_sub(1)) as usize;
            peers.checked_sub(1).map_or(Some(advert.at), |last| pairs.get(last).copied())
        }
        // The root calls at one of an NCCL rank's addresses, and the previous rank at the other.
        Library::Nccl | Library::Mpi => {
            let callers = model.on_port(model[process].host, advert.address.port());
            let spoke = |socket: &&Socket| {
                socket.owner == Some(process)
                    && socket.messages(Direction::Received).next().is_some()
            };
            callers.filter(spoke).find_map(|socket| socket.established)
        }
    };
    published
        .iter()
        .map(|advert| Joining {
            library: advert.library,
            published: advert.at,
            connected: connected(advert),
        })
        .collect()
}

impl Model {
    /// The latest process of each rank. An elastic restart replaces the earlier ones.
    pub fn current_ranks(&self, job: JobRef) -> &BTreeMap<Rank, ProcessRef> {
        &self[job].current
    }

    /// The largest that any captured rank of the latest attempt believes in.
    pub fn world_size(&self, job: JobRef) -> Option<u32> {
        self[job].world_size
    }

    /// A process that was started as this rank, whether or not it has used a socket yet.
    pub fn process_of_rank(&self, job: JobRef, rank: Rank) -> Option<ProcessRef> {
        let was_started_as = |key: &ProcessRef| {
            let process = &self[*key];
            let is_helper = |up: ProcessRef| {
                self[up].facts.script == process.facts.script
                    && self[up].given_rank() == process.given_rank()
            };
            (process.facts.script.is_some() || process.is_started_by_mpi())
                && !process.is_agent
                && process.member.is_none()
                && process
                    .given_rank()
                    .is_some_and(|(own, size)| own == rank && size == self.world_size(job))
                && !process.parent.is_some_and(is_helper)
        };
        let silent = || {
            self[job].processes.iter().copied().filter(was_started_as).max_by_key(|key| {
                // A rank's helpers have its variables, and the recorder reads only a rank's stack.
                let process = &self[*key];
                (
                    !process.stacks.is_empty(),
                    process.facts.script.is_some(),
                    self.last_seen(*key),
                    process.started,
                )
            })
        };
        self.current_ranks(job).get(&rank).copied().or_else(silent)
    }

    /// Whether a group of the whole job has formed, so that every rank is known to have started.
    pub fn has_met(&self, job: JobRef) -> bool {
        let Some(size) = self.world_size(job) else { return false };
        let of_world = |advert: &&Advert| advert.job == job && advert.world_size == Some(size);
        self.adverts.iter().filter(of_world).any(|advert| {
            advert.publisher.is_some_and(|rank| !self.is_superseded(rank))
                && self.has_served(advert)
        })
    }

    /// Whether its publisher is captured, and got the connections that it published it for.
    pub(super) fn has_served(&self, advert: &Advert) -> bool {
        let member = advert.publisher.and_then(|process| self[process].member.as_ref());
        let own = member.iter().flat_map(|member| &member.joinings);
        let own = own.filter(|joining| joining.published == advert.at);
        own.map(|joining| joining.connected.is_some()).reduce(|a, b| a && b) == Some(true)
    }

    pub fn has_training_traffic(&self, job: JobRef) -> bool {
        self.sockets_of_job(job)
            .any(|socket| socket.protocol.is_training() && socket.is_connection())
    }

    fn is_through_startup(&self, job: JobRef) -> bool {
        let ranks = self.current_ranks(job);
        let through = |process: &ProcessRef| {
            let process = &self[*process];
            // A program that uses nothing but the store has no peers to connect to.
            process.is_connected()
                || process.succeeded()
                    && process.member.as_ref().is_some_and(|member| {
                        member.joinings.is_empty() && member.reached > Stage::Started
                    })
        };
        let is_known_otherwise = |rank: &ProcessRef| {
            self[*rank].undecoded
                || self.last_call(*rank).is_some()
                || self.sockets_of(*rank).any(|one| one.serves.is_some())
        };
        (self.has_training_traffic(job)
            || ranks.values().any(is_known_otherwise)
            || ranks.is_empty() && self.ended_well_across_hosts(job))
            && if ranks.is_empty() { self.succeeded(job) } else { ranks.values().all(through) }
    }
}
