use crate::durations::{AT_ONCE, FATAL, JITTER, SILENT};
use crate::model::{Ending, JobRef, Model, Moment, ProcessRef, Protocol, Socket};
use crate::rules::{Confidence, Evidence, Finding, Severity};
use crate::waits::On;
use ranksnoop_capture::Status;

rule! {
    /// One rank crashed or was killed, and the others' errors follow from that.
    ///
    /// Every other rank then reports a network error, and the one log that matters is lost among them.
    ///
    /// **You may see** `Connection closed by peer`, `Connection reset by peer` or `Broken pipe`.
    ///
    /// **How it is found.** It is the first rank of several to fail, and nothing had gone wrong on its
    /// training sockets before: no refusal, reset, close by a peer or store timeout. A rank that was
    /// asked to stop with TERM, INT or HUP does not count, even if KILL followed. When every rank fails
    /// alike, none is blamed, unless one alone had not entered the others' collective. Nor is a rank
    /// whose error status is all that the captures show. A rank that exits with an error status counts
    /// only once it had connected or while others waited for it, since until then it may just have
    /// tired of waiting. It is only `likely` after a silence, since it may have timed out in a
    /// collective, and when no other rank is seen to fare differently.
    ///
    /// **Fix.** Read that rank's own log. After SIGKILL, look for the out-of-memory killer.
    PeerDied
}

fn check(model: &Model) -> Vec<Finding> {
    model
        .job_refs()
        .filter(|job| !model.succeeded(*job))
        .filter_map(|job| {
            let of = |rank| finding(model, job, rank?);
            of(failed_while_awaited(model, job)).or_else(|| of(first_to_end(model, job)))
        })
        .collect()
}

/// A rank that raises an exception may take longer to exit than those that it leaves in a collective.
fn failed_while_awaited(model: &Model, job: JobRef) -> Option<ProcessRef> {
    let root = model
        .root(job)
        .filter(|root| matches!(root.wait.on, On::Collective { .. } | On::Exchange { .. }))?;
    let ranks = root.suspects.named()?.iter().filter_map(|rank| model.current_ranks(job).get(rank));
    let [rank] = Vec::from_iter(ranks.copied())[..] else { return None };
    (model.ending_of(rank)?.is_failure() && !model.is_held(rank)).then_some(rank)
}

fn first_to_end(model: &Model, job: JobRef) -> Option<ProcessRef> {
    let ranks = model.final_ranks(job).into_iter();
    let endings = ranks.filter_map(|rank| Some((rank, model.ending_of(rank)?)));
    // Hosts' clocks cannot order two ends that close, and nobody is killed by another's error.
    let order = |(_, end): &(_, Ending)| match end.is_failure() && is_sudden(end.status) {
        true => end.began() - JITTER,
        false => end.began(),
    };
    Some(endings.filter(|(_, ending)| !ending.is_success()).min_by_key(order)?.0)
}

/// What became of another rank, beside the first to fail.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Alike,
    Different,
    /// It was stopped before it could show either.
    Stopped,
    TooEarlyToTell,
}

/// An abort is how a C++ library gives up, so it is an error status in effect.
fn is_sudden(status: Status) -> bool {
    matches!(status, Status::Signal(signal) if i32::from(signal) != libc::SIGABRT)
}

fn fate(model: &Model, other: ProcessRef, first: Ending) -> Fate {
    let together = if is_sudden(first.status) { AT_ONCE } else { FATAL };
    let outlived_it = model.last_seen(other).since(first.at) >= together;
    let had_left_the_store = model.sockets_of(other).any(|socket| {
        socket.protocol == Protocol::Store
            && socket
                .left_first
                .is_some_and(|left| left <= first.at && first.at.since(left) < AT_ONCE)
    });
    match model.ending_of(other) {
        Some(ending) if ending.is_failure() && ending.status == first.status => Fate::Alike,
        Some(ending) if ending.request.is_none() => Fate::Different,
        _ if outlived_it => Fate::Different,
        Some(_) if had_left_the_store && !is_sudden(first.status) => Fate::Alike,
        Some(_) => Fate::Stopped,
        None => Fate::TooEarlyToTell,
    }
}

