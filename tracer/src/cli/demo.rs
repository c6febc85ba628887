use std::os::unix::process::CommandExt;

use anyhow::{Result, anyhow};
use clap::Args;

use crate::lab::scenes::{Fault, Scene};
use crate::report::terminal::{self, BOLD, DIM, GREEN, RED};
use crate::report::text;
use crate::session::privilege;

/// Plant faults in throwaway network namespaces and diagnose them. Needs no GPU or PyTorch
#[derive(Args)]
pub struct Demo {
    /// One fault; all of them by default
    #[arg(value_enum, ignore_case = true)]
    fault: Option<Fault>,
}

impl Demo {
    pub fn run(self) -> Result<u8> {
        Ok(self.play().map(|all_named| u8::from(!all_named)).unwrap_or_else(|error| {
            terminal::to_stderr(&terminal::error(&format!("{error:#}")));
            1
        }))
    }

    fn play(self) -> Result<bool> {
        if !privilege::is_root() {
            let _not_found = privilege::sudo()?.args(std::env::args_os().skip(1)).exec();
            return Err(anyhow!(privilege::NO_SUDO));
        }
        let faults = self
            .fault
            .map_or(<Fault as clap::ValueEnum>::value_variants().to_vec(), |fault| vec![fault]);
        let mut named = 0;
        for fault in &faults {
            let Scene { code, story, .. } = fault.scene();
            terminal::show(&format!("{BOLD}Planting {code}{BOLD:#}\n{DIM}{story}{DIM:#}\n\n"))?;
            let report = fault.scene().play()?;
            terminal::show(&(text::report(&report) + "\n"))?;
            named += usize::from(
                report.findings.first().is_some_and(|first| first.code == code && first.is_fault()),
            );
        }
        let style = if named == faults.len() { GREEN } else { RED };
        terminal::show(&format!(
            "{style}{named} of {} planted faults named.{style:#} Next: ranksnoop run -- torchrun ...\n",
            faults.len()
        ))?;
        Ok(named == faults.len())
    }
}
