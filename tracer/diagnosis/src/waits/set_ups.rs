//! The waits of set-ups that are open, from what the adapters say of each socket and group.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ranksnoop_capture::{Direction, Rank};

use super::{Holder, On, Wait};
use crate::adapters::torch::{self, Key};
use crate::adapters::{self, mpi, nccl};
use crate::durations::IDLE;
use crate::model::{Group, JobRef, Library, Model, ProcessRef, Protocol, Socket};

/// A process may have dialled in vain a million times.
const MOST_LATER: usize = 64;

pub fn find(model: &Model) -> Vec<Wait> {
    let groups = model.groups.iter().enumerate();
    let mut waits: Vec<_> =
        groups.filter_map(|(index, group)| in_group(model, index, group)).collect();
    let reached = model.reached_ports();
    for job in model.job_refs().filter(|job| !model.succeeded(*job)) {
        let is_current = |key: &ProcessRef| !model[*key].succeeded() && !model.is_superseded(*key);
        let processes: Vec<_> = model[job].processes.iter().copied().filter(is_current).collect();
        let sockets = || processes.iter().flat_map(|process| model.sockets_of(*process));
        waits.extend(adapters::waits_for_members(model, job, &processes));
        waits.extend(for_keys(model, job, sockets()));
        let in_vain = sockets().filter(|socket| {
            socket.target().is_some_and(|target| {
                socket.is_connection() || !reached.contains(&(socket.host, target.port()))
            })
        });
        waits.extend(for_answers(model, job, in_vain));
    }
    waits
}

fn in_group(model: &Model, index: usize, group: &Group) -> Option<Wait> {
    let last = group.arrivals.last()?;
    let waiters: Vec<_> = group.arrivals.iter().filter_map(|advert| advert.publisher).collect();
    let is_past = !waiters.is_empty() && waiters.iter().all(|rank| model.is_superseded(*rank));
    if is_past || model.succeeded(group.job) {
        return None;
    }
    let holder = match group.absent.is_empty() {
        true => Holder::Unknown,
        false if group.is_world(model) => Holder::Ranks(group.absent.clone()),
        false => in_subgroup(model, group)?,
    };
    let socket = group.meeting_point.or(Some(last.seen_on));
    Some(Wait { job: group.job, on: On::Group(index), waiters, socket, since: last.at, holder })
}

/// Nothing lists a subgroup's members. PyTorch numbers them in the job's order, though, so each
/// that is absent lies between its neighbours that have come.
fn in_subgroup(model: &Model, group: &Group) -> Option<Holder> {
    let (size, world) = (group.size()?, model.world_size(group.job)?);
    let in_job =
        |advert: &crate::model::Advert| Some((advert.rank?.0, model.rank_of(advert.publisher?)?.0));
    let came: BTreeMap<u32, u32> = group.arrivals.iter().filter_map(in_job).collect();
    let uses_store = |rank| model.sockets_of(rank).any(|one| one.protocol == Protocol::Store);
    let in_order = came.values().is_sorted()
        && group.arrivals.iter().filter_map(|advert| advert.publisher).all(uses_store);
    let range = |Rank(own): &Rank| {
        let below = came.range(..own).next_back();
        let above = came.range(own..).next();
        let least = below.map_or(*own, |(other, in_job)| in_job.saturating_add(own - other));
        let most = match above {
            Some((other, in_job)) => in_job.saturating_sub(other - own),
            None => world.saturating_sub(size.saturating_sub(*own)),
        };
        let whole = Rank(0)..=Rank(world.saturating_sub(1));
        if in_order && least <= most { Rank(least)..=Rank(most) } else { whole }
    };
    Some(Holder::Among {
        in_group: group.absent.clone(),
        count: group.absent.len(),
        ranges: group.absent.iter().map(range).collect(),
        except: came.into_values().map(Rank).collect(),
    })
}

fn for_keys<'a>(
    model: &'a Model,
    job: JobRef,
    sockets: impl Iterator<Item = &'a Socket>,
) -> Vec<Wait> {
    let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for socket in sockets {
        // The store's end stands in for a client that has no capture.
        let is_witness = socket.dialled.is_some()
            || socket.counterpart.is_none()
                && socket.end_of_input().is_none_or(|left| left >= model.ran_until(job));
        if let Some(request) = socket.open_store_wait().filter(|_| is_witness)
            && let Some(key) = request.keys.first()
            && !model[socket.host].has_gap_since(request.at)
        {
            let port = socket.target().unwrap_or(socket.local).port();
            by_key.entry((port, key)).or_default().push((request.at, socket, request.key_count));
        }
    }
    let wait = |((_, key), mut requests): ((u16, &String), Vec<(_, &Socket, u32)>)| {
        requests.sort_by_key(|(at, socket, _)| (socket.dialled.is_none(), *at));
        let clients = requests.iter().filter(|(_, socket, _)| socket.dialled.is_some());
        let waiters: Vec<_> = clients.filter_map(|(_, socket, _)| socket.owner).collect();
        let (since, socket, key_count) = requests[0];
        let (on, holder) = match holder_of_key(model, job, key, key_count, &waiters, socket) {
            Some((library, holder)) => (On::Address(library, key.clone()), holder),
            None => (On::Key(key.clone()), Holder::Unknown),
        };
        Wait { job, on, waiters, socket: Some(socket.key), since, holder }
    };
    by_key.into_iter().map(wait).collect()
}

