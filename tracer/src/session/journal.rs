//! A capture as it grows: in its file, and in memory for the live diagnosis.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::writer::WriterThread;
use crate::terminal;
use ranksnoop_capture::{
    Body, Capture, Change, Event, Header, LaunchId, LossStage, Netns, SocketId, Thinning,
};
use ranksnoop_diagnosis::model::Model;
use ranksnoop_diagnosis::report::{progress, text};
use ranksnoop_diagnosis::rules::{self, Severity};

pub const DEFAULT_MAX_BYTES: u64 = 256 << 20;
const MOST_EVENTS_IN_MEMORY: u64 = 160_000;
const LARGEST_BATCH: usize = 4096;
/// Diagnosis waits this many times its own duration between runs, to stay out of the job's way.
const REST_FACTOR: u32 = 20;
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

/// A periodic reading. Memory holds only the latest of each, and the file holds them all.
#[derive(PartialEq, Eq, Hash)]
enum Reading {
    Counters(SocketId),
    Traffic(Netns, IpAddr, IpAddr),
}

pub struct Journal {
    pub capture: Capture,
    pub path: PathBuf,
    /// `None` after a failed write. Diagnosis goes on from memory.
    writer: Option<WriterThread>,
    unwritten: Vec<Event>,
    failure: Option<String>,
    thinning: Thinning,
    readings: HashMap<Reading, usize>,
    /// Findings and lines of progress, each with the first launch of its job.
    announced: HashSet<(String, LaunchId)>,
    last_change: Instant,
    next_diagnosis: Instant,
    next_progress: Instant,
}

impl Journal {
    pub fn start(dir: &Path, host: String, header: Header, max_bytes: u64) -> Result<Self> {
        let (writer, path) = WriterThread::start(dir, host, header.clone(), max_bytes)?;
        Ok(Self {
            capture: Capture { header, events: Vec::new(), cut_off: false, damaged: false },
            path,
            writer: Some(writer),
            unwritten: Vec::new(),
            failure: None,
            thinning: Thinning::new(MOST_EVENTS_IN_MEMORY, LossStage::LiveDiagnosis),
            readings: HashMap::new(),
            announced: HashSet::new(),
            last_change: Instant::now(),
            next_diagnosis: Instant::now(),
            next_progress: Instant::now(),
        })
    }

    pub fn record(&mut self, event: Event) {
        self.unwritten.push(event.clone());
        if self.unwritten.len() >= LARGEST_BATCH {
            self.write(false);
        }
        let events = &mut self.capture.events;
        let reading = match &event.body {
            Body::Socket { socket, change: Change::Sample { .. } } => {
                Some(Reading::Counters(*socket))
            }
            Body::Traffic(traffic) => {
                Some(Reading::Traffic(traffic.netns, traffic.from, traffic.to))
            }
            _ => None,
        };
        let earlier = match reading {
            _ if event.body == Body::Tick => {
                events.last_mut().filter(|last| last.body == Body::Tick)
            }
            Some(reading) => {
                let index = *self.readings.entry(reading).or_insert(events.len());
                events.get_mut(index)
            }
            None => None,
        };
        // The readings from before a stop show whether the job was still moving.
        if matches!(event.body, Body::Timeout { .. } | Body::Stop { .. }) {
            self.readings.clear();
        }
        if event.body != Body::Tick {
            self.last_change = Instant::now();
        }
        if let Some(earlier) = earlier {
            *earlier = event;
            return;
        }
        self.thinning.note(&event);
        events.push(event);
        if let Some(cut) = self.thinning.cut(events.len() as u64) {
            events.splice(cut.head as usize..cut.tail as usize, cut.bridge);
            self.readings.clear();
        }
    }

    /// Gives a warning, once, if the file cannot be written. With `wait` all is in it on return.
    pub fn flush(&mut self, wait: bool) -> Option<String> {
        self.write(wait);
        self.failure.take()
    }

    fn write(&mut self, wait: bool) {
        let batch = std::mem::take(&mut self.unwritten);
        if let Some(Err(error)) = self.writer.as_mut().map(|writer| writer.write(batch, wait)) {
            let warning = format!(
                "cannot write {}: {error}. The job and its diagnosis go on",
                self.path.display()
            );
            (self.writer, self.failure) = (None, Some(terminal::warning(&warning)));
        }
    }

    /// As [`Self::news`], but only as often as it is cheap and may find something.
    pub fn news_if_due(&mut self) -> Vec<News> {
        let started = Instant::now();
        if started < self.next_diagnosis || self.last_change.elapsed() >= QUIET {
            return Vec::new();
        }
        let news = self.news();
        self.next_diagnosis = started + started.elapsed() * REST_FACTOR;
        news
    }

    /// The faults that have become known since last time, and how far the ranks have come.
    pub fn news(&mut self) -> Vec<News> {
        let model = Model::of([&self.capture]);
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
