use super::evidence;
use crate::durations::RECOVERY;
use crate::model::{JobRef, Model, ProcessRef};
use crate::rules::{Confidence, Finding, Severity};
use crate::waits::On;

rule! {
    /// A rank ended with status 0 while the others still needed it.
    ///
    /// It stopped early on its own metric, or ran out of data first. The others then fail or hang in
    /// their next collective, and the one rank whose log shows no error is the cause.
    ///
    /// **You may see** `Connection closed by peer` on all other ranks, or a collective that times out.
    ///
    /// **How it is found.** Other ranks have entered a collective, a send or a receive that needs a
    /// rank which has exited with status 0 without making that call.
    ///
    /// **Fix.** Have all ranks decide together when to stop, and give each the same number of batches.
    RankLeft
}

fn check(model: &Model) -> Vec<Finding> {
    model.job_refs().filter_map(|job| finding(model, job)).collect()
}

fn finding(model: &Model, job: JobRef) -> Option<Finding> {
    let (root, mut ranks) = evidence::root(model, job)?;
    let wait = root.wait;
    ranks.retain(|rank| model.ending_of(*rank).is_some_and(|ending| ending.is_success()));
    let left = ranks.iter().filter_map(|rank| Some(model[*rank].exit?.0)).min()?;
    let has_failed = wait.waiters.iter().any(|waiter| model[*waiter].failed());
    if wait.on == On::OtherRanks || !has_failed && wait.lasted(model) < RECOVERY {
        return None;
    }
    let mut finding =
        Finding::new(model, job, left.min(wait.since), Severity::Error, String::new());
    finding.ranks = ranks.iter().filter_map(|rank| model.rank_of(*rank)).collect();
    finding.blame(model, ranks.iter().map(|rank| model[*rank].host));
    let was_watched =
        |rank: ProcessRef| !model[model[rank].host].was_blind(model[rank].started, left);
    finding.confidence = Confidence::proven_if(ranks.iter().copied().all(was_watched));
    finding.summary = format!(
        "{} exited with status 0, and had {}",
        evidence::ranks_on_hosts(&finding),
        evidence::omission(model, wait)
    );
    evidence::cite_waiters(model, wait, &mut finding);
    for rank in ranks.iter().take(evidence::MOST_CITED) {
        let last = evidence::last_call(model, wait, *rank)
            .map_or(String::new(), |last| format!("; {last}"));
        finding.cite_process(
            model,
            model.last_seen(*rank),
            *rank,
            format!("exited with status 0{last}"),
        );
    }
    finding.sort_evidence();
    evidence::list_victims(model, &root, &mut finding);
    finding.fix = "have all ranks decide together when to stop, for instance by an all-reduce of a flag. If ranks have different numbers of batches, even them out or use DDP's join()".into();
    Some(finding)
}
