//! What `port-in-use` and `port-race` share: which failed binds mattered, and who had the port.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::durations::{FATAL, JITTER, RECOVERY};
use crate::model::{HostRef, JobRef, Model, Moment, ProcessRef, Protocol, Refusal, Socket};
use crate::rules::Severity;
use ranksnoop_capture::{Direction, Errno, Status, TcpState};

pub struct Conflict<'a> {
    pub job: JobRef,
    pub process: ProcessRef,
    /// The first socket that failed, and how.
    pub socket: &'a Socket,
    pub refusal: Refusal,
    pub attempts: usize,
    pub severity: Severity,
    pub holder: Option<&'a Socket>,
    /// The other conflicts over the same port number in this job.
    pub others: Vec<&'a Socket>,
}

/// How a holder came by the port.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// It asked for this number, or was listening before the recording began.
    Deliberate,
    AnyPort,
    Outgoing,
    SelfConnect,
    /// A TIME_WAIT entry, left by a connection that was accepted here or that nobody saw.
    Leftover,
}

pub fn conflicts(model: &Model) -> Vec<Conflict<'_>> {
    let mut attempts: BTreeMap<_, Vec<(&Socket, Refusal)>> = BTreeMap::new();
    for socket in &model.sockets {
        if let Some((process, refusal)) = socket.owner.zip(socket.refusal)
            && refusal.errno == Errno::ADDRESS_IN_USE
            // NCCL does without its RAS port.
            && ![0, model[process].ras_port()].contains(&refusal.address.port())
        {
            attempts.entry((process, refusal.address.port())).or_default().push((socket, refusal));
        }
    }
    if attempts.is_empty() {
        return Vec::new();
    }
    let background = Background::of(model);
    let mut all: Vec<_> = attempts
        .into_iter()
        .filter_map(|((process, _), attempts)| {
            let (job, (socket, refusal), last) =
                (model.job_of(process)?, attempts[0], attempts.last()?.1.at);
            let severity = severity(model, &background, job, process, refusal, last)?;
            let holder =
                attempts.iter().find_map(|(socket, refusal)| holder(model, socket, *refusal));
            Some(Conflict {
                job,
                process,
                socket,
                refusal,
                attempts: attempts.len(),
                severity,
                holder,
                others: Vec::new(),
            })
        })
        .collect();
    all.sort_by_key(|conflict| (conflict.severity, conflict.refusal.at));
    let mut folded: BTreeMap<_, Conflict> = BTreeMap::new();
    for conflict in all {
        let key = (
            conflict.job,
            conflict.refusal.address.port(),
            conflict.claim(model) == Claim::Deliberate,
        );
        match folded.get_mut(&key) {
            Some(first) => first.others.push(conflict.socket),
            None => drop(folded.insert(key, conflict)),
        }
    }
    folded.into_values().collect()
}

/// What every conflict is judged against, worked out once.
struct Background {
    /// Each process with its descendants.
    families: HashMap<ProcessRef, Vec<ProcessRef>>,
    dialled_in_vain: HashSet<(JobRef, u16)>,
}

impl Background {
    fn of(model: &Model) -> Self {
        let mut families: HashMap<_, Vec<_>> = HashMap::new();
        for process in model.process_refs() {
            model
                .lineage(process)
                .for_each(|ancestor| families.entry(ancestor).or_default().push(process));
        }
        let dials = |answered: bool| -> HashSet<_> {
            let sockets = model.sockets.iter().filter(|socket| is_answered(socket) == answered);
            sockets
                .filter_map(|socket| Some((model.job_of_socket(socket)?, socket.target()?.port())))
                .collect()
        };
        Self { families, dialled_in_vain: &dials(false) - &dials(true) }
    }
}

