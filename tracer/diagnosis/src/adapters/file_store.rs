//! PyTorch's `file://` rendezvous, which leaves only Gloo's own sockets to see.

use std::collections::BTreeSet;

use ranksnoop_capture::Rank;

use crate::model::{JobRef, LARGEST_WORLD, Library, Model, ProcessRef, Protocol, Socket};
use crate::waits::{Holder, On, Wait};

pub(super) fn meets_in_file(model: &Model, key: ProcessRef) -> bool {
    !model[key].undecoded
        && !model[model[key].host].has_gap_since(model[key].started)
        && model.handles_of(key).any(|handle| handle.library == Library::Gloo)
        && !model.sockets_of(key).any(|socket| socket.protocol == Protocol::Store)
}

pub(super) fn recognise(model: &mut Model) {
    for key in model.process_refs() {
        let Some(made) = model.handles_of(key).next().filter(|_| meets_in_file(model, key)) else {
            continue;
        };
        let is_gloos = |socket: &&Socket| {
            socket.listening.is_some()
                && socket.any_port
                && !socket.local.ip().is_unspecified()
                && !socket.listens_like_nccl()
        };
        let stated = made.rank.map(|rank| (rank, made.size));
        for listener in Vec::from_iter(model.sockets_of(key).filter(is_gloos).map(|one| one.key)) {
            model[listener].serves = Some(Library::Gloo);
        }
        model[key].stated_rank = stated;
    }
}

/// Nobody hears from every rank, so one without a capture may have come. That is told from a rank
/// that has not only where those on several hosts all lack it.
pub(super) fn wait_for_ranks(model: &Model, job: JobRef) -> Option<Wait> {
    let (waiters, size) = (model.final_ranks(job), model.world_size(job)?.min(LARGEST_WORLD));
    let came = BTreeSet::from_iter(waiters.iter().filter_map(|rank| model.rank_of(*rank)));
    let hosts = BTreeSet::from_iter(waiters.iter().map(|rank| model[*rank].host));
    let lacks_them = |rank: &ProcessRef| {
        let connections = model.sockets_of(*rank).filter(|one| one.protocol == Protocol::Gloo);
        meets_in_file(model, *rank)
            && model.last_call(*rank).is_none()
            && connections.count() < came.len()
    };
    if came.len() >= size as usize || hosts.len() < 2 || !waiters.iter().all(lacks_them) {
        return None;
    }
    let since =
        waiters.iter().flat_map(|rank| model.handles_of(*rank)).map(|one| one.made).max()?;
    let absent = (0..size).map(Rank).filter(|rank| !came.contains(rank)).collect();
    let (on, holder) = (On::SetUp("the set-up of a Gloo group"), Holder::Ranks(absent));
    Some(Wait { job, on, waiters, socket: None, since, holder })
}
