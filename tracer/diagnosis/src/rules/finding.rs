//! What a rule says: what happened, the evidence, and help that can be pasted.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::Serialize;

use super::Code;
use crate::model::{Advert, HostRef, JobRef, Model, Moment, ProcessRef, Socket};
use ranksnoop_capture::{Pid, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Severity {
    Error,
    Warning,
    /// True of a working job.
    Note,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Note => "note",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Confidence {
    Proven,
    Likely,
}

impl Confidence {
    pub fn proven_if(condition: bool) -> Self {
        if condition { Self::Proven } else { Self::Likely }
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Finding {
    /// Filled in from the rule's table.
    #[schemars(with = "String")]
    pub code: Code,
    pub severity: Severity,
    pub confidence: Confidence,
    pub job: String,
    pub summary: String,
    /// Where the fix belongs.
    pub hosts: Vec<String>,
    pub evidence: Vec<Evidence>,
    pub cause: Option<String>,
    pub fix: String,
    /// What followed from it.
    pub consequences: Vec<String>,
    /// What would turn `likely` into `proven`.
    pub to_confirm: Option<String>,
    /// The ranks that it holds responsible.
    #[serde(skip)]
    pub ranks: BTreeSet<Rank>,
    /// It may clear by itself, so even as a note it is worth saying while the job runs.
    #[serde(skip)]
    pub passing: bool,
    /// When the cause took effect.
    #[serde(skip)]
    pub at: Moment,
}

impl Finding {
    pub fn new(
        model: &Model,
        job: JobRef,
        at: Moment,
        severity: Severity,
        summary: String,
    ) -> Self {
        Self {
            code: Code::default(),
            severity,
            confidence: Confidence::Proven,
            job: model[job].name.clone(),
            summary,
            hosts: Vec::new(),
            evidence: Vec::new(),
            cause: None,
            fix: String::new(),
            consequences: Vec::new(),
            to_confirm: None,
            ranks: BTreeSet::new(),
            passing: false,
            at,
        }
    }

    /// Adds to the evidence what the socket's owner did.
    pub fn cite(
        &mut self,
        model: &Model,
        at: Moment,
        socket: &Socket,
        action: impl std::fmt::Display,
    ) {
        self.evidence.push(Evidence::by_owner(model, at, socket, action));
    }

    /// Adds to the evidence what a process did.
    pub fn cite_process(
        &mut self,
        model: &Model,
        at: Moment,
        process: ProcessRef,
        action: impl std::fmt::Display,
    ) {
        let text = format!("{} {action}", super::words::who(model, Some(process)));
        self.evidence.push(Evidence::new(model, at, model[process].host, Some(process), text));
    }

    pub fn sort_evidence(&mut self) {
        self.evidence.sort_by(|a, b| a.time.total_cmp(&b.time));
    }

    /// Says where the fix belongs.
    pub fn blame(&mut self, model: &Model, hosts: impl IntoIterator<Item = HostRef>) {
        let names: BTreeSet<_> = hosts.into_iter().map(|host| model[host].name.clone()).collect();
        self.hosts = names.into_iter().collect();
    }

    pub fn is_fault(&self) -> bool {
        self.severity != Severity::Note
    }

    /// Stays the same while a finding only gains evidence.
    pub fn identity(&self) -> String {
        let first = self.ranks.first().filter(|_| self.ranks.len() == 1);
        format!("{} {:?} {:?} {first:?}", self.code, self.severity, self.hosts)
    }
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Evidence {
    /// Seconds since the first launch; negative for what came before it.
    pub time: f64,
    pub host: String,
    pub pid: Option<Pid>,
    pub text: String,
}

impl Evidence {
    pub fn new(
        model: &Model,
        at: Moment,
        host: HostRef,
        process: Option<ProcessRef>,
        text: String,
    ) -> Self {
        let pid = process.map(|process| model[process].facts.pid);
        Self { time: at.seconds(), host: model[host].name.clone(), pid, text }
    }

    /// A rank's announcement of itself.
    pub fn of_arrival(model: &Model, advert: &Advert) -> Self {
        let number = |number: Option<u32>| number.map_or("?".into(), |number| number.to_string());
        let claim = format!(
            "rank {} of {}",
            number(advert.rank.map(|rank| rank.0)),
            number(advert.world_size)
        );
        let action = match advert.publisher {
            Some(_) => format!("announced itself to {} as {claim}", advert.library),
            None => format!(
                "heard a process on {} announce itself as {claim}",
                super::words::origin(model, advert)
            ),
        };
        Self::by_owner(model, advert.at, &model[advert.seen_on], action)
    }

    /// `action` completes a sentence whose subject is the socket's owner.
    pub fn by_owner(
        model: &Model,
        at: Moment,
        socket: &Socket,
        action: impl std::fmt::Display,
    ) -> Self {
        let text = format!("{} {action}", super::words::who(model, socket.owner));
        Self::new(model, at, socket.host, socket.owner, text)
    }
}
