//! One line for a start-up that is taking its time.

use crate::durations::NOTICEABLE;
use crate::model::{JobRef, Library, Model};
use crate::rules::words;
use crate::waits::On;

pub fn of(model: &Model, job: JobRef) -> Option<String> {
    let root = model.root(job).filter(|root| root.wait.lasted(model) >= NOTICEABLE)?;
    let (absent, size) = (root.suspects.named()?, model.world_size(job)?);
    let place = match root.wait.on {
        On::Group(index) if !model.groups[index].is_world(model) => return None,
        On::Group(index) if model.groups[index].library == Library::Nccl => "NCCL's root",
        On::Group(_) | On::StoreClients => "the store",
        _ => return None,
    };
    let came = (size as usize).saturating_sub(absent.len());
    Some(format!(
        "{came}/{size} ranks reached {place}; waiting for {}",
        words::ranges(absent.iter().copied())
    ))
}
