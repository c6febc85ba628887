use std::collections::HashSet;
use std::time::Duration;

use super::stalls::{self, Stalled};
use crate::durations::{CLOCK_ERROR, CUT, IDLE};
use crate::model::{JobRef, Model, Socket};
use crate::rules::{Confidence, Finding, Severity, by_job, words};

rule! {
    /// A working connection was cut by something between its two ends.
    ///
    /// Firewalls, NAT gateways and load balancers forget connections that are idle, and neither NCCL,
    /// Gloo nor the store sends keep-alives. What follows is dropped, or answered with a reset.
    ///
    /// **You may see** `Connection reset by peer` on both sides, or a hang and then `Connection timed out`.
    ///
    /// **How it is found.** One end is reset although the other, which was still open, sent no reset.
    /// Or bytes go unacknowledged for 10 s. That is `proven` when the other end's capture shows it open
    /// and its host running; without it, a host that went down looks the same.
    ///
    /// **Fix.** Have the idle timeout of the device in between raised, or take a path without it.
    ConnectionCut
}

fn check(model: &Model) -> Vec<Finding> {
    let (large, other): (Vec<_>, Vec<_>) =
        stalls::all(model).partition(|(_, one)| one.began_with_large_packets());
    let black_holes: HashSet<_> = large.into_iter().map(|(job, _)| job).collect();
    let stalled = other.iter().filter(|(job, one)| one.lasted >= CUT && !black_holes.contains(job));
    let dropped = stalled.filter_map(|(job, one)| Some((*job, dropped(model, *job, one)?)));
    let reset =
        model.sockets.iter().filter(|socket| socket.protocol.is_training()).filter_map(|socket| {
            let job = model.job_of_socket(socket).filter(|job| !model.succeeded(*job))?;
            Some((job, forged_reset(model, job, socket)?))
        });
    let first = |(_, findings): (_, Vec<Finding>)| {
        let more = (findings.len() > 2)
            .then(|| format!("{} were cut in all", words::count(findings.len(), "socket")));
        let mut first =
            findings.into_iter().min_by_key(|finding| (finding.confidence, finding.at))?;
        first.consequences.extend(more);
        Some(first)
    };
    by_job(reset.chain(dropped)).filter_map(first).collect()
}

fn forged_reset(model: &Model, job: JobRef, socket: &Socket) -> Option<Finding> {
    let at = socket.reset_received.filter(|at| {
        socket.is_connection() && socket.finished.is_none_or(|finished| finished > *at)
    })?;
    let peer = &model[socket.peer.filter(|_| socket.peer == socket.counterpart)?];
    let open = peer.finished.is_none_or(|finished| finished > at)
        && (peer.reset_received.is_some()
            || peer.closed.is_none_or(|closed| closed > at + CLOCK_ERROR));
    let seen = |end: &Socket| !model[end.host].was_blind(end.opened, at + CLOCK_ERROR);
    let watched = seen(peer)
        && seen(socket)
        && (peer.closed.is_some() || model[peer.host].watched_until > at + CLOCK_ERROR);
    // The second reset may be the first one's honest consequence.
    let own_doing = peer.reset_sent.is_some_and(|sent| sent < at + CLOCK_ERROR)
        || socket.reset_sent.is_some_and(|sent| sent <= at);
    if !open || !watched || own_doing || peer.host == socket.host {
        return None;
    }
    let mut finding = opening(model, job, socket, at, "was reset by something in between")?;
    finding.cite(
        model,
        at,
        socket,
        format!("got a reset on its connection with {}", socket.remote?),
    );
    let fate =
        if peer.reset_received.is_some() { "got one too" } else { "still had the connection open" };
    finding.cite(
        model,
        peer.reset_received.unwrap_or(at),
        peer,
        format!("had sent none, and {fate}"),
    );
    finding.sort_evidence();
    Some(finding)
}

fn dropped(model: &Model, job: JobRef, stalled: &Stalled) -> Option<Finding> {
    let (socket, until) = (stalled.socket, stalled.since + stalled.lasted);
    let far = words::place(model, model.far_place(socket)?);
    let alive = |peer: &&Socket| {
        model[peer.host].watched_until >= stalled.since + CUT / 2
            && peer.finished.or(peer.closed).is_none_or(|closed| closed > stalled.since + CUT / 2)
    };
    let peer = socket.peer.map(|peer| &model[peer]).filter(alive);
    let what = if peer.is_some() {
        "was cut in between"
    } else {
        "has gone dead: it was cut, or that host is down"
    };
    let mut finding = opening(model, job, socket, stalled.since, what)?;
    finding.cite(model, until, socket, stalled.action());
    match peer {
        Some(peer) => finding.cite(
            model,
            until.min(model[peer.host].watched_until),
            peer,
            "still had the connection open, on a host that was running",
        ),
        None => {
            finding.confidence = Confidence::Likely;
            finding.fix = format!("check that {far} is up. If it is, {}", finding.fix);
            finding.to_confirm = socket.peer.is_none().then(|| format!("add the capture of {far}"));
        }
    }
    let idle = Duration::from_millis(stalled.stall.silent_ms.into()).saturating_sub(stalled.lasted);
    finding.cause = (idle >= IDLE).then(|| {
        format!("it had been idle for {}, which points to an idle timeout", words::duration(idle))
    });
    Some(finding)
}

fn opening(
    model: &Model,
    job: JobRef,
    socket: &Socket,
    at: crate::model::Moment,
    what: &str,
) -> Option<Finding> {
    let mut ends =
        vec![model[socket.host].name.clone(), words::place(model, model.far_place(socket)?)];
    let summary =
        format!("the {} connection from {} to {} {what}", socket.protocol, ends[0], ends[1]);
    let mut finding = Finding::new(model, job, at, Severity::Error, summary);
    finding.fix = format!(
        "have the firewall, NAT gateway or overlay between {} and {} keep idle connections for as long as a job lasts, or take a path without it",
        ends[0], ends[1]
    );
    ends.sort();
    finding.hosts = ends;
    Some(finding)
}
