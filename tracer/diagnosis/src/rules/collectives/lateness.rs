//! What `straggler` and `rank-stalled` share: who came last to each call that all ranks have saved.

use std::time::Duration;

use crate::model::{Call, JobRef, Library, Model, Moment, ProcessRef};

pub struct Late {
    /// Its place in [`Model::communicators`].
    pub communicator: usize,
    pub process: ProcessRef,
    pub number: u64,
    pub call: Call,
    /// For how long this call lacked that rank alone, once the call before had all.
    pub by: Duration,
    /// Since the call before had all.
    pub step: Duration,
    /// The others had not run ahead of it. Those that have are not waiting for it, and may never.
    pub were_held: bool,
}

/// For each of the job's communicators.
pub fn of_job(model: &Model, job: JobRef) -> Vec<Vec<Late>> {
    let of_job =
        (0..model.communicators.len()).filter(|index| model.communicators[*index].job == job);
    of_job.map(|index| of_communicator(model, index)).collect()
}

fn of_communicator(model: &Model, index: usize) -> Vec<Late> {
    let members = model.members(&model.communicators[index]);
    let arrivals = |number: u64| {
        let each = members.clone().map(|one| Some((*one.calls.get(&number)?, one.process)));
        let mut all = each.collect::<Option<Vec<_>>>()?;
        all.sort_unstable_by_key(|(call, _)| call.at);
        Some(all)
    };
    let late = |number: &u64| {
        let [.., (second, other), (call, process)] = arrivals(*number)?[..] else { return None };
        let before = match number {
            1 => members.clone().map(|handle| handle.made).max()?,
            _ => arrivals(number.checked_sub(1)?)?.last()?.0.at,
        };
        (other != process).then_some(Late {
            communicator: index,
            process,
            number: *number,
            call,
            by: call.at.since(Moment::max(second.at, before)),
            step: call.at.since(before),
            were_held: second.at >= before,
        })
    };
    members.clone().take(1).flat_map(|first| first.calls.keys()).filter_map(late).collect()
}

/// On a GPU, or with another communicator, the rank may have been waiting itself.
pub fn is_certain(model: &Model, late: &Late) -> bool {
    let communicator = &model.communicators[late.communicator];
    communicator.is_whole()
        && communicator.library == Library::Gloo
        && model.handles_of(late.process).filter(|own| own.last_call().is_some()).count() == 1
}
