//! Each rank's last calls, and the ranks grouped by where they stand.

use std::collections::BTreeMap;

use ranksnoop_capture::{Library, Rank};
use schemars::JsonSchema;
use serde::Serialize;

use super::section::Section;
use crate::model::{Handle, HandleRef, Model, ProcessRef};
use crate::rules::{calls, words};

/// So many of a rank's calls, and of a stack's frames, are given.
const MOST_CALLS: usize = 8;
const MOST_FRAMES: usize = 16;
const MOST_ROWS: usize = 8;

#[derive(Serialize, JsonSchema)]
pub struct CallsRow {
    pub job: String,
    pub rank: Rank,
    pub host: String,
    /// In all its communicators, oldest first.
    pub last_calls: Vec<CallRow>,
}

#[derive(Serialize, JsonSchema)]
pub struct CallRow {
    pub time: f64,
    pub library: String,
    pub group: String,
    /// Among the group's collectives. It is null where counting began in mid-run.
    pub number: Option<u64>,
    pub kind: &'static str,
    pub arguments: String,
}

#[derive(Serialize, JsonSchema)]
pub struct StackRow {
    pub job: String,
    pub ranks: Vec<Rank>,
    pub hosts: Vec<String>,
    /// The innermost frame of the job's own code, and the thread's state.
    pub place: String,
    /// Innermost first.
    pub frames: Vec<String>,
}

fn ranks(model: &Model) -> impl Iterator<Item = (&String, Rank, ProcessRef)> {
    model.job_refs().flat_map(move |job| {
        model.current_ranks(job).iter().map(move |(rank, key)| (&model[job].name, *rank, *key))
    })
}

pub fn calls(model: &Model) -> Vec<CallsRow> {
    let mut names: BTreeMap<HandleRef, String> = BTreeMap::new();
    for (index, communicator) in model.communicators.iter().enumerate() {
        let name = calls::communicator(model, index);
        names.extend(communicator.handles.iter().map(|handle| (*handle, name.clone())));
    }
    let row = |(job, rank, process): (&String, _, ProcessRef)| {
        let of_handles = model[process].handles.iter();
        let mut all: Vec<_> =
            of_handles.flat_map(|key| latest(&model[*key], names.get(key))).collect();
        all.sort_by(|a, b| a.time.total_cmp(&b.time));
        let last_calls = all.split_off(all.len().saturating_sub(MOST_CALLS));
        let host = model[model[process].host].name.clone();
        (!last_calls.is_empty()).then(|| CallsRow { job: job.clone(), rank, host, last_calls })
    };
    ranks(model).filter_map(row).collect()
}

/// A handle has no `name` if its communicator was made before the recording.
fn latest(handle: &Handle, name: Option<&String>) -> impl Iterator<Item = CallRow> {
    let library: Library = handle.library;
    handle.calls.iter().rev().take(MOST_CALLS).map(move |(number, call)| CallRow {
        time: call.at.seconds(),
        library: library.to_string(),
        group: name.cloned().unwrap_or_else(|| library.group_name().into()),
        number: name.map(|_| *number),
        kind: calls::kind(call.signature.kind),
        arguments: calls::arguments(call.signature),
    })
}

/// The rarest first. A rank that has succeeded stands nowhere.
pub fn stacks(model: &Model) -> Vec<StackRow> {
    let mut rows: BTreeMap<_, StackRow> = BTreeMap::new();
    for (job, rank, process) in ranks(model).filter(|(.., rank)| !model[*rank].succeeded()) {
        let Some((reading, place)) =
            model.stack_of(process).zip(calls::whereabouts(model, process))
        else {
            continue;
        };
        let frames = &reading.stack.frames;
        let row = rows.entry((job, frames, place.clone())).or_insert_with(|| StackRow {
            job: job.clone(),
            ranks: Vec::new(),
            hosts: Vec::new(),
            place,
            frames: frames.iter().take(MOST_FRAMES).map(calls::frame).collect(),
        });
        row.ranks.push(rank);
        row.hosts.push(model[model[process].host].name.clone());
        row.hosts.dedup();
    }
    let mut rows = Vec::from_iter(rows.into_values());
    rows.sort_by_key(|row| (row.ranks.len(), row.ranks[0]));
    rows
}

pub fn section(rows: &[StackRow]) -> Option<Section> {
    let line = |row: &StackRow| {
        format!(
            "{} on {}: {}",
            words::ranks(row.ranks.clone()),
            words::list(row.hosts.clone()),
            row.place
        )
    };
    let mut lines = Vec::from_iter(rows.iter().take(MOST_ROWS).map(line));
    let more = rows.len().saturating_sub(MOST_ROWS);
    lines.extend((more > 0).then(|| format!("and {}", words::count(more, "more stack"))));
    (!rows.is_empty()).then(|| Section { before: lines, ..Section::new("Stacks") })
}
