//! Groups launches into jobs.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::sets::Sets;
use super::{
    Ending, HostRef, JobRef, LaunchRef, Model, Moment, Place, ProcessRef, Socket, Uncaptured,
};
use crate::adapters;
use crate::durations::LONGEST_APART;
use ranksnoop_capture::{LaunchId, Message, RANK_LAUNCHERS, Rank, Signal, Status};

/// One command under one wrapper.
pub struct Launch {
    /// Within its capture.
    pub id: LaunchId,
    pub program: String,
    pub host: HostRef,
    pub job: JobRef,
    /// It was running before the recording, which `started` is the start of.
    pub attached: bool,
    /// It serves jobs until it is stopped, so its own end says nothing of theirs.
    pub(crate) is_service: bool,
    pub started: Moment,
    pub timed_out: Option<Moment>,
    /// Each HUP, INT or TERM that its wrapper was sent.
    pub signals: Vec<(Moment, Signal)>,
    /// The status is missing if the wrapper was killed.
    pub end: Option<(Moment, Option<Status>)>,
}

pub struct Job {
    pub name: String,
    pub launches: Vec<LaunchRef>,
    pub processes: Vec<ProcessRef>,
    /// The processes that are ranks, in rank order.
    pub ranks: Vec<ProcessRef>,
    /// The latest process of each rank.
    pub(super) current: BTreeMap<Rank, ProcessRef>,
    pub(super) world_size: Option<u32>,
    /// The ranks that are known only from what they told captured hosts, in rank order.
    pub uncaptured: Vec<Uncaptured>,
    pub(super) succeeded: bool,
    /// It got through its start-up, as far as the captures show it.
    pub(super) started_up: bool,
}

/// What launches of one job have in common.
#[derive(PartialEq, Eq, Hash)]
enum Bond<'a> {
    SlurmStep(&'a str, &'a str),
    MpiNamespace(&'a str),
    Communicator(u32),
}

/// Launches are one job when they connect to each other, share a [`Bond`] or try to meet.
pub fn group(model: &mut Model) {
    let mut jobs = Sets::singletons(model.launches.len());
    let mut first_with = HashMap::new();
    for process in &model.processes {
        let Some(launch) = process.launch else { continue };
        let variable = |name| process.facts.variable(name);
        let step = variable("SLURM_JOB_ID").zip(variable("SLURM_STEP_ID"));
        let mut bonds: Vec<_> =
            step.map(|(job, step)| Bond::SlurmStep(job, step)).into_iter().collect();
        bonds.extend(variable("PMIX_NAMESPACE").map(Bond::MpiNamespace));
        for socket in process.sockets.iter().map(|key| &model[*key]) {
            if let Some(other) =
                socket.counterpart.and_then(|other| model[model[other].owner?].launch)
            {
                jobs.unite(launch.0, other.0);
            }
            if let Some((_, _, Message::NcclHello { communicator: Some(id), .. })) =
                socket.messages.first()
            {
                bonds.push(Bond::Communicator(*id));
            }
        }
        for bond in bonds {
            jobs.unite(launch.0, first_with.entry(bond).or_insert(launch).0);
        }
    }
    unite_by_meeting_place(model, &mut jobs);
    unite_the_stranded(model, &mut jobs);
    unite_by_size(model, &mut jobs);

    let mut in_order: Vec<_> = model.launch_refs().collect();
    in_order.sort_by_key(|launch| model[*launch].started);
    let (mut job_by_leader, mut namesakes) = (HashMap::new(), HashMap::<String, u32>::new());
    for launch in in_order {
        let job = *job_by_leader.entry(jobs.leader(launch.0)).or_insert_with(|| {
            let program = model[launch].program.clone();
            let count = namesakes.entry(program.clone()).or_default();
            *count += 1;
            let name = if *count == 1 { program } else { format!("{program}#{count}") };
            model.jobs.push(Job {
                name,
                launches: Vec::new(),
                processes: Vec::new(),
                ranks: Vec::new(),
                current: BTreeMap::new(),
                world_size: None,
                uncaptured: Vec::new(),
                succeeded: false,
                started_up: false,
            });
            JobRef(model.jobs.len() - 1)
        });
        model[launch].job = job;
        model[job].launches.push(launch);
    }
    for process in model.process_refs() {
        model.job_of(process).into_iter().for_each(|job| model[job].processes.push(process));
    }
}

/// Launches that were told the same master are one job, unless they hold the same rank.
fn unite_by_meeting_place(model: &Model, jobs: &mut Sets) {
    let (mut guests, mut ranks) =
        (BTreeMap::<_, Vec<_>>::new(), vec![HashSet::new(); model.launches.len()]);
    for process in &model.processes {
        if let Some((launch, (master, port @ 1..))) =
            process.launch.zip(process.facts.meeting_place())
        {
            let only_here =
                (master == "localhost" || master.starts_with("127.") || master == "::1")
                    .then_some(process.host);
            guests
                .entry((master, port, only_here))
                .or_default()
                .push((model[launch].started, launch));
            ranks[jobs.leader(launch.0)]
                .extend(process.given_rank().filter(|_| !process.is_agent).map(|(rank, _)| rank));
        }
    }
    guests.into_values().for_each(|launches| unite_in_order(model, launches, jobs, &mut ranks));
}

