//! One line for a start-up that is taking its time.

use std::time::Duration;

use crate::model::{JobRef, Library, Model};
use crate::rules::words;

/// Ranks that come within this of each other need no comment.
const NOTICEABLE: Duration = Duration::from_secs(2);

pub fn of(model: &Model, job: JobRef) -> Option<String> {
    model.unfinished_gatherings().iter().filter(|gathering| gathering.job == job).find_map(
        |gathering| {
            let waited = model[gathering.meeting_point?.host]
                .watched_until
                .since(gathering.arrivals.first()?.at);
            let (world_size, absent) = gathering.absent(model).filter(|_| waited >= NOTICEABLE)?;
            let place =
                if gathering.library == Library::Gloo { "the store" } else { "NCCL's root" };
            Some(format!(
                "{}/{world_size} ranks reached {place}; waiting for {}",
                world_size as usize - absent.len(),
                words::ranges(absent)
            ))
        },
    )
}
