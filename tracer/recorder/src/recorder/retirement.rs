//! Lets go of what ended jobs have left, so that a recorder can stay on for good.
//!
//! A view of a namespace keeps a container's network alive.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::Recorder;
use crate::jobs::AFTERMATH;
use crate::kernel::Kernel;
use crate::protocol::JobNews;
use ranksnoop_capture::{LaunchId, Netns};

/// A namespace is watched until its last job is over.
const UNUSED: Duration = AFTERMATH.saturating_add(Duration::from_secs(2));

impl Recorder {
    /// Those with a process that has been introduced.
    pub(super) fn living_launches(&self) -> HashSet<LaunchId> {
        self.processes.of_job().values().filter_map(|facts| facts.launch).collect()
    }

    /// The news must follow the events so far.
    pub(super) fn retire(&mut self) -> Vec<JobNews> {
        let mut living = self.living_launches();
        if self.jobs.is_any_without(&living) {
            living.extend(self.kernel.iter().flat_map(Kernel::launches));
        }
        let over = self.jobs.retire(&living);
        for job in &over {
            self.watched.values_mut().for_each(|watched| watched.forget_job(*job));
            self.names.remove(&Some(*job));
        }
        let unwatched = self.unwatch_the_unused().into_iter().map(JobNews::Unwatched);
        over.into_iter().map(JobNews::Over).chain(unwatched).collect()
    }

    fn unwatch_the_unused(&mut self) -> Vec<Netns> {
        let of_job = self.processes.of_job();
        let mut users: HashMap<_, _> =
            of_job.values().map(|facts| (facts.netns, facts.process)).collect();
        users.extend(self.scope.socket_owners().filter(|(_, owner)| of_job.contains_key(owner)));
        let mut unused = Vec::new();
        for netns in self.kernel.iter().flat_map(Kernel::watched).collect::<Vec<_>>() {
            match (users.get(&netns), self.watched.get_mut(&netns)) {
                (Some(user), Some(watched)) => {
                    watched.used = Instant::now();
                    if watched.view.process.stat().is_none() {
                        self.look_through_member(*user);
                    }
                }
                (None, watched)
                    if watched.as_ref().is_none_or(|one| one.used.elapsed() >= UNUSED) =>
                {
                    if self.home == Some(netns) {
                        self.watched.remove(&netns);
                    } else {
                        self.kernel.iter_mut().for_each(|kernel| kernel.unwatch(netns));
                        unused.push(netns);
                    }
                }
                _ => {}
            }
        }
        if !unused.is_empty() {
            self.drain();
        }
        // A job may have come meanwhile.
        let of_job = self.processes.of_job();
        for netns in unused.extract_if(.., |netns| of_job.values().any(|one| one.netns == *netns)) {
            self.kernel.iter_mut().for_each(|kernel| drop(kernel.watch(netns)));
        }
        for netns in &unused {
            self.watched.remove(netns);
            self.sockets.forget_namespace(*netns);
            self.processes.forget_outsiders(&self.scope.forget_namespace(*netns));
        }
        unused
    }
}
