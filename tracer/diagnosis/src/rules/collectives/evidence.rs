//! What the rules about waits in mid-run cite.

use ranksnoop_capture::Collective;

use crate::model::{JobRef, Model, ProcessRef};
use crate::rules::{Evidence, Finding, calls, words};
use crate::waits::{On, Root, Wait};

/// So many ranks, and so many of the other waits, are cited.
pub const MOST_CITED: usize = 3;

/// The root of a job's waits in mid-run, with its ranks. A split is a set-up, and so `rank-missing`.
pub fn root(model: &Model, job: JobRef) -> Option<(Root<'_>, Vec<ProcessRef>)> {
    let root = model.root(job)?;
    let is_split =
        root.wait.call(model).is_some_and(|call| call.signature.kind == Collective::Split);
    let ranks = root.suspects.named()?.iter().filter_map(|rank| model.current_ranks(job).get(rank));
    let ranks = ranks.copied().collect();
    (root.wait.on.is_in_mid_run() && !is_split).then_some((root, ranks))
}

/// Completes "which": what the ranks that are waited for have not done.
pub fn omission(model: &Model, wait: &Wait) -> String {
    match wait.on {
        On::Collective { number, .. } => {
            format!("not reached {}", calls::name(wait.call(model), number))
        }
        On::Exchange { direction: ranksnoop_capture::Direction::Sent, .. } => {
            "not received what was sent".into()
        }
        On::Exchange { .. } => "not sent what is awaited".into(),
        _ => "not come to where they are".into(),
    }
}

pub fn cite_waiters(model: &Model, wait: &Wait, finding: &mut Finding) {
    let (who, lasted) = (wait.who(model), words::duration(wait.lasted(model)));
    let place = model.stack_of(wait.waiters[0]).and_then(|reading| reading.place());
    let is_shared = |place: &&_| {
        wait.waiters
            .iter()
            .all(|rank| model.stack_of(*rank).and_then(|own| own.place()) == Some(*place))
    };
    let place = place
        .filter(is_shared)
        .map_or(String::new(), |place| format!(", in {}", calls::frame(place)));
    let text = match wait.on {
        On::Collective { .. } => {
            let signature = wait.call(model).map(|call| call.signature);
            let call = calls::with_arguments(&wait.what(model), signature);
            format!("{who} entered {call} and waited {lasted}{place}")
        }
        _ => format!("{}{place}", wait.describe(model)),
    };
    finding.evidence.push(Evidence::new(model, wait.since, wait.host(model), None, text));
}

/// `its last call was 4,181`, in the communicator of the wait.
pub fn last_call(model: &Model, wait: &Wait, rank: ProcessRef) -> Option<String> {
    let On::Collective { communicator, .. } = wait.on else { return None };
    let mut members = model.members(&model.communicators[communicator]);
    Some(match members.find(|handle| handle.process == rank)?.calls.last_key_value() {
        Some((number, call)) => format!("its last call was {}", calls::name(Some(call), *number)),
        None => "it had made no call there".into(),
    })
}

/// Lists the waits that follow from the root's.
pub fn list_victims(model: &Model, root: &Root, finding: &mut Finding) {
    let cited: std::collections::HashSet<_> = root.wait.waiters.iter().collect();
    let has_others = |other: &&&Wait| other.waiters.iter().any(|one| !cited.contains(one));
    let held_up = root.victims.iter().filter(has_others).take(MOST_CITED);
    finding.consequences.extend(held_up.map(|other| other.describe(model)));
}

/// `rank 11 on node1`.
pub fn ranks_on_hosts(finding: &Finding) -> String {
    format!(
        "{} on {}",
        words::ranks(finding.ranks.iter().copied()),
        words::list(finding.hosts.clone())
    )
}
