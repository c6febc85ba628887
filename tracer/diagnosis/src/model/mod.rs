//! Events to hosts, processes, sockets, connections and ranks, across any number of captures.
//!
//! It does no I/O and reads no clock, so the same captures always give the same model.

mod adverts;
mod build;
mod clock;
mod communicators;
mod early_failures;
mod endings;
mod groups;
mod host;
mod jobs;
mod listeners;
mod lookups;
mod pairing;
mod process;
mod progress;
mod protocol;
mod ranks;
mod relay_paths;
mod roll;
pub mod runs;
mod sets;
mod snapshots;
mod socket;
mod stacks;
mod traffic;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::ops::{Index, IndexMut};

pub use self::adverts::Advert;
pub use self::clock::Moment;
pub use self::communicators::{Call, Communicator, Exchange, Handle, Tally};
pub use self::endings::{Ending, Request};
pub use self::groups::{Group, LARGEST_WORLD};
pub use self::host::{Gap, GpuError, Host, Place, PortUse, is_link_local};
pub use self::jobs::{Job, Launch};
pub use self::lookups::DnsWait;
pub use self::process::{Activity, Process, Shortage};
pub use self::progress::{Burst, Progress};
pub use self::ranks::{Joining, Member, Stage};
pub use self::relay_paths::{RelayPath, diverted};
pub use self::roll::Uncaptured;
pub use self::socket::{Refusal, Socket};
pub use self::stacks::{Posture, Reading};
pub use self::traffic::{Flow, Limit};
use ranksnoop_capture::{Capture, LossStage};
pub use ranksnoop_capture::{Library, Protocol};

use crate::adapters;
use crate::waits::{self, Wait};

macro_rules! tables {
    ($($table:ident: $item:ident by $key:ident, $all:ident;)*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $key(usize);

        impl Index<$key> for Model {
            type Output = $item;
            fn index(&self, key: $key) -> &$item {
                &self.$table[key.0]
            }
        }

        impl IndexMut<$key> for Model {
            fn index_mut(&mut self, key: $key) -> &mut $item {
                &mut self.$table[key.0]
            }
        }

        impl Model {
            pub fn $all(&self) -> impl Iterator<Item = $key> + use<> {
                (0..self.$table.len()).map($key)
            }
        }
    )*};
}

tables! {
    hosts: Host by HostRef, host_refs;
    launches: Launch by LaunchRef, launch_refs;
    jobs: Job by JobRef, job_refs;
    processes: Process by ProcessRef, process_refs;
    sockets: Socket by SocketRef, socket_refs;
    handles: Handle by HandleRef, handle_refs;
}

#[derive(Default)]
pub struct Model {
    pub hosts: Vec<Host>,
    pub launches: Vec<Launch>,
    pub jobs: Vec<Job>,
    pub processes: Vec<Process>,
    pub sockets: Vec<Socket>,
    /// Connections that did not go straight from one socket to the other.
    pub relay_paths: Vec<RelayPath>,
    pub adverts: Vec<Advert>,
    /// Those that have not finished forming.
    pub groups: Vec<Group>,
    pub handles: Vec<Handle>,
    /// Those of each job's present attempt.
    pub communicators: Vec<Communicator>,
    /// Those that have not ended well.
    pub waits: Vec<Wait>,
    pub flows: Vec<Flow>,
    /// Closed ones that the captures hold, and that were not kept in memory.
    pub retired_sockets: u64,
    /// A group that began to form before this may lack some of its sockets and messages.
    groups_retired_until: Option<Moment>,
    pub lost_events: u64,
    pub lost_by_stage: BTreeMap<LossStage, u64>,
    /// Some capture ends before its recorder did.
    pub cut_off: bool,
    /// No capture shows that, but ranksnoop's own ranks tell each other their results.
    pub have_uncaptured_ranks_succeeded: bool,
    by_port: HashMap<(HostRef, u16), Vec<SocketRef>>,
    /// A store's port has thousands of sockets, and one listener.
    listeners: HashMap<(HostRef, u16), Vec<SocketRef>>,
    by_target: HashMap<SocketAddr, Vec<SocketRef>>,
    by_ip: HashMap<IpAddr, Vec<HostRef>>,
}

