//! An audit's verdict: each check with its rate, who is responsible, and what to ask for.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::baseline::{Baseline, Difference};
use super::checks::{CHECKS, Check};
use super::inventory::{self, Item};
use super::{Measured, Trial};
use crate::capture::Pid;
use crate::model::{Model, Socket};
use crate::record::{host, preflight};
use crate::report::section::Section;
use crate::report::{Report, Verdict};
use crate::rules::{relay, relay_advice, words};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Fail,
    /// There was no address to try it on.
    Skipped,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "FAIL",
            Self::Skipped => "skipped",
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct CheckResult {
    pub id: &'static str,
    behaviour: &'static str,
    critical: bool,
    pub result: Outcome,
    pub attempts: usize,
    pub failures: usize,
    /// The process in the path of the failed attempts.
    culprit: Option<String>,
    culprit_pid: Option<Pid>,
    /// The most common way in which it failed.
    problem: Option<String>,
    /// The median on the slowest path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub added_delay_ms: Option<f64>,
    paths: Vec<PathResult>,
}

#[derive(Serialize, JsonSchema)]
struct PathResult {
    path: String,
    attempts: usize,
    failures: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct Results {
    host: String,
    kernel: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    time: jiff::Timestamp,
    checks: Vec<CheckResult>,
    /// The narrowest changes that would make the failed checks pass.
    exclusions: Vec<String>,
    inventory: Vec<Item>,
    skipped: Vec<String>,
    unfinished: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline: Option<Vec<Difference>>,
}

/// The relay's socket on each attempt that went through one, by the attempt's address.
type Relays<'a> = HashMap<SocketAddr, &'a Socket>;

impl Results {
    pub fn new(measured: Measured, model: &Model, baseline: Option<&Baseline>) -> Self {
        let mut relays = Relays::new();
        for passage in &model.passages {
            let address = passage
                .client
                .and_then(|client| model[client].target())
                .or(passage.server.map(|server| model[server].local));
            if let Some((address, inbound)) = address.zip(relay::culprit(model, passage, None)) {
                relays.insert(address, inbound);
            }
        }
        let of_check = |check: &'static Check| {
            measured.trials.iter().filter(move |trial| trial.check.id == check.id)
        };
        let checks: Vec<_> = CHECKS
            .iter()
            .map(|check| summarise(check, &of_check(check).collect::<Vec<_>>(), model, &relays))
            .collect();
        let facts = model.hosts.first().and_then(|host| host.facts.as_ref());
        let inventory = inventory::take(facts);
        let mut skipped = measured.skipped.clone();
        skipped.extend(match facts {
            None => Some("firewall rules and BPF programs, which take root to list".into()),
            Some(facts) => facts
                .firewall
                .is_none()
                .then(|| "firewall rules, which take nft or iptables-save to list".into()),
        });
        Self {
            host: host::name(),
            kernel: preflight::kernel_release(),
            time: jiff::Timestamp::now(),
            exclusions: exclusions(&measured.trials, model, &relays),
            baseline: baseline.map(|baseline| baseline.compare(&checks, &inventory)),
            checks,
            inventory,
            skipped,
            unfinished: measured.unfinished,
        }
    }

    /// The checks decide the verdict. That no training traffic was seen means nothing here.
    pub fn judge(&self, report: &mut Report) {
        // Thousands of test connections would bury the result. The capture has them.
        report.connections.clear();
        report.failed_connections.clear();
        let failed: Vec<_> =
            self.checks.iter().filter(|check| check.result == Outcome::Fail).collect();
        let tally = format!("{} of {} checks failed", failed.len(), self.checks.len());
        (report.verdict, report.summary) = match &self.unfinished {
            _ if failed.iter().any(|check| check.critical) => {
                (Verdict::Faults, format!("training can hang or go wrong on this host: {tally}"))
            }
            _ if !failed.is_empty() => (
                Verdict::Faults,
                format!("training should start, since no byte was lost or altered, but {tally}"),
            ),
            _ if report.verdict == Verdict::Faults => return,
            Some(reason) => (
                Verdict::Inconclusive,
                format!("the checks between hosts did not finish: {reason}"),
            ),
            None if self.checks.iter().any(|check| check.result == Outcome::Skipped) => {
                (Verdict::Inconclusive, "no interface is up, so nothing could be checked".into())
            }
            None if report.lost_events != Some(0) || report.partial => {
                (Verdict::Inconclusive, "all checks passed, but they were not fully traced".into())
            }
            None => (
                Verdict::Clean,
                format!(
                    "all {} checks passed: nothing here stands in the way of a job's TCP start-up",
                    self.checks.len()
                ),
            ),
        };
    }

