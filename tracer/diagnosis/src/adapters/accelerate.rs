//! Hugging Face Accelerate, which runs torchrun's agent inside itself.

use ranksnoop_capture::Framework;

use crate::durations::FATAL;
use crate::model::{Model, ProcessRef, Refusal, SocketRef};

/// Machine 0 never tries to bind a port that is taken. It calls the port, and gives up if it gets
/// through, which is entered here as the refusal that it stands for.
pub(super) fn recognise_taken_port(model: &mut Model) {
    for key in model.process_refs() {
        if let Some((socket, refusal)) = last_call(model, key) {
            model[socket].refusal = Some(refusal);
            model[key].store_port = Some(refusal.address.port());
        }
    }
}

fn last_call(model: &Model, key: ProcessRef) -> Option<(SocketRef, Refusal)> {
    let process =
        Some(&model[key]).filter(|one| one.facts.launcher() == Some(Framework::Accelerate))?;
    let (ended, _) = process.exit.filter(|_| process.failed())?;
    let mut calls = model.sockets_of(key).filter(|one| one.remote.is_some());
    let (call, None) = (calls.next()?, calls.next()) else { return None };
    let address = call.target().filter(|target| target.ip().is_loopback())?;
    let has_started_ranks = model.processes.iter().any(|one| one.parent == Some(key));
    (call.is_connection()
        && call.bytes.written == 0
        && ended.since(call.opened) < FATAL
        && !has_started_ranks)
        .then(|| (call.key, Refusal::by_calling(call.opened, address)))
}
