//! Looks at the socket table, for what no hook reports: older sockets, and counters.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use super::Recorder;
use crate::inspector::Occasion;
use crate::snapshot::Entry;
use crate::{holders, now};
use ranksnoop_capture::{Body, Change, Event, Netns, TcpState};

#[derive(Clone, Copy, PartialEq)]
pub enum Survey {
    Everything,
    /// Since the last survey, where there are no hooks.
    Changes,
    Holders(u16),
    PortUse,
}

impl Recorder {
    pub(super) fn survey(&mut self) {
        while let Some((netns, survey)) = self.surveys.pop() {
            let Some(watched) = self.watched.get(&netns) else { continue };
            if survey == Survey::PortUse {
                self.out.extend(watched.port_use().map(|body| Event { t: now(), body }));
            } else if let Some(entries) = watched.sockets(survey == Survey::Changes) {
                self.add_unknown(netns, survey, entries);
            }
        }
    }

    /// Adds the sockets that no record has shown.
    fn add_unknown(&mut self, netns: Netns, survey: Survey, mut entries: Vec<Entry>) {
        // Records that are still waiting describe some of these sockets better.
        self.drain();
        let (mut events, mut owners) = (Vec::new(), HashMap::new());
        if survey == Survey::Changes {
            entries.retain(|entry| entry.state != TcpState::TimeWait);
            self.sockets.compare(netns, &entries, &mut events);
        }
        let port = if let Survey::Holders(port) = survey { Some(port) } else { None };
        let on_port = |entry: &Entry| port.is_none_or(|port| entry.local.port() == port);
        let unlisted = port.filter(|_| !entries.iter().any(on_port));
        let new = |entry: &Entry| on_port(entry) && !self.sockets.knows(netns, entry);
        let needed =
            unlisted.is_some() || entries.iter().any(|entry| entry.inode != 0 && new(entry));
        let holders = if needed { holders::of(netns) } else { HashMap::new() };
        if let Some(port) = unlisted {
            entries = holders::merely_bound(port, &entries, &holders);
        }
        entries.retain(new);
        for entry in &entries {
            let owner = holders.get(&entry.inode).map(|holder| {
                *owners
                    .entry(holder.pid)
                    .or_insert_with(|| self.processes.look_up(holder.pid, &mut events))
            });
            self.sockets.found(netns, entry, owner, &mut events);
        }
        for event in events {
            if let Body::Process(facts) = &event.body {
                self.note_outsider(facts);
            }
            self.scope.admit(event, &mut self.out);
        }
    }

    pub(super) fn sample(&mut self) {
        let (start, mut senders) = (self.out.len(), Vec::new());
        for (netns, watched) in &mut self.watched {
            let mut by_job: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for entry in watched.sockets(true).unwrap_or_default() {
                let wanted = self
                    .sockets
                    .id_of(*netns, &entry)
                    .filter(|socket| self.scope.released_in(*socket).is_some());
                let sampled =
                    wanted.and_then(|socket| self.sockets.sample(socket, &entry, &mut self.out));
                if let Some(progress) = sampled
                    && let Some(owner) = self.scope.job_owner(progress.socket)
                {
                    let job = self.processes.launch_of(owner).and_then(|one| self.jobs.of(one));
                    by_job.entry(job).or_default().push(progress);
                }
            }
            for traffic in by_job.into_iter().flat_map(|(job, one)| watched.traffic(job, one)) {
                senders.extend(self.scope.job_owner(traffic.socket));
                self.out.push(Event { t: now(), body: Body::Traffic(traffic.into()) });
            }
        }
        let stalled = |event: &Event| {
            matches!(event.body, Body::Socket { change: Change::Sample { stall: Some(_), .. }, .. })
        };
        if self.out[start..].iter().any(stalled) {
            self.last_activity = Instant::now();
        }
        for process in senders {
            self.demand.note_training(process);
            self.inspect(process, Occasion::BulkTraffic);
        }
    }
}
