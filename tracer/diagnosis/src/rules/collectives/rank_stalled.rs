use std::collections::HashSet;

use ranksnoop_capture::ThreadState;

use super::{evidence, lateness, one_host};
use crate::durations::LATE;
use crate::model::{JobRef, Model, Posture, ProcessRef};
use crate::rules::{Confidence, Finding, Severity, calls, patience, words};
use crate::waits::{On, Root, Wait};

rule! {
    /// The other ranks wait in a collective that one rank has not reached.
    ///
    /// A data loader has deadlocked, a disk hangs, or the rank has taken another branch. The rank
    /// that times out first is one of those that wait. While the job still runs this is only a note,
    /// since a checkpoint or an evaluation looks the same. If the wait ends, the note says what it cost.
    ///
    /// **You may see** `Watchdog caught collective operation timeout`, Gloo's `Timed out waiting`, or
    /// nothing for ten minutes.
    ///
    /// **How it is found.** Each rank's collectives, sends and receives are counted, and the waits are
    /// followed to the rank that waits for nobody. Its stack is read without pausing it. NCCL's calls
    /// only enqueue, so a rank that is behind may be waiting for its GPU, as after a dead link. Such a
    /// rank is described and not blamed. After `attach` there are no counts to compare, so the stacks
    /// are compared, and the finding is `likely`.
    ///
    /// **Fix.** Look at the line that the finding names.
    RankStalled
}

/// When more ranks than this are behind, the few that are ahead may as well be the odd ones.
const MOST_PROVEN: usize = 64;

fn check(model: &Model) -> Vec<Finding> {
    let of_job = |job| match evidence::root(model, job) {
        Some((root, ranks)) => finding(model, job, &root, &ranks),
        None => one_host::note(model, job).or_else(|| wait_that_ended(model, job)),
    };
    model.job_refs().filter_map(of_job).collect()
}

fn finding(model: &Model, job: JobRef, root: &Root, ranks: &[ProcessRef]) -> Option<Finding> {
    let wait = root.wait;
    // Ranks that are level with the culprit may be held inside the call before.
    let free: Vec<_> = ranks.iter().copied().filter(|rank| !model.is_held(*rank)).collect();
    let ranks = if free.is_empty() { ranks } else { &free };
    let first = *ranks.first()?;
    let has_timed_out = wait.waiters.iter().any(|waiter| model[*waiter].failed());
    let was_given_time = |rank: &ProcessRef| {
        model.left_to_run_until(*rank).since(wait.since).min(wait.lasted(model)) >= LATE
    };
    if ranks.iter().any(|rank| went_first(model, wait, *rank))
        || !has_timed_out && !ranks.iter().any(was_given_time)
    {
        return None;
    }
    let are_idle = ranks.iter().all(|rank| model.is_idle(*rank));
    let (severity, confidence) = patience::of_wait(model, wait, are_idle)?;
    let mut finding = Finding::new(model, job, wait.since, severity, String::new());
    finding.passing = true;
    finding.ranks = ranks.iter().filter_map(|rank| model.rank_of(*rank)).collect();
    finding.blame(model, ranks.iter().map(|rank| model[*rank].host));
    let is_certain = wait.on != On::OtherRanks
        && wait.lasted(model) >= LATE
        && ranks.len() <= MOST_PROVEN
        && ranks.iter().all(|rank| waits_for_nobody(model, job, *rank));
    finding.confidence = confidence.max(Confidence::proven_if(is_certain));

    let waiters = root.victims.iter().filter(|other| other.on.is_in_mid_run()).chain([&wait]);
    let waiters: HashSet<_> = waiters.flat_map(|one| &one.waiters).collect();
    let verb = match (severity, waiters.len()) {
        (Severity::Note, 1) => "waits",
        (Severity::Note, _) => "wait",
        _ => "waited",
    };
    finding.summary = format!(
        "{} {verb} for {}, which {} {}",
        words::count(waiters.len(), "rank"),
        evidence::ranks_on_hosts(&finding),
        if ranks.len() == 1 { "has" } else { "have" },
        evidence::omission(model, wait)
    );
    evidence::cite_waiters(model, wait, &mut finding);
    for rank in ranks.iter().take(evidence::MOST_CITED) {
        cite_holder(model, wait, *rank, &mut finding);
    }
    evidence::list_victims(model, root, &mut finding);
    finding.fix =
        format!("{}; the other ranks' timeouts are consequences", calls::advice(model, first));
    if free.is_empty() {
        acquit(model, first, &mut finding);
    }
    Some(finding)
}

