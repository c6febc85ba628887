//! A process of the job, or an outsider that touched it.

use super::{
    HandleRef, HostRef, LaunchRef, Library, Member, Model, Moment, ProcessRef, Reading, SocketRef,
};
use ranksnoop_capture::{
    Errno, Framework, Lookup, NcclLibrary, ProcessFacts, Rank, Signal, Status, Threads,
};

pub struct Process {
    pub facts: ProcessFacts,
    pub host: HostRef,
    pub launch: Option<LaunchRef>,
    pub parent: Option<ProcessRef>,
    pub started: Moment,
    pub exit: Option<(Moment, Status)>,
    /// Each HUP, INT or TERM that it was sent.
    pub signals: Vec<(Moment, Signal)>,
    pub sockets: Vec<SocketRef>,
    /// Set if it is a rank.
    pub member: Option<Member>,
    /// As a snapshot found them.
    pub threads: Vec<Threads>,
    /// In order of time.
    pub lookups: Vec<(Moment, Lookup)>,
    pub shortages: Vec<Shortage>,
    /// Its messages were not seen, so its part in the job is inferred from its sockets.
    pub undecoded: bool,
    pub handles: Vec<HandleRef>,
    pub activity: Activity,
    /// The libraries whose calls could not be counted.
    pub unprobed: Vec<(Library, Errno)>,
    /// In order of time.
    pub stacks: Vec<Reading>,
    /// The stack that it is part of, or was started by.
    pub(crate) framework: Option<Framework>,
    /// Its rank and the world size, where its stack says them otherwise than by a launcher's variables.
    pub(crate) stated_rank: Option<(Rank, Option<u32>)>,
    /// It is a worker that a service lends to the job, and ends in its own way when the job is done.
    pub(crate) is_borrowed: bool,
    /// It is a launcher that meets those of the other nodes before it starts any rank.
    pub(crate) is_agent: bool,
    /// The port at which it was seen to look for a store that no variable names.
    pub(crate) store_port: Option<u16>,
}

/// When it last did each.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub graph_launch: Option<Moment>,
    pub send_wait: Option<Moment>,
    pub receive_wait: Option<Moment>,
}

/// A call that failed for want of a descriptor.
#[derive(Clone, Copy)]
pub struct Shortage {
    pub at: Moment,
    pub errno: Errno,
    pub soft_limit: u64,
    pub hard_limit: u64,
}

impl Process {
    /// A setting as NCCL would read it: from the environment, or else from nccl.conf.
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.facts.variable(name).or_else(|| self.in_nccl_conf(name))
    }

    /// The port in a `host:port` setting.
    pub fn port_in(&self, name: &str) -> Option<u16> {
        self.setting(name)?.rsplit(':').next()?.parse().ok()
    }

    /// Its rank and the world size, as it was started.
    pub fn given_rank(&self) -> Option<(Rank, Option<u32>)> {
        self.stated_rank.or_else(|| self.facts.launcher_rank())
    }

    pub fn nccl(&self) -> Option<&NcclLibrary> {
        self.facts.libraries.as_ref()?.nccl.as_ref()
    }

    pub fn has_torch(&self) -> bool {
        self.facts.libraries.as_ref().is_some_and(|libraries| libraries.torch)
    }

    /// Whether it expects its store or root on this port. An agent dials nothing else.
    pub fn meets_at(&self, port: u16) -> bool {
        self.is_agent || self.is_told_to_meet_at(port)
    }

    pub fn is_told_to_meet_at(&self, port: u16) -> bool {
        let place = self.facts.meeting_place().map(|(_, port)| port);
        [self.port_in("MASTER_PORT"), self.nccl_root_port(), self.store_port, place]
            .contains(&Some(port))
    }

    pub fn failed(&self) -> bool {
        self.exit.is_some_and(|(_, status)| status.is_own_failure())
    }

    pub fn succeeded(&self) -> bool {
        self.exit.is_some_and(|(_, status)| status.succeeded())
    }
}

impl Model {
    /// Its exit, or else the end of its recording.
    pub fn last_seen(&self, process: ProcessRef) -> Moment {
        self[process].exit.map_or(self[self[process].host].watched_until, |(at, _)| at)
    }

    /// Whether it was running before the recorder attached to it.
    pub fn predates_recording(&self, process: &Process) -> bool {
        process
            .launch
            .is_some_and(|launch| self[launch].attached && process.started < self[launch].started)
    }

    /// The process, its parent and so on.
    pub fn lineage(&self, process: ProcessRef) -> impl Iterator<Item = ProcessRef> {
        // The bound is for a damaged capture, in which parents could form a loop.
        std::iter::successors(Some(process), |process| self[*process].parent).take(64)
    }
}