impl Model {
    /// All the captures are taken for one run. [`runs::split`] tells runs apart.
    pub fn of<'a>(captures: impl IntoIterator<Item = &'a Capture>) -> Self {
        let mut model = build::read(&Vec::from_iter(captures));
        model.build_indexes();
        pairing::pair(&mut model);
        snapshots::orient(&mut model);
        relay_paths::find(&mut model);
        protocol::label_by_content(&mut model);
        adapters::recognise(&mut model);
        jobs::group(&mut model);
        adverts::collect(&mut model);
        listeners::note_misdirected(&mut model);
        listeners::infer_adverts(&mut model);
        protocol::label_by_address(&mut model);
        snapshots::label(&mut model);
        ranks::identify(&mut model);
        roll::add_uncaptured(&mut model);
        endings::note_successes(&mut model);
        groups::find_open(&mut model);
        ranks::note_start_ups(&mut model);
        communicators::match_up(&mut model);
        model.waits = waits::find(&model);
        model
    }

    fn build_indexes(&mut self) {
        for key in self.socket_refs() {
            let socket = &self.sockets[key.0];
            self.by_port.entry((socket.host, socket.local.port())).or_default().push(key);
            if socket.listening.is_some() {
                self.listeners.entry((socket.host, socket.local.port())).or_default().push(key);
            }
            if let Some(target) = socket.target() {
                self.by_target.entry(target).or_default().push(key);
            }
        }
        for key in self.host_refs() {
            for ip in self.hosts[key.0].addresses().filter(|ip| !ip.is_loopback()) {
                self.by_ip.entry(ip).or_default().push(key);
            }
        }
    }

    /// Every socket that ever had this local port.
    pub fn on_port(&self, host: HostRef, port: u16) -> impl Iterator<Item = &Socket> {
        self.by_port.get(&(host, port)).into_iter().flatten().map(|key| &self[*key])
    }

    /// The listeners that ever served `address` on `host`.
    pub fn listeners_at(
        &self,
        host: HostRef,
        address: SocketAddr,
    ) -> impl Iterator<Item = &Socket> {
        let serves = move |socket: &&Socket| {
            let (own, ip) = (socket.local.ip(), address.ip());
            own == ip || socket.covers(own, ip) && self[host].has(ip)
        };
        let on_port = self.listeners.get(&(host, address.port())).into_iter().flatten();
        on_port.map(|key| &self[*key]).filter(serves)
    }

    /// Every attempt to connect to `address`, from any host.
    pub fn dials_to(&self, address: SocketAddr) -> impl Iterator<Item = &Socket> {
        self.by_target.get(&address).into_iter().flatten().map(|key| &self[*key])
    }

    /// Each address that a job's present attempt has connected to, with the host that it did so from.
    pub fn reached(&self) -> HashSet<(HostRef, SocketAddr)> {
        let is_present =
            |owner: ProcessRef| self[owner].launch.is_some() && !self.is_superseded(owner);
        let working = self
            .sockets
            .iter()
            .filter(|one| one.is_connection() && one.owner.is_some_and(is_present));
        working.filter_map(|socket| Some((socket.host, socket.target()?))).collect()
    }

    /// As [`Self::reached`], with any address of a port standing for all.
    pub fn reached_ports(&self) -> HashSet<(HostRef, u16)> {
        self.reached().into_iter().map(|(host, target)| (host, target.port())).collect()
    }

    pub fn sockets_of(&self, process: ProcessRef) -> impl DoubleEndedIterator<Item = &Socket> {
        self[process].sockets.iter().map(|key| &self[*key])
    }

    pub fn sockets_of_job(&self, job: JobRef) -> impl Iterator<Item = &Socket> {
        self[job].processes.iter().flat_map(|process| self.sockets_of(*process))
    }

    /// The job of a process, or `None` for an outsider.
    pub fn job_of(&self, process: ProcessRef) -> Option<JobRef> {
        Some(self[self[process].launch?].job)
    }

    pub fn job_of_socket(&self, socket: &Socket) -> Option<JobRef> {
        self.job_of(socket.owner?)
    }

    /// Where `ip` leads when it is used on `host`.
    pub fn place_of(&self, ip: IpAddr, host: HostRef) -> Place {
        match self.by_ip.get(&ip).map(Vec::as_slice) {
            _ if self[host].has(ip) => Place::Host(host),
            Some([only]) => Place::Host(*only),
            _ => Place::Address(ip),
        }
    }

    /// Where the other end of a connection is.
    pub fn far_place(&self, socket: &Socket) -> Option<Place> {
        Some(match socket.counterpart {
            Some(other) => Place::Host(self[other].host),
            None => self.place_of(socket.target().or(socket.remote)?.ip(), socket.host),
        })
    }
}

#[cfg(test)]
mod tests;
