//! The addresses that ranks hand to each other: who published each, and who was given it.
//!
//! One address may be seen at its publisher, at the store or root, and at each reader. Any one
//! of those captures is enough to know of it.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::{JobRef, Model, Moment, Place, ProcessRef, Socket, SocketRef};
use ranksnoop_capture::{Direction, Library, Message, Rank, Rendezvous, RootShare};

#[derive(Clone)]
pub struct Advert {
    pub job: JobRef,
    pub library: Library,
    /// The Gloo group's key prefix, or the port of the NCCL root.
    pub group: String,
    /// The store key that it was kept under.
    pub key: Option<String>,
    /// For a communicator with several roots. `count` is 0 where it was not recorded.
    pub share: Option<RootShare>,
    /// Within the group.
    pub rank: Option<Rank>,
    pub world_size: Option<u32>,
    pub address: SocketAddr,
    pub hostname: Option<String>,
    pub at: Moment,
    /// The socket on which it was first seen.
    pub seen_on: SocketRef,
    pub publisher: Option<ProcessRef>,
    /// `None` if all that is known is that no reader's host has such a listener.
    pub origin: Option<Place>,
    pub readers: Vec<Place>,
}

/// What one socket's owner had to do with an address.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Published,
    /// The store or root was given it by the other end.
    Told,
    Read,
    /// The store or root gave it to the other end.
    Served,
}

pub fn collect(model: &mut Model) {
    let mut sightings = Vec::new();
    for socket in model.sockets.iter().filter(|socket| !socket.relays) {
        let Some(job) = model.job_of_socket(socket) else { continue };
        for (at, direction, message) in &socket.messages {
            sightings.extend(sighted(model, job, socket, *at, *direction, message));
        }
    }
    // The best-informed sighting of each address first.
    sightings.sort_by_key(|(part, advert)| (*part as u8, advert.at));
    let mut adverts: Vec<Advert> = Vec::new();
    let mut by_address: HashMap<_, Vec<usize>> = HashMap::new();
    for (_, sighting) in sightings {
        let known = by_address.entry((sighting.job, sighting.address)).or_default();
        let same =
            |index: &&usize| sighting.rank.is_none() || adverts[**index].rank == sighting.rank;
        match known.iter().find(same) {
            Some(index) => adverts[*index].readers.extend(sighting.readers),
            None => {
                known.push(adverts.len());
                adverts.push(sighting);
            }
        }
    }
    for advert in &mut adverts {
        advert.readers.sort();
        advert.readers.dedup();
        advert.origin = advert.origin.or_else(|| guess_origin(model, advert));
    }
    model.adverts = adverts;
}

fn sighted(
    model: &Model,
    job: JobRef,
    socket: &Socket,
    at: Moment,
    direction: Direction,
    message: &Message,
) -> Vec<(Part, Advert)> {
    let publishing =
        matches!(message, Message::NcclCheckIn { .. } | Message::StoreValue { stored: true, .. });
    let part = match (publishing, direction) {
        (true, Direction::Sent) => Part::Published,
        (true, Direction::Received) => Part::Told,
        (false, Direction::Sent) => Part::Served,
        (false, Direction::Received) => Part::Read,
    };
    let (library, group, rank, world_size, hostname) = match message {
        Message::NcclCheckIn { rank, world_size, .. } => {
            let root = socket.target().unwrap_or(socket.local);
            (Library::Nccl, root.port().to_string(), Some(*rank), Some(*world_size), None)
        }
        Message::StoreValue {
            key, value: Rendezvous::Gloo { hostname, world_size, .. }, ..
        } => {
            let (group, rank) = key.rsplit_once('/').unwrap_or(("", key));
            (
                Library::Gloo,
                group.into(),
                rank.parse().ok().map(Rank),
                *world_size,
                hostname.clone(),
            )
        }
        _ => (Library::Nccl, String::new(), None, None, None),
    };
    let (here, there) = (Some(Place::Host(socket.host)), model.far_place(socket));
    // A root reads the check-ins that it is sent. A store only keeps what it is sent.
    let to_root = matches!(message, Message::NcclCheckIn { .. });
    let (origin, reader) = match part {
        Part::Published => (here, there.filter(|_| to_root)),
        Part::Told => (there, here.filter(|_| to_root)),
        Part::Read => (None, here),
        Part::Served => (None, there),
    };
    let advert = |address| Advert {
        job,
        library,
        group: group.clone(),
        key: match message {
            Message::StoreValue { key, .. } => Some(key.clone()),
            _ => None,
        },
        share: match *message {
            Message::NcclCheckIn { several_roots: true, share, .. } => {
                Some(share.unwrap_or_default())
            }
            _ => None,
        },
        rank,
        world_size,
        address,
        hostname: hostname.clone(),
        at,
        seen_on: socket.key,
        publisher: socket.owner.filter(|_| part == Part::Published),
        origin,
        readers: reader.into_iter().collect(),
    };
    message.addresses().into_iter().map(|address| (part, advert(address))).collect()
}

/// Where an address lives that was only seen being read.
fn guess_origin(model: &Model, advert: &Advert) -> Option<Place> {
    let seen_at = model[advert.seen_on].host;
    if !advert.address.ip().is_loopback() {
        return Some(model.place_of(advert.address.ip(), seen_at));
    }
    let listens = |host| model.listeners_at(host, advert.address).next().is_some();
    let hosts = model[advert.job].launches.iter().map(|launch| model[*launch].host);
    [seen_at].into_iter().chain(hosts).find(|host| listens(*host)).map(Place::Host)
}
