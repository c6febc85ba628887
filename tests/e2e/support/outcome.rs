//! What `ranksnoop report` says, and the assertions that tests make of it.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::scores::{self, Planted};
use super::{Program, RANKSNOOP};

pub struct Outcome {
    pub json: Value,
    pub text: String,
    /// The captures of a whole scenario, until it has been scored.
    pub(super) scenario: Cell<Option<PathBuf>>,
}

impl Outcome {
    pub fn new(json: Value, text: String) -> Self {
        Self { json, text, scenario: Cell::new(None) }
    }

    /// Comes before an assertion, so that a failure is counted too.
    fn score(&self, planted: Planted) {
        self.scenario.take().iter().for_each(|folder| scores::note(folder, planted, &self.json));
    }

    /// A path may be an option of `report` too.
    pub fn of(paths: &[PathBuf]) -> Self {
        let report = |format| {
            Command::new(RANKSNOOP)
                .args(["report", "--format", format])
                .args(paths)
                .output()
                .unwrap()
        };
        let output = report("json");
        let json: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
        assert_eq!(output.status.code(), status_of(&json));
        let text = String::from_utf8(report("text").stdout).unwrap();
        println!("{text}");
        // Every scenario is also a test that redaction keeps its findings.
        let redacted = Command::new(RANKSNOOP).args(["report", "--redact"]).args(paths).output();
        let redacted = redacted.unwrap();
        let complaint = String::from_utf8_lossy(&redacted.stderr);
        assert!(
            matches!(redacted.status.code(), Some(0 | 1 | 3))
                && !complaint.contains("redaction changed"),
            "{}{complaint}",
            String::from_utf8_lossy(&redacted.stdout)
        );
        Self::new(json, text)
    }

    /// From a command that prints JSON, with the exit status that goes with its verdict.
    pub fn printed_by(running: &mut super::Running) -> Self {
        let (status, text) = (running.status(), running.output());
        println!("{text}");
        let start = if text.starts_with("{\n") { 0 } else { text.find("\n{\n").unwrap() };
        let json: Value = serde_json::from_str(&text[start..]).unwrap();
        assert_eq!(Some(status), status_of(&json));
        Self::new(json, text)
    }

    /// Each value of one field in one of the report's lists.
    pub fn column(&self, list: &str, field: &str) -> Vec<String> {
        let cell =
            |row: &Value| row[field].as_str().map_or_else(|| row[field].to_string(), str::to_owned);
        self.json[list].as_array().unwrap().iter().map(cell).collect()
    }

    pub fn protocols(&self) -> BTreeSet<String> {
        self.column("connections", "protocol").into_iter().collect()
    }

    /// `error[port-race]` and so on, in order.
    pub fn findings(&self) -> Vec<String> {
        let pairs =
            self.column("findings", "severity").into_iter().zip(self.column("findings", "code"));
        pairs.map(|(severity, code)| format!("{severity}[{code}]")).collect()
    }

    /// Clean, with nothing at all to say.
    #[track_caller]
    pub fn is_clean(&self) -> &Self {
        self.is_quiet();
        assert_eq!(self.json["verdict"], "clean");
        self
    }

    /// Of some hosts of a job of this size, whose ranks there have succeeded.
    #[track_caller]
    pub fn lacks_ranks_of(&self, size: usize) -> &Self {
        assert_eq!(self.is_quiet().json["verdict"], "inconclusive");
        self.says(&[&format!(" of {size} ranks w"), "seen to succeed"])
    }

    /// Clean, with these notes and no other.
    #[track_caller]
    pub fn notes(&self, codes: &[&str]) -> &Self {
        self.score(Planted { codes, ..Planted::default() });
        assert_eq!(
            self.findings(),
            Vec::from_iter(codes.iter().map(|code| format!("note[{code}]")))
        );
        assert_eq!(self.json["verdict"], "clean");
        self
    }

    #[track_caller]
    pub fn is_quiet(&self) -> &Self {
        self.score(Planted::default());
        assert_eq!(self.findings(), [""; 0]);
        self
    }