fn finding(model: &Model, job: JobRef, key: ProcessRef) -> Option<Finding> {
    let (ranks, ending) = (model.final_ranks(job), model.ending_of(key)?);
    let (process, Ending { at, status, .. }) = (&model[key], ending);
    let has_peers = ranks.len() > 1 || model.world_size(job) > Some(1);
    let member = process.member.as_ref().filter(|_| has_peers)?;
    if !ending.is_failure() {
        return None;
    }
    let others = ranks.iter().filter(|rank| **rank != key);
    let fates: Vec<_> = others.map(|other| fate(model, *other, ending)).collect();
    let is_behind = failed_while_awaited(model, job) == Some(key);
    let stands_out = is_behind || fates.contains(&Fate::Different);
    // With no other rank in view, an error status may be every rank's.
    let is_alone = fates.is_empty() && (!is_sudden(status) || process.is_killed_for_any_failure());
    let may_be_shared = fates.contains(&Fate::Alike) || fates.contains(&Fate::TooEarlyToTell);
    if !stands_out && (may_be_shared || is_alone) {
        return None;
    }
    let sudden = is_sudden(status);
    let since = member.first_connected.filter(|_| process.is_connected());
    let blind = model[process.host].was_blind(at - FATAL, at);
    let troubled = model.sockets_of(key).any(|socket| had_trouble(socket, since.unwrap_or(at), at));
    let was_waiting =
        model.is_held(key) || model.waits_of(job).any(|wait| wait.waiters.contains(&key));
    let is_first = first_to_end(model, job) == Some(key);
    let is_awaited = || {
        model.root(job).is_some_and(|root| {
            root.suspects.named().is_some_and(|ranks| ranks.contains(&member.rank))
        })
    };
    if troubled || !sudden && (blind || was_waiting || since.is_none() && !is_awaited()) {
        return None;
    }

    let host = &model[process.host].name;
    let when = if is_first {
        "before any other captured rank failed"
    } else {
        "and left the others waiting in a call"
    };
    let summary = format!("rank {} on {host} {status}, {when}", member.rank);
    let mut finding = Finding::new(model, job, at, Severity::Error, summary);
    finding.cite_process(
        model,
        at,
        key,
        format!("{status}, with no error on any of its connections"),
    );
    let last_traffic = model
        .sockets_of(key)
        .filter(|socket| socket.protocol != Protocol::Store)
        .filter_map(|socket| socket.last_traffic)
        .max();
    let may_have_waited = !sudden
        && !is_behind
        && since.is_some()
        && last_traffic.is_none_or(|moved| at.since(moved) >= SILENT);
    finding.confidence =
        Confidence::proven_if(!blind && !may_have_waited && (sudden || stands_out));
    let peers =
        model.sockets_of(key).filter_map(|socket| socket.counterpart).map(|other| &model[other]);
    let cut = peers
        .filter(|peer| {
            peer.protocol.is_training() && peer.owner != Some(key) && peer.left_first.is_none()
        })
        .filter_map(|peer| Some((peer.end_of_input()?, peer)));
    if let Some((noticed, peer)) = cut.max_by_key(|(noticed, _)| *noticed) {
        finding.evidence.push(Evidence::by_owner(
            model,
            noticed.max(at),
            peer,
            format!("lost its connection to rank {}", member.rank),
        ));
    }
    (finding.hosts, finding.ranks) = (vec![host.clone()], [member.rank].into());
    let read_the_log = format!("read the log of rank {} on {host}", member.rank);
    finding.fix = match status {
        _ if status.is_sigkill() => format!(
            "find out what killed it: `sudo dmesg -T | grep -i 'killed process'` on {host} shows the out-of-memory killer"
        ),
        _ if may_have_waited => format!(
            "{read_the_log}. If it shows a timeout, that rank only tired first of waiting for another: `py-spy dump --pid PID` on each rank of a hung run shows which"
        ),
        _ if sudden || stands_out => {
            format!("{read_the_log}; the other ranks' network errors are consequences")
        }
        _ => format!(
            "{read_the_log}. If the other ranks' logs show the same error, it was only the first to meet it"
        ),
    };
    Some(finding)
}

/// Whether something happened to the socket, between two moments, that its owner could die of.
fn had_trouble(socket: &Socket, since: Moment, until: Moment) -> bool {
    // NCCL's bootstrap messages each end in a close by their sender.
    let closed = socket
        .peer_closed
        .filter(|_| socket.protocol != Protocol::BOOTSTRAP && socket.left_first.is_none());
    let stuck = socket.is_attempt() && socket.opened >= since;
    let undelivered = socket.undelivered() > 0
        && socket.last_traffic.is_some_and(|moved| until.since(moved) > FATAL);
    let moments = [closed, socket.reset_received, socket.error.map(|(at, _)| at)];
    // A logger or a data loader makes and loses connections all the time.
    socket.protocol.is_training()
        && (stuck
            || undelivered
            || moments.into_iter().flatten().any(|at| (since..until).contains(&at))
            || socket.gave_up_on_store_since(since))
}
