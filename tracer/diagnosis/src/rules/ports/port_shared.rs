use std::collections::HashSet;

use crate::model::{Model, Process, ProcessRef, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Confidence, Evidence, Finding, Severity};
use ranksnoop_capture::Rank;

rule! {
    /// Two jobs listen on the same port, and each gets some of the other's connections.
    ///
    /// With SO_REUSEPORT a second `bind` succeeds, and the kernel spreads new connections over
    /// all the listeners. NCCL sets that option on the port in `NCCL_COMM_ID`, so two jobs with the
    /// same value both start without an error and receive each other's check-ins.
    ///
    /// **You may see** a hang, `rank R of N ranks has already checked in`, `mismatch in rank
    /// count`, or `wrong magic`.
    ///
    /// **How it is found.** Two listeners of different jobs are open on one address at the same
    /// time. It is an error once a connection has gone to the wrong one or the job has failed to
    /// start, and a warning before that. NCCL's RAS port, a port that one job's workers share, and a
    /// port that the job does not meet at and nobody dials, are not reported.
    ///
    /// **Fix.** Give each job its own port, or end the other job if it is a leftover of yours.
    PortShared
}

fn check(model: &Model) -> Vec<Finding> {
    let mut reported = HashSet::new();
    let mut findings = Vec::new();
    for ours in model
        .sockets
        .iter()
        .filter(|socket| socket.listening.is_some() && socket.options.reuse_port)
    {
        let port = ours.local.port();
        let Some(owner) = ours
            .owner
            .filter(|owner| model[*owner].launch.is_some() && model[*owner].ras_port() != port)
        else {
            continue;
        };
        let is_dialled = model.on_port(ours.host, port).any(Socket::is_inbound);
        if !is_dialled && !model[owner].is_told_to_meet_at(port) {
            continue;
        }
        let rival = model.on_port(ours.host, port).find(|theirs| {
            theirs.local == ours.local
                && overlap(ours, theirs)
                && theirs.owner.is_none_or(|other| different_jobs(model, owner, other))
        });
        if let Some(theirs) = rival.filter(|_| reported.insert((ours.host, port))) {
            findings.extend(finding(model, ours, theirs));
        }
    }
    findings
}

fn overlap(a: &Socket, b: &Socket) -> bool {
    let end = |socket: &Socket| socket.closed.unwrap_or(socket.horizon);
    a.listening
        .zip(b.listening)
        .is_some_and(|(from_a, from_b)| from_a.max(from_b) < end(a).min(end(b)))
}

fn rank(process: &Process) -> Option<Rank> {
    let by_variable = || process.facts.variable("RANK")?.parse().ok().map(Rank);
    process.member.as_ref().map(|member| member.rank).or_else(by_variable)
}

/// Crossed connections make two jobs look like one, so the model's grouping is not enough.
fn different_jobs(model: &Model, a: ProcessRef, b: ProcessRef) -> bool {
    // A rank's own workers inherit its number.
    if model.lineage(a).any(|process| process == b) || model.lineage(b).any(|process| process == a)
    {
        return false;
    }
    let is_rank = |process: ProcessRef| model[process].member.is_some();
    match (rank(&model[a]), rank(&model[b])) {
        (Some(rank_a), Some(rank_b)) => {
            rank_a == rank_b && (is_rank(a) || is_rank(b) || model[a].launch != model[b].launch)
        }
        _ => {
            model[a].launch != model[b].launch
                && (model.job_of(a) != model.job_of(b) || is_rank(a) || is_rank(b))
        }
    }
}

fn finding(model: &Model, ours: &Socket, theirs: &Socket) -> Option<Finding> {
    // A listener in another container has no owner that the recorder can see.
    let (owner, rival) = (ours.owner?, theirs.owner);
    let (job, address) = (model.job_of(owner)?, ours.local);
    let launch = |socket: &Socket| model[socket.owner?].launch;
    let crossed: Vec<_> = model
        .on_port(ours.host, address.port())
        .filter_map(|accepted| {
            let client = &model[accepted.counterpart?];
            let meant = [ours, theirs].into_iter().find(|listener| {
                client.owner == listener.owner
                    || launch(client).is_some()
                        && launch(client) == launch(listener)
                        && launch(ours) != launch(theirs)
            })?;
            accepted
                .listener
                .filter(|listener| {
                    *listener != meant.key && [ours.key, theirs.key].contains(listener)
                })
                .map(|_| (client, accepted))
        })
        .collect();
    let stuck = model.has_training_traffic(job) && !model.started_up(job);
    let severity = if crossed.is_empty() && !stuck { Severity::Warning } else { Severity::Error };
    let summary = format!(
        "{} shares {address} with {} of another job, through SO_REUSEPORT; each gets some of the other's connections",
        words::briefly(model, Some(owner)),
        words::who(model, rival),
    );
    let mut finding =
        Finding::new(model, job, ours.opened.max(theirs.listening?), severity, summary);
    finding.confidence = Confidence::proven_if(rival.is_some());
    for listener in [ours, theirs] {
        let action = if listener.found.is_some() {
            format!("was already listening on {address}")
        } else {
            format!("listened on {address} with SO_REUSEPORT")
        };
        finding.evidence.push(Evidence::by_owner(model, listener.opened, listener, action));
    }
    if let Some((client, accepted)) = crossed.first() {
        let action =
            format!("connected to {address} and reached {}", words::who(model, accepted.owner));
        finding.evidence.push(Evidence::by_owner(model, client.opened, client, action));
        finding
            .consequences
            .push(format!("{} went to the wrong job", count(crossed.len(), "connection")));
    }
    finding.sort_evidence();
    finding.hosts = vec![model[ours.host].name.clone()];
    let by_id = model[owner].port_in("NCCL_COMM_ID") == Some(address.port());
    finding.cause = by_id.then(|| {
        "NCCL sets SO_REUSEPORT on the port in NCCL_COMM_ID, so the second bind does not fail"
            .into()
    });
    finding.fix = format!(
        "give each job its own port{}{}",
        if by_id { " in NCCL_COMM_ID" } else { "" },
        rival.map_or(String::new(), |rival| format!(
            "; or end pid {} if it is a leftover of yours",
            model[rival].facts.pid
        ))
    );
    Some(finding)
}
