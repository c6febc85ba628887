//! Findings to every format. [`Report`] is the JSON contract: add fields, never change one.

mod collectives;
pub mod html;
pub mod markdown;
pub mod progress;
mod remarks;
mod roll_call;
mod rows;
mod runs;
pub mod section;
mod setup;
mod snapshots;
mod startup;
pub mod style;
pub mod text;
mod traffic;
mod unreached;
mod verdict;

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;

pub use self::remarks::hand_off_advice;
pub use self::rows::*;
pub use self::runs::{RunRow, Runs};
use self::section::Section;
use self::verdict::Fate;
pub use self::verdict::Verdict;
use crate::model::Model;
use crate::rules::{self, Finding, words};
use ranksnoop_capture::{Depth, LossStage, Unreached, Unread};

pub const SCHEMA: u32 = 1;

#[derive(Serialize, JsonSchema)]
pub struct Report {
    pub schema: u32,
    pub verdict: Verdict,
    /// The verdict in one line.
    pub summary: String,
    pub lost_events: Option<u64>,
    /// Where they were lost.
    pub lost_by_stage: BTreeMap<LossStage, u64>,
    /// A capture ends before its recorder did, is damaged or could not be read.
    pub partial: bool,
    /// The files and folders that could not be read, or only in part.
    pub unread: Vec<Unread>,
    /// The hosts that were to be recorded and were not, or not to the end.
    pub unreached: Vec<Unreached>,
    pub findings: Vec<Finding>,
    /// What the captures could not show, and where to look next.
    pub remarks: Vec<String>,
    /// Versions, interfaces and variables, for the formats that are sent to other people.
    #[serde(skip)]
    pub setup: Section,
    pub hosts: Vec<String>,
    pub ranks: Vec<RankRow>,
    /// Those that the store or root is known not to have heard from.
    pub absent_ranks: Vec<AbsentRow>,
    pub connections: Vec<ConnectionRow>,
    /// Addresses that a host dialled and never reached.
    pub failed_connections: Vec<FailedRow>,
    pub startups: Vec<startup::Startup>,
    pub traffic: Vec<traffic::TrafficRow>,
    /// Each rank's last collectives.
    pub collectives: Vec<collectives::CallsRow>,
    /// Where the ranks that had stopped making calls stood, unless the verdict is `clean`.
    pub stacks: Vec<collectives::StackRow>,
    /// The processes that were attached to, as they were found.
    pub snapshots: Vec<snapshots::Snapshot>,
    /// Empty unless the captures are of several runs. Each run's times count from its own start.
    pub runs: Vec<RunRow>,
    /// Nothing in it is training, and nothing was lost, so it has no say in the verdict of several runs.
    #[serde(skip)]
    idle: bool,
}

impl Report {
    /// What was not read may show a fault, so the rest cannot be called clean.
    pub fn note_unread(&mut self, unread: Vec<Unread>) {
        if unread.is_empty() {
            return;
        }
        if self.verdict == Verdict::Clean {
            self.verdict = Verdict::Inconclusive;
            let count = words::count(unread.len(), "path");
            self.summary = format!("no fault was seen, but {count} could not be read");
        }
        self.remarks.splice(..0, unread.iter().map(Unread::to_string));
        (self.partial, self.unread) = (true, unread);
    }

    /// What every report opens with.
    pub fn sections(&self) -> Vec<Section> {
        [
            unreached::section(&self.unreached),
            roll_call::of(self),
            collectives::section(&self.stacks),
            runs::section(&self.runs),
            snapshots::section(&self.snapshots),
            traffic::section(&self.traffic),
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    /// Whether a finding needs its job's name beside it.
    pub fn has_several_jobs(&self) -> bool {
        let mut jobs = self
            .ranks
            .iter()
            .map(|row| &row.job)
            .chain(self.findings.iter().map(|finding| &finding.job));
        jobs.next().is_some_and(|first| jobs.any(|job| job != first))
    }

    pub fn from_model(model: &Model) -> Self {
        let findings = rules::diagnose(model);
        let (ranks, connections) = (rank_rows(model), connection_rows(model));
        let training: Vec<_> = model
            .job_refs()
            .filter(|job| {
                model.has_training_traffic(*job)
                    || !model[*job].ranks.is_empty()
                    || model.ended_well_across_hosts(*job)
            })
            .map(|job| (job, Fate::of(model, job)))
            .collect();
        let faults = findings.iter().filter(|finding| finding.is_fault()).count();
        let (verdict, summary) = if faults > 0 {
            (Verdict::Faults, format!("{} found", words::count(faults, "fault")))
        } else {
            let captured = ranks.iter().filter(|row| row.captured).count();
            let started = format!(
                "{} on {} started up over {}",
                if captured == 0 { "the job".into() } else { words::count(captured, "rank") },
                words::count(model.hosts.len(), "host"),
                words::count(connections.len(), "connection"),
            );
            verdict::without_faults(model, &training, &started)
        };
        Self {
            schema: SCHEMA,
            verdict,
            summary,
            lost_events: model
                .hosts
                .iter()
                .all(|host| host.depth != Depth::Snapshots)
                .then_some(model.lost_events),
            lost_by_stage: model.lost_by_stage.clone(),
            partial: model.cut_off,
            unread: Vec::new(),
            unreached: Vec::new(),
            remarks: remarks::of(model, verdict, &training),
            setup: setup::of(model, &findings),
            findings,
            hosts: model.hosts.iter().map(|host| host.name.clone()).collect(),
            ranks,
            absent_ranks: absent_rows(model),
            connections,
            failed_connections: failed_rows(model),
            startups: model.job_refs().filter_map(|job| startup::of(model, job)).collect(),
            traffic: traffic::rows(model),
            collectives: collectives::calls(model),
            stacks: if verdict == Verdict::Clean { Vec::new() } else { collectives::stacks(model) },
            snapshots: snapshots::of(model),
            runs: Vec::new(),
            idle: training.is_empty()
                && faults == 0
                && model.early_failures().is_empty()
                && model.lost_events == 0
                && !model.cut_off,
        }
    }
}
