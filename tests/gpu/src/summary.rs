//! What came of each case, and of the whole run.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

/// One line under a case.
pub enum Mark {
    Saw(String),
    Missed(String),
    /// The machine did not allow it.
    Unchecked(String),
    /// No rehearsal can show it.
    NeedsGpu(String),
    Remark(String),
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Passed,
    Incomplete,
    Failed,
}

impl Grade {
    fn word(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Incomplete => "INCOMPLETE",
            Self::Failed => "FAILED",
        }
    }

    pub fn exit_status(self) -> u8 {
        match self {
            Self::Passed => 0,
            Self::Failed => 1,
            Self::Incomplete => 3,
        }
    }
}

/// Each line goes at once to standard output and to a file, so a run that is killed leaves its part.
pub struct Summary {
    file: File,
    grades: Vec<Grade>,
}

impl Summary {
    pub fn create(path: &Path) -> Result<Self> {
        let file =
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, grades: Vec::new() })
    }

    pub fn say(&mut self, line: &str) -> Result<()> {
        // The file is what counts, if nobody reads the pipe any more.
        let _ = writeln!(std::io::stdout(), "{line}");
        Ok(writeln!(self.file, "{line}")?)
    }

    pub fn add(&mut self, case: &str, marks: &[Mark], time: Duration) -> Result<()> {
        let (mut worst, mut lines) = (Grade::Passed, String::new());
        for mark in marks {
            let (grade, label, text) = match mark {
                Mark::Saw(text) => (Grade::Passed, "saw ", text),
                Mark::Missed(text) => (Grade::Failed, "DID NOT SEE ", text),
                Mark::Unchecked(text) => (Grade::Incomplete, "NOT CHECKED: ", text),
                Mark::NeedsGpu(text) => (Grade::Passed, "only a GPU can show ", text),
                Mark::Remark(text) => (Grade::Passed, "", text),
            };
            worst = worst.max(grade);
            lines += &format!("\n  {label}{text}");
        }
        self.grades.push(worst);
        self.say(&format!("\n{case}: {} in {} s{lines}", worst.word(), time.as_secs()))
    }

    /// `subject` is what ran, and `cases` how many it could have had.
    pub fn conclude(mut self, subject: &str, cases: usize, time: Duration) -> Result<Grade> {
        let worst = self.grades.iter().copied().max().unwrap_or(Grade::Incomplete);
        let passed = self.grades.iter().filter(|grade| **grade == Grade::Passed).count();
        let (word, seconds) = (worst.word(), time.as_secs());
        self.say(&format!(
            "\n{subject}: {word} in {seconds} s. Cases passed: {passed} of {cases}"
        ))?;
        Ok(worst)
    }
}
