//! What the rules about connections that never came about share.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::between::firewall_path::Path;
use super::words;
use crate::durations::{PROMPT, UNANSWERED};
use crate::model::{JobRef, Model, Moment, Place, ProcessRef, Socket, is_link_local};
use ranksnoop_capture::{Errno, Interface};

/// A job's attempt to reach an address that its host never did reach.
pub struct Attempt<'a> {
    pub socket: &'a Socket,
    pub job: JobRef,
    pub owner: ProcessRef,
    pub target: SocketAddr,
    pub dialled: Moment,
    /// `None` if nothing came back.
    pub errno: Option<Errno>,
    pub waited: Duration,
    /// A job's listener for that address on another host, open at the time.
    pub listener: Option<&'a Socket>,
    /// The most recently used connection of the same job between the same host and that IP address.
    pub working: Option<&'a Socket>,
    /// Another host has seen this one's connections come from an address that is not its own.
    pub is_behind_nat: bool,
}

pub fn in_vain(model: &Model) -> Vec<Attempt<'_>> {
    let mut attempts: Vec<_> =
        model.sockets.iter().filter_map(|socket| attempt(model, socket)).collect();
    if attempts.is_empty() {
        return attempts;
    }
    let (reached, mut working, mut listeners) =
        (model.reached(), HashMap::new(), HashMap::<_, Vec<_>>::new());
    let mut behind_nat = HashSet::new();
    for (socket, job) in
        model.sockets.iter().filter_map(|socket| Some((socket, model.job_of_socket(socket)?)))
    {
        if let Some(remote) =
            socket.remote.filter(|_| socket.is_connection() && socket.error.is_none())
        {
            let known = working.entry((job, socket.host, remote.ip())).or_insert(socket);
            *known = std::cmp::max_by_key(*known, socket, |socket| socket.last_alive());
        }
        if is_translated(model, socket) {
            behind_nat.insert(socket.host);
        }
        if socket.listening.is_some() {
            listeners.entry(socket.local.port()).or_default().push(socket);
        }
    }
    attempts.retain(|one| !reached.contains(&(one.socket.host, one.target)));
    for one in &mut attempts {
        let (host, ip) = (one.socket.host, one.target.ip());
        let serves = |listener: &&Socket| {
            let own = listener.local.ip();
            listener.host != host
                && one.could_reach(listener)
                && (own == ip
                    || listener.covers(own, ip)
                        && model[listener.host].interface_with(ip).is_some())
        };
        one.listener = listeners
            .get(&one.target.port())
            .into_iter()
            .flatten()
            .copied()
            .find(serves)
            .filter(|_| !ip.is_loopback());
        one.working = working.get(&(one.job, host, ip)).copied();
        one.is_behind_nat = behind_nat.contains(&host);
    }
    attempts
}

fn attempt<'a>(model: &'a Model, socket: &'a Socket) -> Option<Attempt<'a>> {
    let (dialled, owner) = (socket.dialled.filter(|_| socket.is_attempt())?, socket.owner?);
    let ended = socket.dial_error().map(|(at, _)| at).or(socket.closed);
    let waited = ended.unwrap_or(model[socket.host].watched_until).since(dialled);
    let errno =
        socket.dial_error().map(|(_, errno)| errno).filter(|errno| *errno != Errno::TIMED_OUT);
    let (job, target) = (model.job_of(owner)?, socket.target()?);
    ((errno.is_some() || socket.is_misdirected || waited >= UNANSWERED) && !model.ended_well(owner))
        .then_some(Attempt {
            socket,
            job,
            owner,
            target,
            dialled,
            errno,
            waited,
            listener: None,
            working: None,
            is_behind_nat: false,
        })
}

impl fmt::Display for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.errno {
            _ if self.socket.is_misdirected => {
                write!(f, "dialled {} and reached its own host", self.target)
            }
            Some(errno) => write!(f, "dialled {} and was rejected with {errno}", self.target),
            None => write!(
                f,
                "dialled {} and got no answer for {}",
                self.target,
                words::duration(self.waited)
            ),
        }
    }
}

impl Attempt<'_> {
    pub fn far_place(&self, model: &Model) -> Place {
        match self.listener {
            Some(listener) => Place::Host(listener.host),
            None => model.place_of(self.target.ip(), self.socket.host),
        }
    }

    /// The SYN is sent again while there is no answer, so a listener may come after the first.
    pub fn could_reach(&self, listener: &Socket) -> bool {
        let came_meanwhile = self.errno.is_none()
            && listener.opened > self.dialled
            && listener.opened < self.dialled + self.waited;
        listener.listens_at(self.dialled) || came_meanwhile
    }

    /// Whether what came back, if anything, is what a firewall that drops or rejects gives.
    pub fn looks_filtered(&self) -> bool {
        match self.errno {
            None | Some(Errno::REFUSED) => true,
            // Without a route it has no source address, and no SYN is sent.
            Some(_) if self.socket.local.ip().is_unspecified() => false,
            Some(Errno(errno)) => {
                [libc::EHOSTUNREACH, libc::ENETUNREACH, libc::EACCES, libc::ENOPROTOOPT]
                    .contains(&errno)
                    && self.waited < PROMPT
            }
        }
    }

    /// The listener's interface, if it is of a kind that does not lead to the dialling host.
    pub fn dead_end<'m>(&self, model: &'m Model) -> Option<&'m Interface> {
        let (near, far, ip) =
            (&model[self.socket.host], &model[self.listener?.host], self.target.ip());
        let interface = far.interface_with(ip).filter(|_| !std::ptr::eq(near, far))?;
        let private = matches!(
            interface.link.kind.as_deref(),
            Some("bridge" | "tun" | "wireguard" | "veth" | "dummy")
        );
        let shared =
            |ip: IpAddr| !near.has(ip) && !is_link_local(ip) && near.neighbour_of(ip).is_some();
        // Each host's bridge for its containers may have one subnet, and still joins nothing.
        let mut members = far
            .interfaces()
            .iter()
            .filter(|one| one.link.member_of.as_ref() == Some(&interface.name));
        let is_island = interface.link.kind.as_deref() == Some("bridge")
            && members
                .all(|one| one.name.starts_with("veth") || one.link.kind.as_deref() == Some("tun"));
        let has_another = far.addresses().any(|other| other != ip && shared(other));
        (near.has(ip) || is_link_local(ip) || private && (is_island || !shared(ip)) && has_another)
            .then_some(interface)
    }

    /// Whether a rule explains it by itself, and nothing else speaks against its address.
    pub fn is_filtered(&self, model: &Model) -> bool {
        if !self.looks_filtered() || self.dead_end(model).is_some() {
            return false;
        }
        let is_listened_to = self.listener.is_some();
        if !is_listened_to && !model[self.owner].meets_at(self.target.port()) {
            return false;
        }
        let path = Path::of(model, self);
        path.near.is_proven() || is_listened_to && path.far.is_some_and(|far| far.suspect.is_some())
    }
}

/// Whether the other end knows it by another address than its own.
pub fn is_translated(model: &Model, socket: &Socket) -> bool {
    socket
        .peer
        .and_then(|peer| model[peer].remote)
        .is_some_and(|seen| seen.ip() != socket.local.ip())
}