fn holder_of_key(
    model: &Model,
    job: JobRef,
    key: &str,
    key_count: u32,
    waiters: &[ProcessRef],
    socket: &Socket,
) -> Option<(Library, Holder)> {
    // A rank 0 that hosts the store may itself be waiting, unseen, for another rank to connect.
    let store_is_seen = socket.dialled.is_none() || socket.counterpart.is_some();
    let hosted_by_agent = waiters.iter().any(|rank| model[*rank].attempt().is_some());
    let had_a_group = waiters.iter().any(|rank| model[*rank].is_connected());
    let one = |rank: Rank| match rank.0 > 0 || store_is_seen || hosted_by_agent || had_a_group {
        true => Holder::Ranks([rank].into()),
        false => Holder::Unknown,
    };
    Some(match torch::meaning(key) {
        Key::NcclId { world: true, maker } => (Library::Nccl, one(maker)),
        Key::NcclId { world: false, maker } => {
            // The maker comes before every rank that waits for it.
            let first_waiter = waiters.iter().filter_map(|rank| model.rank_of(*rank)).min();
            let beyond = first_waiter.map(|rank| rank.0).or(model.world_size(job));
            let holder =
                beyond.and_then(|beyond| beyond.checked_sub(1)).map_or(Holder::Unknown, |most| {
                    Holder::Among {
                        in_group: [maker].into(),
                        count: 1,
                        ranges: vec![Rank(0)..=Rank(most)],
                        except: BTreeSet::new(),
                    }
                });
            (Library::Nccl, holder)
        }
        Key::NcclRootId { world: true, .. } if store_is_seen => {
            (Library::Nccl, makers_of_root_ids(model, job, key_count))
        }
        Key::NcclRootId { .. } => (Library::Nccl, Holder::Unknown),
        // Where the store is seen, the group itself tells of every rank that it lacks.
        Key::GlooAddress { world: true, rank } if !store_is_seen => (Library::Gloo, one(rank)),
        Key::GlooAddress { .. } => (Library::Gloo, Holder::Unknown),
        Key::Other => return None,
    })
}

/// The first rank of each of a communicator's roots whose id is not in the store.
fn makers_of_root_ids(model: &Model, job: JobRef, roots: u32) -> Holder {
    let Some(size) = model.world_size(job) else { return Holder::Unknown };
    let stored = model.adverts.iter().filter(|advert| advert.job == job).filter_map(|advert| {
        match torch::meaning(advert.key.as_ref()?) {
            Key::NcclRootId { world: true, index } => Some(index),
            _ => None,
        }
    });
    let stored: HashSet<_> = stored.collect();
    let unmade = (0..roots.min(size)).filter(|index| !stored.contains(index));
    let makers: BTreeSet<_> =
        unmade.map(|index| nccl::first_rank_of_root(index, roots, size)).collect();
    if makers.is_empty() { Holder::Unknown } else { Holder::Ranks(makers) }
}

/// Dials that never got through, and greetings that were never answered.
fn for_answers<'a>(
    model: &'a Model,
    job: JobRef,
    sockets: impl Iterator<Item = &'a Socket>,
) -> Vec<Wait> {
    let mut by_target: BTreeMap<_, Wait> = BTreeMap::new();
    for socket in sockets {
        let (Some(target), Some(owner)) = (socket.target(), socket.owner) else { continue };
        let unanswered = socket.greeted_store().is_some() && socket.bytes.arrived == 0;
        // A rank that has its peers is not held up by a logger's or an exporter's dials.
        // Nor is one by a refusal that it has gone on from.
        let went_on = || {
            let is_later = |other: &Socket| {
                other.opened > socket.opened && (other.listening.is_some() || other.is_connection())
            };
            let Some((refused, _)) = socket.dial_error() else { return false };
            !model[owner].meets_at(target.port())
                && (model.last_seen(owner).since(refused) > IDLE
                    || mpi::is_look_for_displays(&model[owner], target)
                    || model.sockets_of(owner).rev().take(MOST_LATER).any(is_later))
        };
        let holds_it_up =
            socket.protocol.is_training() || !model[owner].is_connected() && !went_on();
        let on = match socket.is_attempt() {
            true if holds_it_up => On::Dial(target),
            false if unanswered && !socket.has_store_reply(Direction::Received) => {
                On::Answer(target)
            }
            _ => continue,
        };
        let since = socket.dialled.unwrap_or(socket.opened);
        let new = Wait {
            job,
            on,
            waiters: Vec::new(),
            socket: Some(socket.key),
            since,
            holder: Holder::Unknown,
        };
        let wait = by_target.entry((target, socket.is_attempt())).or_insert(new);
        wait.since = wait.since.min(since);
        if wait.waiters.last() != Some(&owner) {
            wait.waiters.push(owner);
        }
    }
    by_target.into_values().collect()
}
