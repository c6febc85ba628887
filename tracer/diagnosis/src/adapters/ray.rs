//! Ray. Its ranks are workers that a node's raylet starts and ends, and its nodes outlive a job.

use ranksnoop_capture::Framework;

use crate::model::{JobRef, LaunchRef, Model, ProcessRef, Socket};

const HEAD: &str = "gcs_server";
const RAYLET: &str = "raylet";

pub(super) fn recognise(model: &mut Model) {
    for key in model.process_refs() {
        let is_worker = model.lineage(key).skip(1).any(|one| model[one].facts.name == RAYLET);
        model[key].is_borrowed = is_worker;
        if model[key].facts.name == HEAD {
            let refusal = model.sockets_of(key).find_map(|socket| socket.refusal);
            model[key].store_port = refusal.map(|refusal| refusal.address.port());
        }
        if let Some(launch) = model[key].launch.filter(|_| model[key].facts.name == RAYLET) {
            let is_started_alone =
                model.lineage(key).any(|one| model[one].facts.launcher() == Some(Framework::Ray));
            model[launch].is_service |= is_started_alone;
        }
    }
}

/// The listener that nodes are to dial.
pub(super) fn head(model: &Model, key: ProcessRef) -> Option<&Socket> {
    if model[key].facts.name != HEAD {
        return None;
    }
    let mut listeners = model.sockets_of(key).filter(|one| one.listening.is_some());
    listeners.find(|one| !one.local.ip().is_loopback())
}

/// Whether it uses Ray, and no raylet was recorded for as long as that ran.
pub(super) fn has_ranks_elsewhere(model: &Model, job: JobRef) -> bool {
    let processes = || model[job].processes.iter().map(|key| &model[*key]);
    let is_left_behind = |launch: LaunchRef| model[launch].end.is_some();
    processes().any(|process| {
        process.framework == Some(Framework::Ray) && process.facts.launcher().is_none()
    }) && !processes().any(|process| {
        process.facts.name == RAYLET
            && (process.exit.is_some() || !process.launch.is_some_and(is_left_behind))
    })
}
