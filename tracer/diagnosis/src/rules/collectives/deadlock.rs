use super::evidence;
use crate::durations::LATE;
use crate::model::{JobRef, Model, Posture, ProcessRef};
use crate::rules::{Confidence, Finding, Severity, calls, patience};
use crate::waits::Wait;

rule! {
    /// The ranks wait for each other in a circle.
    ///
    /// Every rank receives before it sends, or ranks call two groups' collectives in different
    /// orders, or one rank makes a collective while another sends to it.
    ///
    /// **You may see** nothing until a timeout, which any of them may meet first.
    ///
    /// **How it is found.** The waits for collectives, sends and receives lead back to where they
    /// began, and to no rank that is free. It is `proven` once each rank's stack has shown it blocked.
    /// A receive that is only posted is no wait.
    ///
    /// **Fix.** Give the calls one order on all ranks, or batch sends and receives.
    Deadlock
}

/// Each wait of a small circle is cited.
const MOST_CITED: usize = 8;

fn check(model: &Model) -> Vec<Finding> {
    model.job_refs().filter_map(|job| finding(model, job)).collect()
}

fn finding(model: &Model, job: JobRef) -> Option<Finding> {
    let ranks = model.cycle(job)?;
    let processes: Vec<_> =
        ranks.iter().filter_map(|rank| model.current_ranks(job).get(rank).copied()).collect();
    let is_in_it = |wait: &&Wait| {
        ranks.iter().any(|rank| wait.is_for(*rank))
            && wait.waiters.iter().any(|one| processes.contains(one))
    };
    let waits: Vec<_> = model.waits_of(job).filter(is_in_it).collect();
    let last = waits.iter().max_by_key(|wait| wait.since)?;
    let is_blocked =
        |rank: &ProcessRef| model.posture(*rank).is_some_and(|own| own != Posture::Elsewhere);
    let are_idle = processes.iter().all(|rank| model.is_idle(*rank));
    let (severity, confidence) =
        match processes.iter().all(is_blocked) && last.lasted(model) >= LATE {
            true => (Severity::Error, Confidence::Proven),
            false => (patience::of_wait(model, last, are_idle)?.0, Confidence::Likely),
        };
    let mut finding = Finding::new(model, job, last.since, severity, String::new());
    (finding.confidence, finding.passing, finding.ranks) = (confidence, true, ranks);
    finding.blame(model, processes.iter().map(|rank| model[*rank].host));
    finding.summary = format!("{} wait for each other", evidence::ranks_on_hosts(&finding));
    waits
        .iter()
        .take(MOST_CITED)
        .for_each(|wait| evidence::cite_waiters(model, wait, &mut finding));
    finding.sort_evidence();
    finding.fix = format!(
        "give these calls an order in which they can finish: one order of collectives on all ranks, and sends with their receives in one batch_isend_irecv. To begin with, {}",
        calls::advice(model, *processes.first()?)
    );
    Some(finding)
}
