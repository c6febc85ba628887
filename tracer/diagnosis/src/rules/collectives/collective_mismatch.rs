use std::collections::{BTreeMap, BTreeSet};

use super::evidence;
use crate::durations::NOTICEABLE;
use crate::model::{Call, Handle, Model};
use crate::rules::{Confidence, Evidence, Finding, Severity, by_job, calls, words};

rule! {
    /// The ranks disagree about a collective's kind, size, type or root.
    ///
    /// One rank has a batch fewer and is already in the final barrier, its tensor has another shape,
    /// or a collective sits inside `if rank == 0`. The job may hang, crash on an innocent rank, or go on
    /// with wrong numbers.
    ///
    /// **You may see** a timeout, Gloo's `op.preamble.length <= op.nbytes`, or a loss that is NaN.
    ///
    /// **How it is found.** Each rank keeps a running hash of what must agree in its calls. All ranks
    /// save it at the same call numbers, and at their last few calls. Sizes that may differ by rank are
    /// left out. The minority is named, or on a tie all ranks.
    ///
    /// **Fix.** Make every rank of the group make the same calls, with tensors of one shape and type.
    CollectiveMismatch
}

/// The ranks that agree with each other at one call number.
struct Camp<'a> {
    call: Call,
    members: Vec<&'a Handle>,
}

fn check(model: &Model) -> Vec<Finding> {
    let findings = (0..model.communicators.len())
        .filter_map(|index| Some((model.communicators[index].job, finding(model, index)?)));
    by_job(findings).filter_map(|(_, all)| all.into_iter().min_by_key(|one| one.at)).collect()
}

/// The largest first. Calls that differ are told apart before histories that do.
fn camps<'a>(members: impl Iterator<Item = &'a Handle> + Clone, number: u64) -> Vec<Camp<'a>> {
    let saved = members.filter_map(|handle| Some((*handle.calls.get(&number)?, handle)));
    let signatures = BTreeSet::from_iter(saved.clone().map(|(call, _)| call.signature));
    let mut camps = BTreeMap::new();
    for (call, handle) in saved {
        let history = (signatures.len() == 1).then_some(call.hash);
        let camp = camps.entry((call.signature, history));
        camp.or_insert(Camp { call, members: Vec::new() }).members.push(handle);
    }
    let mut camps = Vec::from_iter(camps.into_values());
    camps.sort_by_key(|camp| std::cmp::Reverse(camp.members.len()));
    camps
}

fn finding(model: &Model, index: usize) -> Option<Finding> {
    let communicator = &model.communicators[index];
    let members = model.members(communicator);
    let (mut hashes, mut differing) = (BTreeMap::new(), BTreeSet::new());
    for (number, call) in members.clone().flat_map(|handle| &handle.calls) {
        if *hashes.entry(*number).or_insert(call.hash) != call.hash {
            differing.insert(*number);
        }
    }
    let number = *differing.first()?;
    // On a release of PyTorch whose layout is not known, a call has only its kind.
    let has_types = |one: &Handle| one.calls.values().any(|call| call.signature.element.is_some());
    let kinds = members.clone().filter_map(|one| Some(one.calls.get(&number)?.signature.kind));
    let have_called = members.clone().filter(|handle| handle.count() >= number);
    if BTreeSet::from_iter(have_called.map(has_types)).len() > 1
        && BTreeSet::from_iter(kinds).len() == 1
    {
        return None;
    }
    let camps = camps(members.clone(), number);
    let (at, heard) = (
        camps.iter().map(|camp| camp.call.at).max()?,
        camps.iter().map(|camp| camp.members.len()).sum::<usize>(),
    );
    let is_yet_to_come = |handle: &Handle| {
        let (process, host) = (&model[handle.process], &model[model[handle.process].host]);
        handle.count() < number
            && process.exit.is_none()
            && !host.recording_ended
            && host.watched_until.since(at) < NOTICEABLE
    };
    if members.clone().any(is_yet_to_come) {
        return None;
    }
    let unheard =
        communicator.size.map_or(usize::MAX, |size| (size as usize).saturating_sub(heard));
    let lead = camps[0].members.len() - camps.get(1)?.members.len();
    let odd = if lead > 0 { &camps[1..] } else { &camps[..] };
    let odd: Vec<_> =
        odd.iter().flat_map(|camp| &camp.members).map(|handle| handle.process).collect();

    let mut finding = Finding::new(model, communicator.job, at, Severity::Error, String::new());
    finding.ranks = odd.iter().filter_map(|rank| model.rank_of(*rank)).collect();
    finding.blame(model, odd.iter().map(|rank| model[*rank].host));
    // The ranks that were not heard could turn the minority into the majority.
    finding.confidence = Confidence::proven_if(unheard == 0 || lead > unheard);
    let (who, group) = (evidence::ranks_on_hosts(&finding), calls::communicator(model, index));
    let is_this_call = camps[0].call.signature != camps[1].call.signature;
    let place = format!("call {} of {group}", calls::number(number));
    let what = |camp: &Camp| {
        calls::with_arguments(calls::kind(camp.call.signature.kind), Some(camp.call.signature))
    };
    finding.summary = match (is_this_call, lead) {
        (true, 0) => {
            format!("{who} disagree about {place}: {} against {}", what(&camps[0]), what(&camps[1]))
        }
        (true, _) => format!(
            "{who} called {} where the others called {}, as {place}",
            what(&camps[1]),
            what(&camps[0])
        ),
        (false, _) => {
            let agreed = hashes.range(..number).map(|(earlier, _)| *earlier).rfind(|earlier| {
                camps.iter().all(|camp| camp.members[0].calls.contains_key(earlier))
            });
            let from = calls::number(agreed.unwrap_or(0) + 1);
            format!("{who} made other calls than the rest, between call {from} and {place}")
        }
    };
    for camp in camps.iter().take(evidence::MOST_CITED) {
        let first = camp.members[0];
        let ranks = words::ranks(camp.members.iter().filter_map(|one| model.rank_of(one.process)));
        let stands = calls::whereabouts(model, first.process)
            .filter(|_| camp.members.len() == 1 && first.count() == number);
        let stands = stands.map_or(String::new(), |place| format!(", and is {place}"));
        let text = match is_this_call {
            true => format!("{ranks} entered {}{stands}", what(camp)),
            false => {
                format!("{ranks} had the hash {:08x} of all calls up to that one", camp.call.hash)
            }
        };
        finding.evidence.push(Evidence::new(
            model,
            camp.call.at,
            model[first.process].host,
            None,
            text,
        ));
    }
    finding.sort_evidence();
    finding.fix = match camps[0].call.signature.kind == camps[1].call.signature.kind && is_this_call {
        true => "give that call a tensor of the same shape and type, and the same root, on every rank. Pad what depends on the data",
        false => "have every rank make the same calls in the same order: look for a collective under a condition, and for ranks with fewer batches, which DDP's join() allows for",
    }
    .into();
    Some(finding)
}
