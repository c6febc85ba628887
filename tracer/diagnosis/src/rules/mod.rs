//! One file per finding code. A rule is a pure function of the model.
//!
//! To add one: write its file, with its manual page as the doc comment in `rule!`, and list it in
//! [`CAUSES`] or [`SYMPTOMS`]. Give it a case and a look-alike in `cases`, and one that is planted
//! for real in tests/e2e.

/// Declares the file's rule. The doc comment is what `ranksnoop explain` prints.
macro_rules! rule {
    ($(#[doc = $line:literal])+ $code:ident) => {
        pub const RULE: $crate::rules::Rule =
            $crate::rules::Rule { code: $crate::rules::Code::$code, page: concat!($($line, "\n"),+), check };
    };
}

pub mod addresses;
pub mod between;
pub mod calls;
mod code;
mod collectives;
pub mod dials;
mod finding;
mod limits;
mod members;
mod patience;
mod ports;
mod speed;
pub mod words;

use std::collections::BTreeMap;

pub use self::code::Code;
pub use self::finding::{Confidence, Evidence, Finding, Severity};
use crate::model::{JobRef, Model};

pub struct Rule {
    pub code: Code,
    page: &'static str,
    check: fn(&Model) -> Vec<Finding>,
}

/// Faults that are causes in themselves. Any number of them may be found at once.
const CAUSES: &[Rule] = &[
    between::early_message_lost::RULE,
    between::connection_intercepted::RULE,
    between::stray_connection::RULE,
    between::proxy_variable::RULE,
    between::firewall_blocked::RULE,
    between::connection_cut::RULE,
    between::mtu_black_hole::RULE,
    addresses::loopback_advertised::RULE,
    addresses::unreachable_address::RULE,
    addresses::address_family_mismatch::RULE,
    addresses::name_unresolved::RULE,
    addresses::dns_stall::RULE,
    addresses::no_interface::RULE,
    addresses::stale_address::RULE,
    ports::port_in_use::RULE,
    ports::port_race::RULE,
    ports::port_shared::RULE,
    limits::descriptor_limit::RULE,
    limits::ports_exhausted::RULE,
    members::version_skew::RULE,
    collectives::collective_mismatch::RULE,
    collectives::straggler::RULE,
    speed::network_bound::RULE,
    speed::rdma_fallback::RULE,
    speed::bond_imbalance::RULE,
    speed::wrong_egress::RULE,
];

/// The errors that may lie behind a symptom.
enum Behind {
    Any,
    Only(&'static [Code]),
}

/// Faults that another may lie behind. Each is reported only of a job that nothing above it explains.
const SYMPTOMS: &[(Rule, Behind)] = &[
    (
        limits::accept_queue_overflow::RULE,
        Behind::Only(&[Code::DescriptorLimit, Code::StrayConnection]),
    ),
    (
        members::wrong_server::RULE,
        Behind::Only(&[
            Code::PortInUse,
            Code::PortRace,
            Code::PortShared,
            Code::EarlyMessageLost,
            Code::VersionSkew,
        ]),
    ),
    (members::no_listener::RULE, Behind::Any),
    (
        members::rank_mismatch::RULE,
        Behind::Only(&[Code::PortInUse, Code::PortShared, Code::VersionSkew, Code::WrongServer]),
    ),
    (members::rank_missing::RULE, Behind::Any),
    (collectives::rank_left::RULE, Behind::Any),
    (collectives::deadlock::RULE, Behind::Any),
    (collectives::rank_stalled::RULE, Behind::Any),
    (members::peer_died::RULE, Behind::Any),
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
                && finding.code != Code::PeerDied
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
mod cases;
#[cfg(test)]
mod tests;
