//! One job's capture, and what is said about it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use super::archive::Archive;
use super::metrics::Metrics;
use crate::session::journal::Journal;
use crate::terminal;
use ranksnoop_capture::{Body, Depth, Digest, Event, Header, HostTime, ProcessId};
use ranksnoop_diagnosis::model::Model;
use ranksnoop_diagnosis::report::{Report, text};
use ranksnoop_diagnosis::rules::{self, Code, Finding};
use ranksnoop_recorder::{now, server};

/// A job that only trains is still looked at, for notes on its speed and for a stall that has ended.
const BETWEEN_DIAGNOSES: Duration = Duration::from_secs(30);
/// A younger process with a rank's variables may be a probe, or about to become another user's.
const SETTLING: Duration = Duration::from_millis(500);

struct Held {
    header: Header,
    events: Digest,
    /// Each with its start.
    ranks: HashMap<ProcessId, HostTime>,
}

enum Recording {
    /// Most programs that load PyTorch never meet another, and get no file.
    Held(Box<Held>),
    Open(Box<Journal>),
    Ended,
}

pub struct Job {
    uid: u32,
    pub label: String,
    recording: Recording,
    announced: HashSet<String>,
    diagnosed: Instant,
    /// As of the latest diagnosis.
    pub findings: Vec<Finding>,
    pub stalled_ranks: usize,
}

impl Job {
    pub fn new(uid: u32, label: String) -> Self {
        let header = Header { label: Some(label.clone()), ..server::header(Depth::Full) };
        Self {
            uid,
            label,
            recording: Recording::Held(
                Held { header, events: Digest::default(), ranks: HashMap::new() }.into(),
            ),
            announced: HashSet::new(),
            diagnosed: Instant::now(),
            findings: Vec::new(),
            stalled_ranks: 0,
        }
    }

    pub fn is_recorded(&self) -> bool {
        matches!(self.recording, Recording::Open(_))
    }

    pub fn record(&mut self, event: Event, host: &str, archive: &mut Archive) {
        match &mut self.recording {
            Recording::Open(journal) => journal.record(event),
            Recording::Held(held) => {
                if !held.add(event) {
                    return;
                }
                let mut journal = archive.begin(self.uid, &self.label, host, held.header.clone());
                held.events.events().cloned().for_each(|one| journal.record(one));
                journal.flush(false);
                let file = journal.path().display();
                self.say(&format!("found a job of user {}: {file}", self.uid));
                self.recording = Recording::Open(journal.into());
            }
            Recording::Ended => {}
        }
    }

    pub fn tick(&mut self, metrics: &mut Metrics) {
        let Recording::Open(journal) = &mut self.recording else { return };
        journal.flush(false).iter().for_each(|warning| terminal::to_stderr(warning));
        let is_due = journal.may_have_news()
            || self.stalled_ranks > 0
            || self.diagnosed.elapsed() >= BETWEEN_DIAGNOSES;
        if is_due && journal.is_up_to_date() {
            let model = Model::of([&journal.capture()]);
            self.findings = of_training(&model, rules::diagnose(&model));
            self.diagnosed = Instant::now();
            self.stalled_ranks = stalled_ranks(&model, &self.findings);
            self.announce(model.hosts.len() > 1, metrics);
        }
    }

    fn announce(&mut self, several_hosts: bool, metrics: &mut Metrics) {
        for finding in &self.findings {
            if self.announced.insert(finding.identity()) {
                metrics.count(finding);
                self.say(&text::finding(finding, several_hosts));
            }
        }
    }

    fn end(&mut self, archive: &mut Archive) -> Option<Journal> {
        let Recording::Open(mut journal) = std::mem::replace(&mut self.recording, Recording::Ended)
        else {
            return None;
        };
        journal.record(Event { t: now(), body: Body::End });
        journal.flush(true).iter().for_each(|warning| terminal::to_stderr(warning));
        archive.finish(&journal);
        Some(*journal)
    }

    /// Only the recording ends, which shows nothing new about the job.
    pub fn leave(mut self, archive: &mut Archive) {
        self.end(archive);
    }

    pub fn conclude(mut self, archive: &mut Archive, metrics: &mut Metrics) {
        let Some(journal) = self.end(archive) else { return };
        let model = Model::of([&journal.into_capture()]);
        if !model.job_refs().any(|job| model.is_distributed(job)) {
            return self.say("ended; it showed no sign of distributed training");
        }
        let report = Report::from_model(&model);
        self.findings = of_training(&model, report.findings);
        self.announce(report.hosts.len() > 1, metrics);
        let summary = terminal::inert(&report.summary);
        self.say(&format!("ended; {}: {summary}", report.verdict.name()));
    }

    /// Each line names the job, since a log mixes them. A log that fails stops no recording.
    fn say(&self, styled: &str) {
        let lines = styled.lines().map(|line| format!("[{}] {line}\n", self.label));
        let _ = terminal::to_stdout(&String::from_iter(lines));
    }
}

impl Held {
    /// Returns whether the job is now worth a capture.
    fn add(&mut self, event: Event) -> bool {
        let is_worth_it = match &event.body {
            Body::Process(facts) => {
                let is_rank = facts.launcher_rank().is_some() || facts.launcher().is_some();
                self.ranks.remove(&facts.process);
                if is_rank && facts.launch.is_some() {
                    self.ranks.insert(facts.process, facts.started);
                }
                false
            }
            // A pod's probe has its rank's variables too.
            Body::Exit { process, status } if status.succeeded() => {
                self.ranks.remove(process);
                false
            }
            Body::Tick => self.ranks.values().any(|started| *started + SETTLING <= event.t),
            body => matches!(body, Body::Socket { .. } | Body::Lookup(_) | Body::Communicator(_)),
        };
        self.events.add(event);
        is_worth_it
    }
}

/// A server that has only loaded PyTorch must raise no alert about training.
fn of_training(model: &Model, mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.retain(|finding| {
        model.job_refs().any(|job| model[job].name == finding.job && model.is_distributed(job))
    });
    findings
}

/// The living ranks of the jobs in which some rank waits for another now.
fn stalled_ranks(model: &Model, findings: &[Finding]) -> usize {
    let stalls = |finding: &&Finding| {
        finding.passing
            && matches!(finding.code, Code::RankStalled | Code::Deadlock | Code::RankMissing)
    };
    let stalled: HashSet<_> = findings.iter().filter(stalls).map(|finding| &finding.job).collect();
    let jobs = model.job_refs().map(|job| &model[job]).filter(|job| stalled.contains(&job.name));
    jobs.flat_map(|job| &job.ranks).filter(|rank| model[**rank].exit.is_none()).count()
}
