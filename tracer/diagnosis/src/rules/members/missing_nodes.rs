//! For `rank-missing`: torchrun's agents start no rank until enough nodes have come.

use std::collections::BTreeSet;

use crate::model::{JobRef, Model, ProcessRef, Socket};
use crate::rules::{Confidence, Finding, Severity, patience, words};
use ranksnoop_capture::Direction;

pub fn finding(model: &Model, job: JobRef) -> Option<Finding> {
    let agents = model[job].processes.iter().filter(|process| model[**process].is_torchrun());
    agents
        .filter(|_| model[job].ranks.is_empty() && !model.succeeded(job))
        .find_map(|agent| at_head(model, job, *agent))
}

fn at_head(model: &Model, job: JobRef, key: ProcessRef) -> Option<Finding> {
    let (head, host) = (&model[key], &model[model[key].host]);
    let (_, port) = head.facts.meeting_place().filter(|_| !host.has_gap_since(head.started))?;
    let needed: usize = head.facts.flags.get("nnodes")?.split(':').next()?.parse().ok()?;
    let answered = |socket: &&Socket| {
        socket.listener.is_some()
            && socket.local.port() == port
            && (socket.has_store_reply(Direction::Sent)
                || socket.found.is_some() && socket.bytes.written > 0)
    };
    let calls: Vec<_> = model.sockets_of(key).filter(answered).collect();
    // Each agent has at least one connection, so counting connections cannot make one missing.
    let is_own =
        |call: &Socket| call.counterpart.is_some_and(|other| model[other].owner == Some(key));
    let came = 1 + calls.iter().filter(|call| !is_own(call)).count();
    let missing = needed.checked_sub(came).filter(|missing| *missing > 0)?;
    let last = calls.iter().max_by_key(|call| call.opened)?;
    let severity = patience::severity(model, key, last.opened)?;
    let verb = if severity == Severity::Error { "never came" } else { "not here yet" };

    let mut finding = Finding::new(
        model,
        job,
        last.opened,
        severity,
        format!("{missing} of torchrun's {needed} nodes {verb}"),
    );
    let places: BTreeSet<_> =
        calls.iter().filter_map(|call| Some(words::place(model, model.far_place(call)?))).collect();
    let waited = words::duration(model.last_seen(key).since(last.opened));
    let action = format!(
        "had heard on port {port} from {}, and from nobody new for {waited}",
        words::list(places)
    );
    finding.cite(model, model.last_seen(key), last, action);
    (finding.passing, finding.confidence) = (true, Confidence::proven_if(!head.undecoded));
    finding.fix = format!(
        "look at torchrun's log on the other nodes, and compare their endpoints; if {needed} nodes were never meant to start, correct --nnodes"
    );
    Some(finding)
}
