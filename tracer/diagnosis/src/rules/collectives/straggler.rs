use std::collections::BTreeMap;
use std::time::Duration;

use super::evidence;
use super::lateness::{self, Late};
use crate::durations::{AT_ONCE, LAGGING, LATE};
use crate::model::{JobRef, Model, ProcessRef};
use crate::rules::{Confidence, Finding, Severity, calls, words};

rule! {
    /// One rank is last so often that it sets the job's pace.
    ///
    /// Its data is slower to load, its samples are longer, or its GPU or processor is throttled. All
    /// other ranks wait for it at every step, so their own timings blame the collective.
    ///
    /// **You may see** a slow job whose profile is mostly all-reduce.
    ///
    /// **How it is found.** All ranks save the times of the same calls. One rank is last by 10 ms or
    /// more at eight of them at least, causes three quarters of all such waiting, and so takes a tenth
    /// of the time or more. Single long pauses do not count, nor does a stage of a pipeline, or a rank
    /// that waits for another in a second group. With NCCL it is `likely`, since the rank may be
    /// waiting for its GPU.
    ///
    /// **Fix.** Compare that rank's data loading, its host's load and its GPU's clocks with another's.
    Straggler
}

const FEWEST_CALLS: usize = 8;
const LEAST_SHARE_OF_WAITS: f64 = 0.75;
const LEAST_SHARE_OF_TIME: f64 = 0.1;

struct Case<'a> {
    /// The calls at which the others had been held, and then waited for it.
    calls: Vec<&'a Late>,
    compared: usize,
    cost: Duration,
    share: f64,
}

fn check(model: &Model) -> Vec<Finding> {
    model.job_refs().filter_map(|job| finding(model, job)).collect()
}

fn case(all: &[Late]) -> Option<Case<'_>> {
    let usual = || all.iter().filter(|late| late.step < LATE);
    let mut costs: BTreeMap<ProcessRef, Duration> = BTreeMap::new();
    for late in usual().filter(|late| late.by >= LAGGING) {
        *costs.entry(late.process).or_default() += late.by;
    }
    let all_costs: Duration = costs.values().sum();
    let (rank, cost) = costs.into_iter().max_by_key(|(_, cost)| *cost)?;
    let is_its = |late: &&Late| late.process == rank && late.were_held && late.by >= LAGGING;
    let calls: Vec<_> = usual().filter(is_its).collect();
    let share = cost.div_duration_f64(usual().map(|late| late.step).sum());
    let sets_the_pace = calls.len() >= FEWEST_CALLS
        && cost >= AT_ONCE
        && cost.div_duration_f64(all_costs) >= LEAST_SHARE_OF_WAITS
        && share >= LEAST_SHARE_OF_TIME;
    sets_the_pace.then_some(Case { calls, compared: usual().count(), cost, share })
}

fn finding(model: &Model, job: JobRef) -> Option<Finding> {
    let all = lateness::of_job(model, job);
    let cases: Vec<_> = all.iter().filter_map(|of_one| case(of_one)).collect();
    let is_held_up = |rank: ProcessRef| {
        let waits_in = |case: &Case| {
            let mut members = model.members(&model.communicators[case.calls[0].communicator]);
            case.calls[0].process != rank && members.any(|handle| handle.process == rank)
        };
        cases.iter().any(waits_in) || model.handles_of(rank).any(|own| !own.exchanges.is_empty())
    };
    let own_doing = cases.iter().filter(|case| !is_held_up(case.calls[0].process));
    let Case { calls, compared, cost, share } = own_doing.max_by_key(|case| case.cost)?;
    let first = calls[0];
    let mut finding = Finding::new(model, job, first.call.at, Severity::Note, String::new());
    finding.ranks.extend(model.rank_of(first.process));
    finding.blame(model, [model[first.process].host]);
    finding.confidence = Confidence::proven_if(lateness::is_certain(model, first));
    finding.summary = format!(
        "{} sets the job's pace: the others wait for it {} of the time",
        evidence::ranks_on_hosts(&finding),
        words::percent(*share)
    );
    let action = format!(
        "was last at {} of {compared} compared calls of {}, by {} on average",
        calls.len(),
        calls::communicator(model, first.communicator),
        words::duration(*cost / calls.len() as u32)
    );
    finding.cite_process(model, first.call.at, first.process, action);
    finding.fix = format!(
        "see where its time goes with `py-spy top --pid {}` on {}, and compare that host's load and GPU clocks with another's",
        model[first.process].facts.pid, finding.hosts[0]
    );
    Some(finding)
}
