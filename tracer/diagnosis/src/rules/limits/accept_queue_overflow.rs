use crate::durations::RECOVERY;
use crate::model::{JobRef, Model, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Finding, Severity, by_job};

rule! {
    /// More ranks called a listener at once than its queue holds, and the kernel turned some away.
    ///
    /// A backlog is capped by `net.core.somaxconn`, which is 128 on old systems and in some containers.
    /// Callers try again after a second or more, or are reset where `tcp_abort_on_overflow` is set.
    ///
    /// **You may see** a slow start at scale, connect timeouts, or a reset on the first store request.
    ///
    /// **How it is found.** The listener's queue is sampled full while its count of drops rises. It is
    /// an error if that goes on for 3 s or a caller fails, unless the job starts after all. A queue
    /// that is full for less than a second can be missed.
    ///
    /// **Fix.** Raise `net.core.somaxconn` on that host before the job starts, or the program's backlog.
    AcceptQueueOverflow
}

fn check(model: &Model) -> Vec<Finding> {
    let overflowed = |socket: &&Socket| {
        socket
            .queue
            .is_some_and(|queue| queue.overflowed.is_some() && queue.most_waiting >= queue.limit)
    };
    let findings = model.sockets.iter().filter(overflowed).filter_map(|listener| {
        let job = model.job_of_socket(listener)?;
        Some((job, finding(model, job, listener)?))
    });
    by_job(findings)
        .filter_map(|(_, findings)| findings.into_iter().min_by_key(|finding| finding.severity))
        .collect()
}

fn finding(model: &Model, job: JobRef, listener: &Socket) -> Option<Finding> {
    let (queue, host, port) = (listener.queue?, &model[listener.host], listener.local.port());
    let (first, last) = queue.overflowed?;
    let turned_away = |socket: &Socket| {
        socket.target().is_some_and(|target| target.port() == port)
            && socket.bytes.arrived == 0
            && socket.error.is_some_and(|(at, _)| at + RECOVERY >= first)
    };
    let casualty = model.sockets_of_job(job).any(|socket| {
        turned_away(socket) && socket.owner.is_some_and(|owner| model[owner].failed())
    });
    let harmful = !model.started_up(job)
        && !model.succeeded(job)
        && (casualty || last.since(first) >= RECOVERY);
    let summary = format!(
        "the accept queue of port {port} on {} overflowed at its limit of {}",
        host.name, queue.limit
    );
    let mut finding = Finding::new(
        model,
        job,
        first,
        if harmful { Severity::Error } else { Severity::Note },
        summary,
    );
    let asked = listener
        .backlog
        .map_or(String::new(), |backlog| format!(" with a backlog of {}", backlog as i32));
    finding.cite(
        model,
        listener.opened,
        listener,
        format!("listened on {}{asked}", listener.local),
    );
    let action = format!(
        "had {} waiting; the kernel had dropped {} in {}",
        count(queue.most_waiting, "connection"),
        count(queue.drops, "packet"),
        words::duration(last.since(listener.opened))
    );
    finding.cite(model, last, listener, action);
    finding.blame(model, [listener.host]);
    let ranks = model.world_size(job).unwrap_or(0);
    let enough = ranks.max(queue.limit).saturating_mul(2).max(4096);
    (finding.cause, finding.fix) = match host.facts.as_ref().and_then(|facts| facts.backlog_limit) {
        Some(cap) if cap > queue.limit => (
            Some(format!("the program asked for no more, although net.core.somaxconn is {cap}")),
            format!("have it listen with a backlog of {enough}, or have it accept sooner"),
        ),
        _ => (
            Some(format!("net.core.somaxconn is {}", queue.limit)),
            format!(
                "on {}, run `sudo sysctl -w net.core.somaxconn={enough}` before the job starts",
                host.name
            ),
        ),
    };
    Some(finding)
}
