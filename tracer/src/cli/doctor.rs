use anyhow::Result;
use clap::Args;

use super::Folder;
use crate::session::checkup::{self, Outcome};
use crate::terminal::{self, GREEN, RED, YELLOW, inert};

/// Check that this host can trace, before a job depends on it
#[derive(Args)]
#[command(after_help = "Exit status: 0 if `ranksnoop run` would work, else 1.")]
pub struct Doctor {
    #[command(flatten)]
    folder: Folder,
}

impl Doctor {
    pub fn run(self, verbose: bool) -> Result<u8> {
        let checks = checkup::all(&self.folder.dir, verbose);
        for (subject, outcome) in &checks {
            let (style, mark, text) = match outcome {
                Outcome::Good(text) => (GREEN, "ok", text),
                Outcome::Limited(text) => (YELLOW, "note", text),
                Outcome::Bad(text) => (RED, "FAIL", text),
            };
            terminal::show(&format!("{style}{mark:<5}{style:#}{subject:<10} {}\n", inert(text)))?;
        }
        Ok(checks.iter().any(|(_, outcome)| matches!(outcome, Outcome::Bad(_))).into())
    }
}