/// A rank that ended by itself before those that wait for it is `rank-left` or `peer-died`.
fn went_first(model: &Model, wait: &Wait, rank: ProcessRef) -> bool {
    let Some(ending) = model.own_ending_of(rank) else {
        return false;
    };
    let gave_up = wait.waiters.iter().filter_map(|waiter| model.ending_of(*waiter));
    let gave_up = gave_up.map(|ending| ending.began()).min();
    gave_up.is_none_or(|at| ending.at < at || at.since(wait.since) < LATE)
}

/// Its stack shows it in no wait for a GPU or a rank, or else its ledgers rule one out.
fn waits_for_nobody(model: &Model, job: JobRef, rank: ProcessRef) -> bool {
    let is_compared = |handle| {
        let mut whole = model.communicators.iter().filter(|communicator| communicator.is_whole());
        whole.any(|communicator| communicator.handles.contains(handle))
    };
    let process = &model[rank];
    let has_another_wait = model.waits_of(job).any(|wait| wait.waiters.contains(&rank));
    let may_have_lost = model[process.host].was_blind(process.started, model.last_seen(rank));
    let is_free = match model.posture(rank) {
        Some(Posture::Elsewhere) => true,
        Some(Posture::OnLock) => {
            process.unprobed.is_empty() && process.handles.iter().all(is_compared)
        }
        Some(Posture::InCollective | Posture::OnGpu) | None => false,
    };
    let is_legible = model.stack_of(rank).is_some_and(|reading| match reading.stack.state {
        ThreadState::Stopped => true,
        ThreadState::Spinning => false,
        _ => !reading.stack.frames.is_empty(),
    });
    is_free && is_legible && !has_another_wait && !may_have_lost
}

fn cite_holder(model: &Model, wait: &Wait, rank: ProcessRef, finding: &mut Finding) {
    let place =
        calls::whereabouts(model, rank).unwrap_or("running, and its stack was not read".into());
    let other_wait = model.waits_of(wait.job).find(|other| other.waiters.contains(&rank));
    let other_wait = other_wait.map(|other| format!("it waits for {}", other.what(model)));
    let facts = [Some(format!("is {place}")), evidence::last_call(model, wait, rank), other_wait];
    let at = model.stack_of(rank).map_or(wait.since, |reading| reading.at.max(wait.since));
    finding.cite_process(model, at, rank, Vec::from_iter(facts.into_iter().flatten()).join("; "));
}

/// When a link dies, the one rank that reads a result stops first.
fn acquit(model: &Model, rank: ProcessRef, finding: &mut Finding) {
    finding.summary = format!(
        "no rank gets on: {} is behind, but seems to wait {}",
        evidence::ranks_on_hosts(finding),
        if model.posture(rank) == Some(Posture::OnGpu) {
            "for its GPU"
        } else {
            "in an earlier call"
        }
    );
    (finding.severity, finding.confidence) = (Severity::Note, Confidence::Likely);
    (finding.hosts, finding.ranks) = Default::default();
    finding.cause = Some(
        "every rank has made each call that it has, so a link or any rank's GPU may have stopped"
            .into(),
    );
    let errors = match model[rank].vendor() {
        ranksnoop_capture::Vendor::Amd => "amdgpu's errors",
        ranksnoop_capture::Vendor::Nvidia => "Xid errors",
    };
    finding.fix = format!(
        "look for {errors} in `sudo dmesg -T` and for ports that are down in `ibstat`, on every host. If that rank is only in a loop of its own, {}",
        calls::advice(model, rank)
    );
}

/// The longest that ranks were seen to wait for one that then came.
fn wait_that_ended(model: &Model, job: JobRef) -> Option<Finding> {
    let arrivals = lateness::of_job(model, job).into_iter().flatten();
    let late =
        arrivals.filter(|late| late.were_held && late.by >= LATE).max_by_key(|late| late.by)?;
    let mut finding = Finding::new(model, job, late.call.at, Severity::Note, String::new());
    finding.ranks.extend(model.rank_of(late.process));
    finding.blame(model, [model[late.process].host]);
    finding.confidence = Confidence::proven_if(lateness::is_certain(model, &late));
    let (name, cost) = (calls::name(Some(&late.call), late.number), words::duration(late.by));
    finding.summary = format!(
        "{} kept the others waiting for {cost} at {name}, and then came",
        evidence::ranks_on_hosts(&finding)
    );
    let group = calls::communicator(model, late.communicator);
    finding.cite_process(
        model,
        late.call.at,
        late.process,
        format!("entered {name} of {group}, {cost} after all others"),
    );
    finding.fix = "none is needed if that was a checkpoint or an evaluation".into();
    Some(finding)
}
