//! When waiting for something that may yet come is worth a note, and when it is a fault.

use super::{Confidence, Severity};
use crate::durations::{FATAL, LATE, RECOVERY};
use crate::model::{Model, Moment, ProcessRef};
use crate::waits::Wait;

/// For a process that has been waiting in vain `since` then. `None` if there is nothing to say yet.
pub fn severity(model: &Model, waiter: ProcessRef, since: Moment) -> Option<Severity> {
    let (process, launch) = (&model[waiter], &model[model[waiter].launch?]);
    // Ranks can outlive a command that is stopped, as those of `mp.spawn` do.
    let ending = model.ending_of(waiter).or(model.ending_of_launch(process.launch?));
    let late = ending.map_or(model.last_seen(waiter), |ending| ending.at).since(since) >= LATE;
    // A script may wait for the master with one short process after another.
    let has_spoken = || {
        let mut sockets = model.sockets_of(waiter);
        sockets.any(|socket| !socket.messages.is_empty() || socket.listens_like_nccl())
    };
    let is_final =
        launch.end.is_some() || process.is_agent || process.attempt().is_some() || has_spoken();
    match ending {
        _ if launch.timed_out.is_some() => Some(Severity::Error),
        // Somebody who stops a job at once has not shown that it would never have started.
        Some(ending) if is_final => (late || ending.is_failure()).then_some(Severity::Error),
        Some(_) => {
            (model[process.host].watched_until.since(since) >= LATE).then_some(Severity::Note)
        }
        None => late.then_some(Severity::Note),
    }
}

/// The same for all who are in one wait. Whoever ends a recording of a job that still waits for
/// somebody `is_absent` has seen enough of it, though it may yet come.
pub fn of_wait(model: &Model, wait: &Wait, is_absent: bool) -> Option<(Severity, Confidence)> {
    let witness = wait.socket.and_then(|socket| model[socket].owner);
    let all = wait.waiters.iter().copied().chain(witness);
    let severity = all.filter_map(|waiter| severity(model, waiter, wait.since)).min()?;
    let was_left = is_absent
        && model[wait.host(model)].recording_ended
        && model.ran_until(wait.job) == Moment::NEVER;
    Some(match severity {
        Severity::Note if was_left => (Severity::Error, Confidence::Likely),
        _ => (severity, Confidence::Proven),
    })
}

/// Whether an error, which the process has not got over since, killed it or holds up its job.
pub fn did_harm(model: &Model, key: ProcessRef, first: Moment, last: Moment) -> bool {
    let Some(job) = model.job_of(key).filter(|job| !model.succeeded(*job)) else { return false };
    match model[key].exit {
        Some((at, status)) if status.is_own_failure() && at.since(last) < FATAL => true,
        Some((_, status)) if status.succeeded() => false,
        _ => !model.started_up(job) && model.last_seen(key).since(first) >= RECOVERY,
    }
}
