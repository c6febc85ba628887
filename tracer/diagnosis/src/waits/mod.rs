//! Who waits for whom. A stuck job is a set of waits, and its cause lies where they end.

mod edges;
mod roots;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ranksnoop_capture::Rank;

pub(crate) use self::edges::find;
pub use self::roots::{Root, Suspects};
use crate::model::{JobRef, Library, Model, Moment, ProcessRef, SocketRef};
use crate::rules::words;

/// Something that processes of a job wait for, or waited for until they ended.
pub struct Wait {
    pub job: JobRef,
    pub on: On,
    /// The captured processes that wait. There may be none, if only a store or root shows the wait.
    pub waiters: Vec<ProcessRef>,
    /// The socket that shows it.
    pub socket: SocketRef,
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
    /// The rest of this one of [`Model::groups`].
    Group(usize),
    /// A key under which a rank is to say where the others find it.
    Address(Library, String),
    /// Any other key.
    Key(String),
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
        let ends = self.waiters.iter().map(|waiter| model.last_seen(*waiter));
        ends.max().unwrap_or(model[model[self.socket].host].watched_until).since(self.since)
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
            On::StoreClients => "every rank to reach the store".into(),
            On::Nodes => "the other nodes".into(),
            On::Group(index) => {
                let group = &model.groups[*index];
                let size = group.size().map_or(String::new(), |size| format!(" of {size}"));
                format!("the rest of {}{size}", group.library.group_name())
            }
            On::Address(Library::Nccl, key) => format!("the NCCL id under the store key {key}"),
            On::Address(Library::Gloo, key) => {
                format!("the Gloo address under the store key {key}")
            }
            On::Key(key) => format!("the store key {key}"),
        }
    }

    pub fn describe(&self, model: &Model) -> String {
        let lasted = words::duration(self.lasted(model));
        format!("{} waited {lasted} for {}", self.who(model), self.what(model))
    }
}