/// `None` if the process got over it.
fn severity(
    model: &Model,
    background: &Background,
    job: JobRef,
    key: ProcessRef,
    refusal: Refusal,
    last: Moment,
) -> Option<Severity> {
    let (process, port) = (&model[key], refusal.address.port());
    let family = background.families.get(&key).into_iter().flatten();
    let mut later = family
        .flat_map(|member| model.sockets_of(*member))
        .filter(|socket| socket.bound.or(socket.dialled) > Some(last));
    let recovered = |socket: &Socket| match socket.target() {
        // Two torchrun agents on the endpoint's host: the second becomes a client of the first.
        Some(target) if target.port() == port => is_answered(socket),
        Some(_) => socket.protocol.is_training() && socket.established.is_some(),
        None => {
            socket.refusal.is_none() && (socket.listening.is_some() || socket.owner == Some(key))
        }
    };
    if !refusal.by_calling && later.any(recovered) {
        return None;
    }
    let needed =
        background.dialled_in_vain.contains(&(job, port)) || process.is_told_to_meet_at(port);
    let (launch, started_up) = (&model[process.launch?], model.started_up(job));
    let was_training = process
        .member
        .as_ref()
        .and_then(|member| member.first_connected)
        .is_some_and(|at| at < refusal.at);
    let timed_out = launch.timed_out.is_some();
    let waited = model[process.host].watched_until.since(refusal.at) >= RECOVERY;
    let fatal =
        match process.exit.filter(|(at, _)| launch.timed_out.is_none_or(|stopped| *at < stopped)) {
            Some((_, status)) if status.succeeded() => needed && !started_up,
            Some(_) if model.succeeded(job) => false,
            Some((at, _)) if process.member.is_some() || needed => {
                !was_training || at.since(last) < FATAL
            }
            // A helper, such as TensorBoard, matters only if it takes the command down with it.
            Some((at, _)) => {
                !started_up
                    && launch.end.is_some_and(|(end, status)| {
                        end.since(at) < RECOVERY && status.is_some_and(Status::is_own_failure)
                    })
            }
            None if !waited && !timed_out => return None,
            None if needed => !is_serving(model, process.host, port),
            None => {
                !started_up
                    && (last.since(refusal.at) >= RECOVERY
                        || timed_out && !model.has_training_traffic(job))
            }
        };
    if fatal { Some(Severity::Error) } else { (!started_up).then_some(Severity::Note) }
}

/// Whether a store on this port has answered the job.
fn is_serving(model: &Model, host: HostRef, port: u16) -> bool {
    model.on_port(host, port).any(|socket| {
        model.job_of_socket(socket).is_some() && socket.has_store_reply(Direction::Sent)
    })
}

fn is_answered(socket: &Socket) -> bool {
    match socket.protocol {
        _ if socket.peer == Some(socket.key) => false,
        Protocol::Store => socket.has_store_reply(Direction::Received),
        _ => socket.bytes.arrived > 0,
    }
}

fn holder<'a>(model: &'a Model, failed: &Socket, refusal: Refusal) -> Option<&'a Socket> {
    let in_the_way = |other: &&Socket| {
        let (ours, theirs) = (refusal.address.ip(), other.local.ip());
        other.key != failed.key
            && other.refusal.is_none_or(|theirs| other.bound > Some(theirs.at))
            && (failed.covers(ours, theirs) || other.covers(theirs, ours))
            && other.holds_port().is_some_and(|(from, until)| {
                from <= refusal.at + JITTER && refusal.at <= until + JITTER
            })
    };
    model.on_port(failed.host, refusal.address.port()).filter(in_the_way).min_by_key(|other| {
        let listening = other.listening.is_some_and(|since| since <= refusal.at + JITTER);
        let closed = other.holds_port().is_some_and(|(_, until)| until < refusal.at);
        let tolerated = !listening
            && failed.options.reuse_address
            && (other.options.reuse_address || other.listener.is_some());
        (closed, !listening, tolerated, other.owner.is_none(), std::cmp::Reverse(other.opened))
    })
}

impl Conflict<'_> {
    pub fn claim(&self, model: &Model) -> Claim {
        let Some(holder) = self.holder else { return Claim::Deliberate };
        let found_dialled = holder.found.is_some()
            && holder.listener.is_none()
            && holder.remote.is_some()
            && model[holder.host].is_ephemeral(holder.local.port());
        match holder.listener.map_or(holder, |listener| &model[listener]) {
            _ if holder.remote == Some(holder.local) => Claim::SelfConnect,
            _ if holder.found == Some(TcpState::TimeWait) => Claim::Leftover,
            source if source.any_port => Claim::AnyPort,
            _ if holder.dialled.is_some() && holder.bound.is_none() || found_dialled => {
                Claim::Outgoing
            }
            _ if self.lingering_since().is_some() => Claim::Leftover,
            _ => Claim::Deliberate,
        }
    }

    /// When the holder closed, if it was only a TIME_WAIT entry by the time of the failure.
    pub fn lingering_since(&self) -> Option<Moment> {
        self.holder
            .filter(|holder| holder.lingers)?
            .closed
            .filter(|closed| *closed <= self.refusal.at)
    }

    /// The job's socket that found this port free and let go of it again.
    pub fn picker<'a>(&self, model: &'a Model) -> Option<&'a Socket> {
        let picked = |socket: &&Socket| {
            socket.bound.is_some()
                && socket.remote.is_none()
                && model.job_of_socket(socket).is_some()
                && socket.gone.is_some_and(|gone| gone < self.refusal.at)
        };
        model
            .on_port(self.socket.host, self.refusal.address.port())
            .filter(picked)
            .filter(|socket| socket.any_port)
            .max_by_key(|socket| socket.gone)
    }
}