    pub fn sections(&self) -> Vec<Section> {
        let mut checks = Section::new(format!(
            "Audit of {}, Linux {}, {}",
            self.host,
            self.kernel,
            self.time.strftime("%F %R UTC")
        ));
        let paths =
            self.checks.iter().take(1).flat_map(|check| &check.paths).map(|path| path.path.clone());
        checks.before.push(format!("paths: {}", words::list(paths)));
        checks.before.extend(self.skipped.iter().map(|what| format!("not examined: {what}")));
        checks.before.extend(
            self.unfinished.iter().map(|reason| format!("not finished between hosts: {reason}")),
        );
        checks.columns = vec!["check", "result", "failed", "responsible"];
        for check in &self.checks {
            let rate = format!(
                "{} of {} ({:.1}%)",
                check.failures,
                check.attempts,
                100.0 * check.failures as f64 / check.attempts.max(1) as f64
            );
            let rate = check.added_delay_ms.map_or(rate, |delay| format!("{delay:.2} ms added"));
            checks.rows.push(vec![
                check.id.into(),
                check.result.name().into(),
                rate,
                check.culprit.clone().unwrap_or_default(),
            ]);
        }
        let mut failures = Section::new("What failed");
        for (check, problem) in
            self.checks.iter().filter_map(|check| Some((check, check.problem.as_ref()?)))
        {
            let paths =
                check.paths.iter().filter(|path| path.failures > 0).map(|path| path.path.clone());
            failures.before.push(format!(
                "{} on {}: {problem}. Expected: {}",
                check.id,
                words::list(paths),
                check.behaviour
            ));
        }
        let ask = Section { before: self.exclusions.clone(), ..Section::new("What to ask for") };
        let mut present = Section::new("What can sit in the path (presence alone fails nothing)");
        let describe = |item: &Item| {
            format!(
                "{}: {}{}",
                item.kind,
                item.name,
                item.detail.as_ref().map_or(String::new(), |detail| format!(" ({detail})"))
            )
        };
        present.before = self.inventory.iter().map(describe).collect();
        present.before.extend(self.inventory.is_empty().then(|| "nothing was found".into()));
        let since = self.baseline.as_ref().map(|differences| Section {
            before: differences.is_empty().then(|| "nothing changed".into()).into_iter().collect(),
            columns: vec!["what", "change", "before", "now"],
            rows: differences
                .iter()
                .map(|one| {
                    vec![one.id.clone(), one.change.into(), one.before.clone(), one.after.clone()]
                })
                .collect(),
            ..Section::new("Compared with the baseline")
        });
        [checks, failures, ask, present]
            .into_iter()
            .filter(|section| !section.before.is_empty())
            .chain(since)
            .collect()
    }
}

fn most_common<T: Ord>(items: impl Iterator<Item = T>) -> Option<T> {
    let mut counts = std::collections::BTreeMap::new();
    items.for_each(|item| *counts.entry(item).or_insert(0usize) += 1);
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(item, _)| item)
}

/// The relays' sockets on the trial's failed attempts.
fn blamed<'a>(trial: &'a Trial, relays: &'a Relays<'a>) -> impl Iterator<Item = &'a Socket> {
    let failed = trial.tally.attempts.iter().filter(|(_, problem)| problem.is_some());
    failed.filter_map(|(address, _)| relays.get(address).copied())
}

fn summarise(
    check: &'static Check,
    trials: &[&Trial],
    model: &Model,
    relays: &Relays,
) -> CheckResult {
    let path = |trial: &&Trial| PathResult {
        path: trial.path.clone(),
        attempts: trial.tally.attempts.len(),
        failures: trial.tally.failures(),
    };
    let paths: Vec<_> = trials.iter().map(path).collect();
    let (attempts, failures) = (
        paths.iter().map(|path| path.attempts).sum(),
        paths.iter().map(|path| path.failures).sum(),
    );
    let culprit = most_common(
        trials.iter().flat_map(|trial| blamed(trial, relays)).filter_map(|socket| socket.owner),
    );
    let problems = trials
        .iter()
        .flat_map(|trial| &trial.tally.attempts)
        .filter_map(|(_, problem)| problem.clone());
    CheckResult {
        id: check.id,
        behaviour: check.behaviour,
        critical: check.critical,
        result: match (attempts, failures) {
            (0, _) => Outcome::Skipped,
            (_, 0) => Outcome::Pass,
            _ => Outcome::Fail,
        },
        attempts,
        failures,
        culprit: culprit.map(|process| words::who(model, Some(process))),
        culprit_pid: culprit.map(|process| model[process].facts.pid),
        problem: most_common(problems),
        added_delay_ms: trials
            .iter()
            .filter_map(|trial| trial.tally.added_delay)
            .max()
            .map(|delay| delay.as_secs_f64() * 1e3),
        paths,
    }
}

fn exclusions(trials: &[Trial], model: &Model, relays: &Relays) -> Vec<String> {
    let mut by_relay = std::collections::BTreeMap::new();
    let mut unexplained = BTreeSet::new();
    for trial in trials.iter().filter(|trial| trial.tally.failures() > 0) {
        match blamed(trial, relays).find_map(|socket| Some((socket, &model[socket.owner?]))) {
            Some((socket, process)) => {
                let entry = by_relay.entry(words::program(process)).or_insert((
                    socket,
                    process,
                    BTreeSet::new(),
                ));
                entry.2.insert(trial.tally.attempts[0].0.ip().to_string());
            }
            None => unexplained.extend([trial.path.clone()]),
        }
    }
    let mut asks = Vec::new();
    for (name, (socket, process, addresses)) in by_relay {
        let product = inventory::product_of(&process.facts.name)
            .map_or(String::new(), |product| format!(" ({product})"));
        asks.push(format!(
            "in {name}{product}, exclude TCP to {} and to the other training hosts from traffic filtering, or exclude the training \
             program. All other protection can stay on. How it gets in the path: {}",
            words::list(addresses),
            relay_advice::mechanism(model, socket)
        ));
    }
    if !unexplained.is_empty() {
        asks.push(format!(
            "no process on this host was seen in the path of {}. Read the other host's audit, if there is one, and ask that TCP on \
             these paths pass any firewall and the items below untouched",
            words::list(unexplained)
        ));
    }
    asks
}
