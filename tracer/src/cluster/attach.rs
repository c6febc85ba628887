//! Records on every host until there is a verdict or the time is up.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::fleet::{Fleet, say};
pub use super::host::Roster;
use super::protocol::Mission;
use super::route::Target;
use crate::terminal;
use ranksnoop_capture::{Body, Capture, Event};
use ranksnoop_diagnosis::report::{Report, Verdict, text};
use ranksnoop_diagnosis::rules::{Confidence, Finding, Severity, words};

const USUAL_DURATION: Duration = Duration::from_secs(20);
/// By then each host's sockets have been read more than once, so no finding rests on half of them.
const FIRST_LOOK: Duration = Duration::from_secs(3);
/// Anything short of a proven error needs this long, to tell a stall from a pause.
const LONG_LOOK: Duration = Duration::from_secs(10);
const BETWEEN_DIAGNOSES: Duration = Duration::from_secs(1);

/// Times count from when the last host began to record.
pub fn record(
    targets: Vec<Target>,
    roster: Roster,
    mission: &Mission,
    duration: Option<Duration>,
    dir: &Path,
    max_bytes: u64,
) -> Result<Report> {
    let mut fleet = Fleet::new(targets, roster, mission, dir, max_bytes)?;
    let (mut next_diagnosis, mut announced, mut began) = (Instant::now(), HashSet::new(), None);
    while fleet.step(if began.is_some() { "recording" } else { "starting" }) {
        let Some(since) = fleet.ready_since() else { continue };
        if began.is_none() {
            say(&opening(&fleet, duration));
        }
        began = began.max(Some(since));
        let watched = began.unwrap_or(since).elapsed();
        if watched >= duration.unwrap_or(USUAL_DURATION) {
            break;
        }
        let started = Instant::now();
        if watched < FIRST_LOOK || started < next_diagnosis {
            continue;
        }
        match duration {
            Some(_) => announce(&Report::of(&captures(&fleet)), &mut announced),
            None if has_verdict(&fleet, watched) => break,
            None => {}
        }
        // A diagnosis of many hosts must leave the processor to their streams.
        next_diagnosis = Instant::now() + BETWEEN_DIAGNOSES.max(2 * started.elapsed());
    }
    Ok(fleet.finish(|_| ()))
}

fn opening(fleet: &Fleet, duration: Option<Duration>) -> String {
    let until = match duration {
        Some(duration) => format!("for {}", words::duration(duration)),
        None => format!("until there is a verdict, or for {}", words::duration(USUAL_DURATION)),
    };
    let counts = fleet.hosts().filter_map(|host| host.state().processes);
    let processes = counts.fold(0, usize::saturating_add);
    let noun = if processes == 1 { "process" } else { "processes" };
    let (ready, all) = (fleet.ready(), words::count(fleet.members.len(), "host"));
    format!("attached to {processes} {noun} on {ready} of {all}; recording {until}")
}

fn captures(fleet: &Fleet) -> Vec<Capture> {
    fleet.hosts().filter_map(|host| Some(host.state().journal.as_ref()?.capture())).collect()
}

fn has_verdict(fleet: &Fleet, watched: Duration) -> bool {
    let mut captures = captures(fleet);
    if watched < LONG_LOOK {
        let is_proven = |finding: &Finding| {
            (finding.severity, finding.confidence) == (Severity::Error, Confidence::Proven)
        };
        return Report::of(&captures).findings.iter().any(is_proven);
    }
    // A wait is graded by how the recording ends, so this is the report that stopping would give.
    for capture in &mut captures {
        let last = capture.events.iter().map(|event| event.t).max();
        capture.events.extend(last.map(|t| Event { t, body: Body::End }));
    }
    let report = Report::of(&captures);
    match report.verdict {
        Verdict::Faults => report.findings.iter().any(|one| one.severity == Severity::Error),
        Verdict::Clean => fleet.pending().next().is_none(),
        Verdict::Inconclusive => false,
    }
}

fn announce(report: &Report, announced: &mut HashSet<(String, String)>) {
    for finding in report.findings.iter().filter(|finding| finding.is_fault() || finding.passing) {
        if announced.insert((finding.job.clone(), finding.identity())) {
            terminal::to_stderr(&text::finding(finding, true));
        }
    }
}