/// Ranks that meet out of sight are one job if they run one program, agree on its size and hold
/// different places in it.
fn unite_by_size(model: &Model, jobs: &mut Sets) {
    let (mut alike, mut ranks) =
        (BTreeMap::<_, Vec<_>>::new(), vec![HashSet::new(); model.launches.len()]);
    for key in model.process_refs() {
        let process = &model[key];
        let meets_unseen = adapters::meets_unseen(model, key);
        if let (Some(launch), Some((rank, size)), true) =
            (process.launch, process.given_rank(), meets_unseen)
        {
            alike
                .entry((&model[launch].program, size))
                .or_default()
                .push((model[launch].started, launch));
            ranks[jobs.leader(launch.0)].insert(rank);
        }
    }
    alike.into_values().for_each(|launches| unite_in_order(model, launches, jobs, &mut ranks));
}

/// Unites each launch with the one before, unless that had long ended or holds the same rank.
fn unite_in_order(
    model: &Model,
    mut launches: Vec<(Moment, LaunchRef)>,
    jobs: &mut Sets,
    ranks: &mut [HashSet<Rank>],
) {
    launches.sort_unstable();
    launches.dedup();
    for pair in launches.windows(2) {
        let [(_, earlier), (started, later)] = [pair[0], pair[1]];
        if model[earlier].end.is_none_or(|(ended, _)| started.since(ended) < LONGEST_APART) {
            jobs.unite_if_disjoint(earlier.0, later.0, ranks);
        }
    }
}

/// A rank that looks for its store in the wrong place belongs with a store that waits for clients,
/// if only the host or only the port is wrong.
fn unite_the_stranded(model: &Model, jobs: &mut Sets) {
    let waiting = model
        .process_refs()
        .filter_map(|host| Some((model[host].launch?, adapters::open_meeting(model, host)?)));
    let waiting: Vec<_> = waiting.collect();
    for dial in model.sockets.iter().filter(|dial| !waiting.is_empty() && dial.is_attempt()) {
        let (Some(rank), Some(target)) = (dial.owner.map(|owner| &model[owner]), dial.target())
        else {
            continue;
        };
        let is_meant = |(_, store): &&(LaunchRef, &Socket)| {
            let same_port = store.target().unwrap_or(store.local).port() == target.port();
            let same_host = model.place_of(target.ip(), dial.host) == Place::Host(store.host);
            let is_astray = target.ip().is_loopback() || adapters::joins_service(rank);
            (same_host || same_port && is_astray)
                && adapters::is_meeting_for(model, store, rank)
                && (store.listens_at(dial.opened)
                    || dial.opened.distance(store.last_alive()) < LONGEST_APART)
        };
        let meant: Vec<_> = waiting.iter().filter(is_meant).collect();
        if let ([(store, _)], Some(launch)) = (&meant[..], rank.launch)
            && rank.meets_at(target.port())
            && (rank.facts.meeting_place().is_none()
                || model[*store].host != dial.host
                    && (target.ip().is_loopback() || adapters::joins_service(rank)))
        {
            jobs.unite(store.0, launch.0);
        }
    }
}

impl Model {
    /// When the first of its commands ended or was asked to stop, if any has.
    pub fn ran_until(&self, job: JobRef) -> Moment {
        let ends = self[job].launches.iter().filter_map(|launch| {
            let ended = self.ending_of_launch(*launch).map(Ending::began);
            self[*launch].timed_out.or(ended)
        });
        ends.min().unwrap_or(Moment::NEVER)
    }

    /// The port on which it was told to meet, where that is known.
    pub fn meeting_port(&self, job: JobRef) -> Option<u16> {
        self[job].processes.iter().find_map(|process| Some(self[*process].facts.meeting_place()?.1))
    }

    /// Whether anything shows that it has ranks, as opposed to having only loaded a library.
    pub fn is_distributed(&self, job: JobRef) -> bool {
        let is_told_to_meet = |key: &ProcessRef| {
            let process = &self[*key];
            RANK_LAUNCHERS.iter().any(|[rank, ..]| process.facts.variable(rank).is_some())
                || process.given_rank().is_some_and(|(_, size)| size > Some(1))
                || process.facts.meeting_place().is_some()
                || process.facts.launcher().is_some()
                || process.store_port.is_some()
                || process.nccl().is_some() && !process.has_torch()
                || adapters::store::was_refused_its_port(self, *key)
        };
        !self[job].ranks.is_empty()
            || self.sockets_of_job(job).any(|socket| socket.protocol.is_training())
            || self[job].processes.iter().any(is_told_to_meet)
    }

    pub fn started_up(&self, job: JobRef) -> bool {
        self[job].started_up
    }

    /// Whether every command and rank of the job ran to its end with status 0.
    pub fn succeeded(&self, job: JobRef) -> bool {
        self[job].succeeded
    }
}
