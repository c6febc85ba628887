use std::time::Duration;

use super::{Confidence, Evidence, Finding, Severity};
use crate::capture::{Direction, Message, Status, StoreOp};
use crate::model::{JobRef, Model, Moment, Protocol, Socket};

rule! {
    /// One rank crashed or was killed, and the others' errors follow from that.
    ///
    /// Every other rank then reports a network error, and the one log that matters is lost among them.
    ///
    /// **You may see** `Connection closed by peer`, `Connection reset by peer` or `Broken pipe`.
    ///
    /// **How it is found.** It is the first rank of several to fail, and nothing had gone wrong on
    /// its sockets before: no refusal, reset, close by a peer or store timeout. A rank that was
    /// asked to stop with TERM, INT or HUP does not count. A rank that exits with an error status
    /// counts only once it had connected, since until then it may just have tired of waiting. After a
    /// silence it is only `likely`, since it may have timed out in a collective.
    ///
    /// **Fix.** Read that rank's own log. After SIGKILL, look for the out-of-memory killer.
    "peer-died"
}

/// A rank that fails after this much silence may have timed out in a collective.
const LONG_SILENCE: Duration = Duration::from_secs(5);

fn check(model: &Model) -> Vec<Finding> {
    model
        .job_refs()
        .filter(|job| !model.succeeded(*job))
        .filter_map(|job| finding(model, job))
        .collect()
}

fn finding(model: &Model, job: JobRef) -> Option<Finding> {
    let ends = model
        .current_ranks(job)
        .into_values()
        .filter_map(|process| Some((model[process].exit?, process)));
    let ((at, status), key) =
        ends.filter(|((_, status), _)| !status.succeeded()).min_by_key(|((at, _), _)| *at)?;
    let process = &model[key];
    let member = process.member.as_ref().filter(|member| member.world_size > Some(1))?;
    let stopped = model[process.launch?].timed_out.is_some_and(|stopped| stopped <= at);
    // An abort is how a C++ library gives up, so it is an error status in effect.
    let sudden = matches!(status, Status::Signal(signal) if i32::from(signal) != libc::SIGABRT);
    let since = member.first_connected.filter(|_| process.is_connected());
    let troubled = model.sockets_of(key).any(|socket| had_trouble(socket, since.unwrap_or(at), at));
    if stopped
        || troubled
        || !status.is_own_failure()
        || model[process.host].gaps
        || !sudden && since.is_none()
    {
        return None;
    }
    let host = &model[process.host].name;
    let summary =
        format!("rank {} on {host} {status}, before any other captured rank failed", member.rank);
    let mut finding = Finding::new(model, job, at, Severity::Error, summary);
    finding.cite_process(
        model,
        at,
        key,
        format!("{status}, with no error on any of its connections"),
    );
    let stirred = model
        .sockets_of(key)
        .filter(|socket| socket.protocol != Protocol::Store)
        .filter_map(|socket| socket.last_traffic)
        .max();
    let may_have_waited =
        !sudden && stirred.is_none_or(|stirred| at.since(stirred) >= LONG_SILENCE);
    finding.confidence = Confidence::proven_if(!may_have_waited);
    let peers =
        model.sockets_of(key).filter_map(|socket| socket.counterpart).map(|other| &model[other]);
    let cut = peers
        .filter(|peer| peer.owner != Some(key) && peer.left_first.is_none())
        .filter_map(|peer| Some((peer.end_of_input()?, peer)));
    if let Some((noticed, peer)) = cut.max_by_key(|(noticed, _)| *noticed) {
        finding.evidence.push(Evidence::by_owner(
            model,
            noticed.max(at),
            peer,
            format!("lost its connection to rank {}", member.rank),
        ));
    }
    finding.hosts = vec![host.clone()];
    finding.fix = match status {
        Status::Signal(signal) if i32::from(signal) == libc::SIGKILL => {
            format!(
                "find out what killed it: `sudo dmesg -T | grep -i 'killed process'` on {host} shows the out-of-memory killer"
            )
        }
        _ if may_have_waited => format!(
            "read the log of rank {} on {host}. If it shows a timeout, that rank only tired first of waiting for another: `py-spy dump --pid PID` on each rank of a hung run shows which",
            member.rank
        ),
        _ => format!(
            "read the log of rank {} on {host}; the other ranks' network errors are consequences",
            member.rank
        ),
    };
    Some(finding)
}

/// Whether something happened to the socket, between two moments, that its owner could die of.
fn had_trouble(socket: &Socket, since: Moment, until: Moment) -> bool {
    let gave_up = |(at, message): (Moment, &Message)| {
        at >= since && matches!(message, Message::StoreRequest { op: StoreOp::CancelWait, .. })
    };
    // NCCL's bootstrap messages each end in a close by their sender.
    let closed = socket
        .peer_closed
        .filter(|_| socket.protocol != Protocol::BOOTSTRAP && socket.left_first.is_none());
    let stuck = socket.is_attempt() && socket.opened >= since;
    let undelivered = socket.undelivered() > 0
        && socket.last_traffic.is_some_and(|moved| until.since(moved).as_secs() > 10);
    let moments = [closed, socket.reset_received, socket.error.map(|(at, _)| at)];
    stuck
        || undelivered
        || moments.into_iter().flatten().any(|at| (since..until).contains(&at))
        || socket.messages(Direction::Sent).any(gave_up)
}
