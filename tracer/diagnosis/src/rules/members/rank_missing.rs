use std::collections::HashSet;

use super::missing_nodes;
use crate::model::{Gathering, Library, Model, Moment, Socket, Stage};
use crate::rules::{Confidence, Evidence, Finding, Severity, patience, words};

rule! {
    /// Some ranks never came, and the others waited for them.
    ///
    /// PyTorch's own message names the wrong rank: while rank 0 waits for everybody, the others
    /// time out on rank 0's key. While the job still runs this is only a note, since the ranks may
    /// be late, and it goes away when they arrive.
    ///
    /// **You may see** `2/3 clients joined`, a timeout on a store key, or NCCL waiting in silence.
    ///
    /// **How it is found.** The host of the store or of NCCL's root sees every rank's announcement,
    /// so its capture is enough. The world size is what the ranks that came have announced. Before
    /// any rank starts, torchrun's head shows which nodes have come, against its `--nnodes`.
    ///
    /// **Fix.** Look at the launcher's log for those ranks. If they were never meant to start,
    /// correct the world size.
    RankMissing
}

fn check(model: &Model) -> Vec<Finding> {
    let mut reported = HashSet::new();
    let findings = model
        .unfinished_gatherings()
        .into_iter()
        .filter_map(|gathering| finding(model, &gathering))
        .chain(model.job_refs().filter_map(|job| missing_nodes::finding(model, job)));
    findings.filter(|finding| reported.insert(finding.job.clone())).collect()
}

fn finding(model: &Model, gathering: &Gathering) -> Option<Finding> {
    let (job, server, last) =
        (gathering.job, gathering.meeting_point?, *gathering.arrivals.last()?);
    let (host, captured) = (&model[server.host], model.current_ranks(job));
    let (world_size, missing) = gathering.absent(model)?;
    let started: Vec<_> = missing.iter().filter_map(|rank| captured.get(rank).copied()).collect();
    // One that came and went is `peer-died`.
    if started.iter().any(|process| model[*process].failed()) {
        return None;
    }
    let severity = patience::severity(model, server.owner?, last.at)?;
    let verb = if severity == Severity::Error { "never came" } else { "not here yet" };
    let waited = host.watched_until.since(last.at);
    // With all ranks there the group would have formed, so a single absence is certain.
    let certain = missing.len() == 1
        || !host.has_gap_since(
            server.listener.map_or(Moment::LONG_AGO, |listener| model[listener].opened),
        );
    let absent = words::ranks(missing);
    let mut finding =
        Finding::new(model, job, last.at, severity, format!("{absent} of {world_size} {verb}"));
    (finding.passing, finding.confidence) = (true, Confidence::proven_if(certain));
    finding.evidence.push(Evidence::of_arrival(model, last));
    let came = words::ranks(gathering.arrivals.iter().filter_map(|advert| advert.rank));
    let action =
        format!("had heard from {came}, and from nobody new for {}", words::duration(waited));
    finding.evidence.push(Evidence::by_owner(model, host.watched_until, server, action));
    for process in started.iter().take(3) {
        let own = &model[*process];
        let far = if own.member.as_ref()?.reached == Stage::Started {
            "had started, and did not reach the store"
        } else {
            "had started, and did not join this group"
        };
        finding.cite_process(model, own.started, *process, far);
    }
    finding.blame(model, started.iter().map(|process| model[*process].host));
    finding.fix = format!(
        "look at the launcher's log for {absent}; if {world_size} ranks were never meant to start, correct the world size"
    );
    let empty = |socket: &&Socket| {
        socket.is_inbound()
            && socket.counterpart.is_none()
            && socket.end_of_input().is_some()
            && socket.bytes.arrived == 0
    };
    if let Some(call) = model
        .on_port(server.host, server.local.port())
        .find(empty)
        .filter(|_| gathering.library == Library::Nccl)
    {
        let from = call.remote?.ip();
        finding.evidence.push(Evidence::by_owner(
            model,
            call.opened,
            call,
            format!("got a connection from {from} that was empty"),
        ));
        finding.confidence = Confidence::Likely;
        finding.to_confirm =
            Some(format!("add the capture of {from}: a proxy there may have lost the check-in"));
    }
    finding.sort_evidence();
    Some(finding)
}
