//! One file per finding code. A rule is a pure function of the model.
//!
//! To add one: write its file, with its manual page as the doc comment in `rule!`, and list it in
//! [`CAUSES`] or [`SYMPTOMS`]. Give it a case that fires and a healthy look-alike that does not.

/// Declares the file's rule. The doc comment is what `ranksnoop explain` prints.
macro_rules! rule {
    ($(#[doc = $line:literal])+ $code:literal) => {
        pub const RULE: super::Rule = super::Rule { code: $code, page: concat!($($line, "\n"),+), check };
    };
}

mod accept_queue_overflow;
mod address_family_mismatch;
mod bind_advice;
mod bind_conflict;
mod bond_imbalance;
mod connection_cut;
mod connection_intercepted;
mod descriptor_limit;
pub mod dials;
mod dns_stall;
mod early_message_lost;
mod finding;
mod firewall_blocked;
mod firewall_match;
pub mod interface_advice;
mod loopback_advertised;
mod loopback_adverts;
mod loopback_cause;
mod loopback_listeners;
mod loopback_refusals;
mod missing_nodes;
mod mtu_black_hole;
mod name_unresolved;
mod network_bound;
mod no_listener;
mod patience;
mod peer_died;
mod port_in_use;
mod port_race;
mod port_shared;
mod ports_exhausted;
mod proxy_variable;
mod rank_mismatch;
mod rank_missing;
mod rdma_fallback;
pub mod relay;
pub mod relay_advice;
mod stalls;
mod stray_connection;
mod unreachable_address;
mod version_skew;
pub mod words;
mod wrong_egress;
mod wrong_server;

use std::collections::BTreeMap;

pub use self::finding::{Confidence, Evidence, Finding, Severity};
use crate::model::{JobRef, Model};

pub struct Rule {
    pub code: &'static str,
    page: &'static str,
    check: fn(&Model) -> Vec<Finding>,
}

/// Faults that are causes in themselves. Any number of them may be found at once.
const CAUSES: &[Rule] = &[
    early_message_lost::RULE,
    connection_intercepted::RULE,
    stray_connection::RULE,
    proxy_variable::RULE,
    firewall_blocked::RULE,
    connection_cut::RULE,
    mtu_black_hole::RULE,
    loopback_advertised::RULE,
    unreachable_address::RULE,
    address_family_mismatch::RULE,
    name_unresolved::RULE,
    dns_stall::RULE,
    port_in_use::RULE,
    port_race::RULE,
    port_shared::RULE,
    descriptor_limit::RULE,
    ports_exhausted::RULE,
    version_skew::RULE,
    network_bound::RULE,
    rdma_fallback::RULE,
    bond_imbalance::RULE,
    wrong_egress::RULE,
];

/// The errors that may lie behind a symptom.
enum Behind {
    Any,
    Only(&'static [&'static str]),
}

/// Faults that another may lie behind. Each is reported only of a job that nothing above it explains.
const SYMPTOMS: &[(Rule, Behind)] = &[
    (accept_queue_overflow::RULE, Behind::Only(&["descriptor-limit", "stray-connection"])),
    (
        wrong_server::RULE,
        Behind::Only(&["port-in-use", "port-race", "port-shared", "early-message-lost"]),
    ),
    (no_listener::RULE, Behind::Any),
    (
        rank_mismatch::RULE,
        Behind::Only(&["port-in-use", "port-shared", "version-skew", "wrong-server"]),
    ),
    (rank_missing::RULE, Behind::Any),
    (peer_died::RULE, Behind::Any),
];

pub fn all() -> impl Iterator<Item = &'static Rule> {
    CAUSES.iter().chain(SYMPTOMS.iter().map(|(rule, _)| rule))
}

impl Rule {
    /// The manual page, in Markdown. Its first line is a summary.
    pub fn page(&self) -> String {
        self.page
            .lines()
            .map(|line| line.strip_prefix(' ').unwrap_or(line).to_owned() + "\n")
            .collect()
    }

    pub fn summary(&self) -> &str {
        self.page.lines().next().unwrap_or_default().trim()
    }
}

/// All findings, first cause first and notes last.
pub fn diagnose(model: &Model) -> Vec<Finding> {
    let apply = |rule: &'static Rule| {
        (rule.check)(model).into_iter().map(|finding| Finding { code: rule.code, ..finding })
    };
    let mut findings: Vec<_> = CAUSES.iter().flat_map(apply).collect();
    for (rule, behind) in SYMPTOMS {
        let may_cause = |earlier: &&Finding| match behind {
            Behind::Any => true,
            Behind::Only(codes) => codes.contains(&earlier.code),
        };
        let explained = |symptom: &Finding| {
            findings.iter().filter(may_cause).any(|earlier| explains(model, earlier, symptom))
        };
        let unexplained: Vec<_> = apply(rule).filter(|symptom| !explained(symptom)).collect();
        findings.extend(unexplained);
    }
    findings.sort_by_key(|finding| (finding.severity, finding.at));
    for job in model.job_refs() {
        let first = findings
            .iter_mut()
            .find(|finding| finding.job == model[job].name && finding.severity == Severity::Error);
        if let Some(first) = first {
            first.consequences.extend(casualties(model, job, first));
        }
        // Every fault but a death rests on the job not having got over it, which a gap could hide.
        let hosts = || model[job].launches.iter().map(|launch| &model[model[*launch].host]);
        for finding in findings.iter_mut().filter(|finding| finding.job == model[job].name) {
            if finding.is_fault()
                && finding.code != peer_died::RULE.code
                && hosts().any(|host| host.has_gap_since(finding.at))
            {
                finding.confidence = Confidence::Likely;
            }
        }
    }
    findings
}

/// A fault can keep a job's launches from ever meeting, so one on any of its hosts counts too,
/// unless the two jobs were told different ports.
fn explains(model: &Model, earlier: &Finding, symptom: &Finding) -> bool {
    let job = |finding: &Finding| model.job_refs().find(|job| model[*job].name == finding.job);
    let Some((own, other)) =
        job(symptom).zip(job(earlier)).filter(|_| earlier.severity == Severity::Error)
    else {
        return false;
    };
    let hosts = model[own].launches.iter().map(|launch| &model[model[*launch].host].name);
    own == other
        || model.meeting_port(own).zip(model.meeting_port(other)).is_none_or(|(a, b)| a == b)
            && hosts.chain(&symptom.hosts).any(|host| earlier.hosts.contains(host))
}

/// Groups a rule's cases by job, since a thousand ranks with one fault are one finding.
fn by_job<T>(
    cases: impl IntoIterator<Item = (JobRef, T)>,
) -> impl Iterator<Item = (JobRef, Vec<T>)> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    cases.into_iter().for_each(|(job, case)| groups.entry(job).or_default().push(case));
    groups.into_iter()
}

/// The ranks that failed by themselves after the first cause.
fn casualties(model: &Model, job: JobRef, cause: &Finding) -> Vec<String> {
    let mut by_fate: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for process in &model[job].ranks {
        if let (Some(member), Some(ending)) = (&model[*process].member, model.ending_of(*process))
            && ending.is_failure()
            && ending.at > cause.at
        {
            by_fate.entry(ending.to_string()).or_default().push(member.rank);
        }
    }
    by_fate.into_iter().map(|(fate, ranks)| format!("{} {fate}", words::ranks(ranks))).collect()
}

#[cfg(test)]
mod tests;
