//! A stack that has no adapter. Its sockets alone say what it is after.

use std::collections::BTreeSet;

use crate::model::{JobRef, Model, Place, ProcessRef, Socket};

/// A process that reaches no other host, and calls one on which a command is recorded too, is taken
/// to look for its meeting place there.
pub(super) fn recognise_dials(model: &mut Model) {
    let recorded: BTreeSet<_> =
        model.launches.iter().map(|launch| Place::Host(launch.host)).collect();
    for key in model.process_refs() {
        let process = &model[key];
        if !model.is_of_unknown_stack(key) || process.launch.is_none() || recorded.len() < 2 {
            continue;
        }
        let leaves = |socket: &&Socket| {
            model.far_place(socket).is_some_and(|far| far != Place::Host(socket.host))
        };
        let is_meant = |dial: &Socket| {
            dial.is_attempt() && model.far_place(dial).is_some_and(|far| recorded.contains(&far))
        };
        let abroad = || model.sockets_of(key).filter(leaves);
        let port = abroad().next().and_then(|dial| Some(dial.target()?.port()));
        if port.is_some() && abroad().all(is_meant) {
            model[key].store_port = port;
        }
    }
}

impl Model {
    pub fn is_of_unknown_stack(&self, key: ProcessRef) -> bool {
        let (process, facts) = (&self[key], &self[key].facts);
        let has_sign = process.framework.is_some()
            || process.has_torch()
            || process.nccl().is_some()
            || facts.meeting_place().is_some()
            || facts.launcher_rank().is_some();
        !has_sign
            && !self
                .sockets_of(key)
                .any(|one| one.protocol.is_training() || one.listens_like_nccl())
    }

    /// Whether its own processes on different hosts were connected, in whatever protocol, and all of
    /// those ended well. A script may succeed although they did not.
    pub fn ended_well_across_hosts(&self, job: JobRef) -> bool {
        let crosses = |socket: &&Socket| {
            let other = socket.counterpart.map(|other| &self[other]);
            other.is_some_and(|other| {
                other.host != socket.host && self.job_of_socket(other) == Some(job)
            })
        };
        let mut owners =
            self.sockets_of_job(job).filter(crosses).filter_map(|socket| socket.owner).peekable();
        self.succeeded(job) && owners.peek().is_some() && owners.all(|owner| self.ended_well(owner))
    }
}
