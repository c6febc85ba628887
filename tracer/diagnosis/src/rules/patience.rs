//! When waiting for something that may yet come is worth a note, and when it is a fault.

use std::time::Duration;

use super::Severity;
use crate::model::{Model, Moment, ProcessRef};

/// Ranks on different hosts are always a few seconds apart.
const LATE: Duration = Duration::from_secs(8);

/// For a process that has been waiting in vain `since` then. `None` if there is nothing to say yet.
pub fn severity(model: &Model, waiter: ProcessRef, since: Moment) -> Option<Severity> {
    let process = &model[waiter];
    let timed_out = model[process.launch?].timed_out.is_some();
    let late = model.last_seen(waiter).since(since) >= LATE;
    // A script may wait for the master with one `nc` or `getent` after another.
    let is_final = model[process.launch?].end.is_some()
        || process.has_torch()
        || process.is_torchrun()
        || model
            .sockets_of(waiter)
            .any(|socket| !socket.messages.is_empty() || socket.listens_like_nccl());
    match process.exit {
        _ if timed_out => Some(Severity::Error),
        // Somebody who stops a job at once has not shown that it would never have started.
        Some((_, status)) => {
            (is_final && (late || status.is_own_failure())).then_some(Severity::Error)
        }
        None => late.then_some(Severity::Note),
    }
}

/// Time to get over an error, by trying again or another way.
pub const RECOVERY: Duration = Duration::from_secs(3);
/// A process that dies later than this after an error died of something else.
pub const FATAL: Duration = Duration::from_secs(10);

/// Whether an error, which the process has not got over since, killed it or holds up its job.
pub fn did_harm(model: &Model, key: ProcessRef, first: Moment, last: Moment) -> bool {
    let Some(job) = model.job_of(key).filter(|job| !model.succeeded(*job)) else { return false };
    match model[key].exit {
        Some((at, status)) if status.is_own_failure() && at.since(last) < FATAL => true,
        Some((_, status)) if status.succeeded() => false,
        _ => !model.started_up(job) && model.last_seen(key).since(first) >= RECOVERY,
    }
}
