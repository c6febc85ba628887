//! One watched network namespace: its facts, its socket table and its traffic.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use super::links::Links;
use super::namespaces::View;
use super::protocol::JobId;
use super::snapshot::{Diag, Entry};
use super::traffic::{Meter, Progress};
use super::{host, now, rdma};
use ranksnoop_capture::{Body, Event, HostFacts, TcpState, Traffic};

pub struct Watched {
    view: Arc<View>,
    diag: Diag,
    links: Option<Links>,
    /// Only `watch` tells jobs apart.
    meters: BTreeMap<Option<JobId>, Meter>,
    rdma: rdma::Counters,
    facts: Option<HostFacts>,
    /// Listing firewall rules can take seconds, so it has a thread.
    reading: Option<JoinHandle<std::io::Result<HostFacts>>>,
    /// When a job was last known to be in it.
    pub used: Instant,
    /// Its facts should be read again.
    pub stale: bool,
    /// Ports whose holders were looked up during this tick. 0 stands for the ephemeral range.
    pub examined: BTreeSet<u16>,
}

impl Watched {
    pub fn new(view: View) -> Self {
        Self {
            diag: Diag::open(&view),
            links: view.inside(Links::open).flatten().ok(),
            view: view.into(),
            meters: BTreeMap::new(),
            used: Instant::now(),
            rdma: rdma::Counters::default(),
            facts: None,
            reading: None,
            stale: true,
            examined: BTreeSet::new(),
        }
    }

    /// Sees it as another of its processes does from now on.
    pub fn look_through(&mut self, view: View) {
        (self.view, self.stale, self.used) = (view.into(), true, Instant::now());
    }

    pub fn is_seen_through_the_dead(&self) -> bool {
        self.view.process.stat().is_none()
    }

    pub fn host_name(&self) -> String {
        self.view.inside(host::name).unwrap_or_default()
    }

    pub fn forget_jobs(&mut self, over: &[JobId]) {
        over.iter().for_each(|job| drop(self.meters.remove(&Some(*job))));
    }

    pub fn sockets(&self, live_only: bool) -> Option<Vec<Entry>> {
        self.diag.dump(&self.view, live_only)
    }

    /// Reports its facts, once they have been read, if they changed.
    pub fn refresh(&mut self, names: &BTreeSet<String>, wait: bool, out: &mut Vec<Event>) {
        self.collect(wait, out);
        if self.reading.is_none() && std::mem::take(&mut self.stale) {
            let (view, names) = (self.view.clone(), names.clone());
            self.reading = Some(std::thread::spawn(move || host::facts(&view, &names)));
        }
        self.collect(wait, out);
    }

    fn collect(&mut self, wait: bool, out: &mut Vec<Event>) {
        let done = self.reading.take_if(|reading| wait || reading.is_finished());
        if let Some(Ok(Ok(facts))) = done.map(JoinHandle::join)
            && self.facts.replace(facts.clone()).as_ref() != Some(&facts)
        {
            out.push(Event { t: now(), body: Body::Host(facts.into()) });
        }
    }

    pub fn traffic(&mut self, job: Option<JobId>, progress: Vec<Progress>) -> Vec<Traffic> {
        let has_bond = self
            .facts
            .iter()
            .flat_map(|facts| &facts.interfaces)
            .any(|interface| interface.link.bond.is_some());
        self.meters.entry(job).or_default().add(
            self.view.netns,
            progress,
            self.links.as_ref(),
            has_bond,
        )
    }

    pub fn rdma(&mut self) -> Option<Body> {
        let bytes = self.rdma.news(&self.view.root)?;
        Some(Body::Rdma { netns: self.view.netns, bytes })
    }

    pub fn port_use(&self) -> Option<Body> {
        let (range, mut entries) =
            (self.view.inside(host::ephemeral_ports).ok()??, self.sockets(false)?);
        entries.retain(|entry| range.contains(&entry.local.port()));
        let count = |wanted: fn(&&Entry) -> bool| {
            entries
                .iter()
                .filter(wanted)
                .map(|entry| entry.local.port())
                .collect::<HashSet<_>>()
                .len() as u32
        };
        let (taken, time_wait) =
            (count(|_| true), count(|entry| entry.state == TcpState::TimeWait));
        Some(Body::PortUse { netns: self.view.netns, taken, time_wait })
    }
}