    /// The one fault is this error, and its fix belongs on these hosts.
    #[track_caller]
    pub fn names(&self, code: &str, hosts: &[&str]) -> &Self {
        self.score(Planted { codes: &[code], hosts: Some(hosts), ranks: None });
        self.names_all(&[code]).blames("error", hosts)
    }

    /// As [`Self::names`], and its summary is about these ranks.
    #[track_caller]
    pub fn names_ranks(&self, code: &str, hosts: &[&str], ranks: &str) -> &Self {
        self.score(Planted { codes: &[code], hosts: Some(hosts), ranks: Some(ranks) });
        let summary = self.names(code, hosts).json["findings"][0]["summary"].as_str().unwrap();
        assert!(scores::ranks_in(summary) == Some(ranks) && !summary.contains("candidates"));
        self
    }

    /// This fault was planted and is known to go unnamed. It counts as a miss, and must never
    /// become `clean` or a wrong name.
    #[track_caller]
    pub fn misses(&self, code: &str) -> &Self {
        self.score(Planted { codes: &[code], ..Planted::default() });
        assert_eq!(self.json["verdict"], "inconclusive");
        self
    }

    /// As [`Self::names`], for a warning.
    #[track_caller]
    pub fn warns(&self, code: &str, hosts: &[&str]) -> &Self {
        self.score(Planted { codes: &[code], hosts: Some(hosts), ranks: None });
        self.names_all(&[code]).blames("warning", hosts)
    }

    /// The faults are these, given in the order of the alphabet.
    #[track_caller]
    pub fn names_all(&self, codes: &[&str]) -> &Self {
        self.score(Planted { codes, ..Planted::default() });
        let mut faults = self.column("findings", "code");
        faults.truncate(
            self.findings().iter().filter(|finding| !finding.starts_with("note")).count(),
        );
        faults.sort();
        assert_eq!(faults, codes);
        self
    }

    #[track_caller]
    fn blames(&self, severity: &str, hosts: &[&str]) -> &Self {
        assert_eq!(self.json["findings"][0]["severity"], severity);
        assert_eq!(self.json["findings"][0]["hosts"], serde_json::json!(hosts));
        self
    }

    #[track_caller]
    pub fn is(&self, confidence: &str) -> &Self {
        assert_eq!(self.json["findings"][0]["confidence"], confidence);
        self
    }

    #[track_caller]
    pub fn says(&self, phrases: &[&str]) -> &Self {
        for phrase in phrases {
            assert!(self.text.contains(phrase), "the report does not say {phrase:?}");
        }
        self
    }

    #[track_caller]
    pub fn fix(&self) -> &str {
        self.json["findings"][0]["fix"].as_str().unwrap()
    }

    /// What the first finding's fix first puts in backticks, less its `sudo`.
    #[track_caller]
    pub fn command(&self) -> String {
        self.fix().split('`').nth(1).unwrap().trim_start_matches("sudo ").into()
    }

    /// The program with the options that the fix gives its launcher, or else with the fix's setting.
    #[track_caller]
    pub fn applied_to(&self, mut program: Program) -> Program {
        if self.fix().contains(" `-") {
            program.arguments.splice(1..1, self.command().split(' ').map(str::to_owned));
            return program;
        }
        let (name, value) = self.setting();
        program.with(&format!("{name}={}", value.trim_matches(['"', ','])))
    }

    /// The `NAME=value` in the first finding's fix.
    #[track_caller]
    pub fn setting(&self) -> (String, String) {
        let (name, value) =
            self.fix().split([' ', ';']).find_map(|word| word.split_once('=')).unwrap();
        (name.into(), value.into())
    }
}

fn status_of(report: &Value) -> Option<i32> {
    (0..)
        .zip(["clean", "faults", "", "inconclusive"])
        .find(|(_, verdict)| report["verdict"] == *verdict)
        .map(|(status, _)| status)
}
