//! Who waits for whom. A stuck job is a set of waits, and its cause lies where they end.

mod collectives;
mod roots;
mod set_ups;
mod stacks;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ranksnoop_capture::{Direction, Rank};

pub use self::roots::{Root, Suspects};
use crate::model::{Call, HostRef, JobRef, Library, Model, Moment, ProcessRef, SocketRef};
use crate::rules::{calls, words};

pub(crate) fn find(model: &Model) -> Vec<Wait> {
    let mut waits = set_ups::find(model);
    collectives::add(model, &mut waits);
    stacks::add(model, &mut waits);
    waits
}

/// Something that processes of a job wait for, or waited for until they ended.
pub struct Wait {
    pub job: JobRef,
    pub on: On,
    /// The captured processes that wait. There may be none, if only a store or root shows the wait.
    pub waiters: Vec<ProcessRef>,
    /// The socket that shows it. A wait without one has waiters.
    pub socket: Option<SocketRef>,
    /// When it last came any nearer to its end.
    pub since: Moment,
    pub holder: Holder,
}

#[derive(Clone, PartialEq)]
pub enum On {
    /// A connection that is refused or not answered.
    Dial(SocketAddr),
    /// A store's first answer.
    Answer(SocketAddr),
    /// The store's host waits for every rank to connect.
    StoreClients,
    /// torchrun's head waits for the other agents.
    Nodes,
    /// The other ranks, in a call by this name that nobody hosts.
    SetUp(&'static str),
    /// The rest of this one of [`Model::groups`].
    Group(usize),
    /// A key under which a rank is to say where the others find it.
    Address(Library, String),
    /// Any other key.
    Key(String),
    /// The first collective that some rank has not entered, in this one of [`Model::communicators`].
    Collective { communicator: usize, number: u64 },
    /// The other half of the waiter's send or receive.
    Exchange { communicator: usize, direction: Direction },
    /// Something of the other ranks', to judge by the waiters' stacks.
    OtherRanks,
}

impl On {
    pub fn is_in_mid_run(&self) -> bool {
        matches!(self, Self::Collective { .. } | Self::Exchange { .. } | Self::OtherRanks)
    }
}

/// Who could end a wait.
pub enum Holder {
    /// Every one of these ranks of the job.
    Ranks(BTreeSet<Rank>),
    /// Ranks whose numbers in the job are not known.
    Among {
        /// Their numbers in the smaller group that waits, if it is one.
        in_group: BTreeSet<Rank>,
        count: usize,
        /// Where they may be in the job.
        ranges: Vec<RangeInclusive<Rank>>,
        /// The ranks in those ranges that have come.
        except: BTreeSet<Rank>,
    },
    /// `absent` is empty where the nodes have no numbers yet.
    Nodes {
        came: u32,
        needed: Option<u32>,
        absent: BTreeSet<u32>,
    },
    Unknown,
}

impl Wait {
    /// For how long it was seen to last.
    pub fn lasted(&self, model: &Model) -> Duration {
        // A rank that is asked to stop in mid-run may take its time, and waits for nobody then.
        let ends = self.waiters.iter().map(|waiter| match self.on.is_in_mid_run() {
            true => model.last_seen(*waiter).min(model.left_to_run_until(*waiter)),
            false => model.last_seen(*waiter),
        });
        ends.max().unwrap_or(model[self.host(model)].watched_until).since(self.since)
    }

    /// Where it was seen.
    pub fn host(&self, model: &Model) -> HostRef {
        self.socket.map_or_else(|| model[self.waiters[0]].host, |socket| model[socket].host)
    }

    /// The collective that it is in, if a waiter has saved that call.
    pub fn call<'a>(&self, model: &'a Model) -> Option<&'a Call> {
        let On::Collective { communicator, number } = self.on else { return None };
        let mut members = model.members(&model.communicators[communicator]);
        members.find_map(|handle| handle.calls.get(&number))
    }

    /// `ranks 0-2`, or a process that is no rank.
    pub fn who(&self, model: &Model) -> String {
        let ranks = self.waiters.iter().filter_map(|one| Some(model[*one].member.as_ref()?.rank));
        match (Vec::from_iter(ranks), self.waiters.first()) {
            (ranks, _) if !ranks.is_empty() => words::ranks(ranks),
            (_, Some(waiter)) => words::briefly(model, Some(*waiter)),
            (_, None) => "ranks without a capture".into(),
        }
    }

    /// Completes "waited for".
    pub fn what(&self, model: &Model) -> String {
        match &self.on {
            On::Dial(target) => format!("a connection to {target}"),
            On::Answer(target) => format!("an answer from {target}"),
            On::StoreClients => {
                format!("every rank to reach the {}", model.terms_of_job(self.job).meeting)
            }
            On::SetUp(name) => format!("the other ranks in {name}"),
            On::Nodes => "the other nodes".into(),
            On::Group(index) => {
                let group = &model.groups[*index];
                let size = group.size().map_or(String::new(), |size| format!(" of {size}"));
                format!("the rest of {}{size}", group.library.group_name())
            }
            On::Address(Library::Nccl, key) => format!("the NCCL id under the store key {key}"),
            On::Address(library, key) => {
                format!("the {library} address under the store key {key}")
            }
            On::Key(key) => format!("the store key {key}"),
            On::Collective { communicator, number } => {
                let name = calls::name(self.call(model), *number);
                format!("{name} of {}", calls::communicator(model, *communicator))
            }
            On::Exchange { communicator, direction } => {
                let half = if *direction == Direction::Sent { "a receive" } else { "a send" };
                let by = match &self.holder {
                    Holder::Ranks(peers) => words::ranks(peers.iter().copied()),
                    _ => "a peer".into(),
                };
                format!("{half} by {by} in {}", calls::communicator(model, *communicator))
            }
            On::OtherRanks => "other ranks".into(),
        }
    }

    pub fn describe(&self, model: &Model) -> String {
        let lasted = words::duration(self.lasted(model));
        format!("{} waited {lasted} for {}", self.who(model), self.what(model))
    }
}
