//! A capture as it grows: in its file, and in memory for the live diagnosis.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::writer::WriterThread;
use crate::terminal;
use ranksnoop_capture::{Body, Capture, Change, Digest, Event, Header, HostTime, LaunchId};
use ranksnoop_diagnosis::model::Model;
use ranksnoop_diagnosis::report::{progress, text};
use ranksnoop_diagnosis::rules::{self, Severity};

pub const DEFAULT_MAX_BYTES: u64 = 256 << 20;
/// A tick that is older has been overtaken by another, which is waiting to be read.
const STALE_TICK: Duration = Duration::from_secs(1);
/// Some findings rest on nothing happening for a while. After this much quiet none is pending.
const QUIET: Duration = Duration::from_secs(150);
const BETWEEN_PROGRESS_LINES: Duration = Duration::from_secs(3);

/// Something to print while the job runs.
pub struct News {
    /// Styled.
    pub text: String,
    pub is_error: bool,
    /// Those of the job that it is about.
    pub launches: Vec<LaunchId>,
}

pub struct Journal {
    header: Header,
    digest: Digest,
    has_ended: bool,
    /// While it fails, diagnosis goes on from memory.
    pub writer: WriterThread,
    /// Findings and lines of progress, each with the first launch of its job.
    announced: HashSet<(String, LaunchId)>,
    last_change: Instant,
    last_tick: HostTime,
    next_progress: Instant,
}

impl Journal {
    pub fn start(dir: &Path, host: String, header: Header, max_bytes: u64) -> Result<Self> {
        Ok(Self::new(WriterThread::start(dir, host, header.clone(), max_bytes)?, header))
    }

    pub fn new(writer: WriterThread, header: Header) -> Self {
        Self {
            last_tick: header.t,
            header,
            digest: Digest::default(),
            has_ended: false,
            writer,
            announced: HashSet::new(),
            last_change: Instant::now(),
            next_progress: Instant::now(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.writer.path
    }

    pub fn record(&mut self, event: Event) {
        self.writer.push(event.clone());
        match &event.body {
            Body::Tick => self.last_tick = event.t,
            Body::End => self.has_ended = true,
            // What flows begins no wait. A rank that stops gives a stack.
            Body::Ledger(_)
            | Body::Activity(_)
            | Body::Rdma { .. }
            | Body::Traffic(_)
            | Body::Socket { change: Change::Sample { stall: None, .. }, .. } => {}
            _ => self.last_change = Instant::now(),
        }
        self.digest.add(event);
    }

    /// What has been recorded so far. It does not count as cut off, since nothing of it is missing.
    pub fn capture(&self) -> Capture {
        Capture {
            header: self.header.clone(),
            events: self.digest.events().cloned().collect(),
            cut_off: false,
            damaged: false,
            retired: self.digest.retired(),
        }
    }

    /// The same, for a recording that is over.
    pub fn into_capture(self) -> Capture {
        let (retired, events) = (self.digest.retired(), self.digest.into_events());
        Capture { header: self.header, events, cut_off: !self.has_ended, damaged: false, retired }
    }

    /// Gives a warning, once, if the file cannot be written. With `wait` all is in it on return.
    pub fn flush(&mut self, wait: bool) -> Option<String> {
        let error = self.writer.flush(wait)?;
        let path = self.path().display();
        Some(terminal::warning(&format!(
            "cannot write {path}: {error}. The job and its diagnosis go on"
        )))
    }

    pub fn is_up_to_date(&self) -> bool {
        self.last_tick + STALE_TICK >= ranksnoop_recorder::now()
    }

    /// Whether a diagnosis may find something that the one before did not.
    pub fn may_have_news(&self) -> bool {
        self.last_change.elapsed() < QUIET
    }

    pub fn news_if_due(&mut self) -> Vec<News> {
        if self.is_up_to_date() && self.may_have_news() { self.news() } else { Vec::new() }
    }

    /// The faults that have become known since last time, and how far the ranks have come.
    pub fn news(&mut self) -> Vec<News> {
        let model = Model::of([&self.capture()]);
        let findings = rules::diagnose(&model);
        let mut news = Vec::new();
        for job in &model.job_refs().collect::<Vec<_>>() {
            let launches: Vec<_> =
                model[*job].launches.iter().map(|launch| model[*launch].id).collect();
            let mut tell = |identity, text, is_error| {
                let new =
                    launches.first().is_some_and(|first| self.announced.insert((identity, *first)));
                news.extend(new.then(|| News { text, is_error, launches: launches.clone() }));
                new
            };
            let own = || findings.iter().filter(|finding| finding.job == model[*job].name);
            for finding in own().filter(|finding| finding.is_fault() || finding.passing) {
                tell(
                    finding.identity(),
                    text::finding(finding, model.hosts.len() > 1),
                    finding.severity == Severity::Error,
                );
            }
            if let Some(line) = progress::of(&model, *job)
                && Instant::now() >= self.next_progress
                && !own().any(|finding| finding.is_fault())
                && tell(line.clone(), terminal::notice(&line), false)
            {
                self.next_progress = Instant::now() + BETWEEN_PROGRESS_LINES;
            }
        }
        news
    }
}
