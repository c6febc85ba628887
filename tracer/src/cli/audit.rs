use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;

use super::Folder;
use super::output::Output;
use crate::audit::baseline::Baseline;
use crate::audit::{self, Results};
use crate::failure::Usage;
use crate::session::Observer;
use crate::team::RankOptions;

/// Will training start on this host, with its security software?
#[derive(Args)]
#[command(after_help = "It connects only to its own listeners.\n\
    Exit status: 0 all checks pass, 1 one failed, 2 bad usage, 3 inconclusive or untraced.")]
pub struct Audit {
    /// Compare with an earlier result of `audit --format json`
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// How long to wait for the other hosts
    #[arg(long, value_name = "SECS", default_value = "60", value_parser = crate::units::seconds)]
    timeout: Duration,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    ranks: RankOptions,
}

impl Audit {
    pub fn run(self, verbose: bool) -> Result<u8> {
        let placement = self.ranks.placement().map_err(Usage)?;
        if placement.is_none() && self.ranks.world_size.is_some_and(|size| size > 1) {
            return Err(Usage(anyhow!("--world-size needs --rank and --master")).into());
        }
        let baseline = self.baseline.as_deref().map(Baseline::read).transpose().map_err(Usage)?;
        let observer = Observer::start(&self.folder.dir, "audit", verbose)?;
        let measured = audit::measure(placement.as_ref(), self.timeout, &observer)?;
        let (model, mut report) = observer.finish(measured.all_passed());
        let results = Results::new(measured, &model, baseline.as_ref());
        results.judge(&mut report);
        self.output.write_once_per_host(placement.as_ref(), &report, &results.sections(), &results)
    }
}
