use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use serde::Serialize;

use super::Folder;
use super::output::Output;
use crate::failure::Usage;
use crate::probe::sweep::Sweep;
use crate::probe::{self, Backend, Request, Results};
use crate::session::Observer;
use crate::team::RankOptions;

/// Run collectives under the tracer, and print their results with the diagnosis
#[derive(Args)]
#[command(
    after_help = "With no rank, all ranks run on this host: one per GPU, or two, or --world-size.\n\
    Exit status: 0 clean, 1 faults or a wrong result, 2 bad usage, 3 inconclusive or untraced."
)]
pub struct Probe {
    /// The best available by default
    #[arg(long, value_enum, ignore_case = true)]
    backend: Option<Backend>,
    /// libnccl.so.2, or a folder or environment that holds it
    #[arg(long, value_name = "PATH")]
    nccl_lib: Option<PathBuf>,
    /// The Python whose PyTorch and NCCL to use [default: python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
    /// The deadline of each phase
    #[arg(long, value_name = "SECS", default_value = "60", value_parser = crate::units::seconds)]
    timeout: Duration,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    sweep: Sweep,
    #[command(flatten)]
    ranks: RankOptions,
}

#[derive(Serialize)]
struct Extra<'a> {
    probe: &'a Results,
}

impl Probe {
    pub fn run(self, verbose: bool) -> Result<u8> {
        if !self.sweep.is_ordered() {
            return Err(
                Usage(anyhow!("--max-bytes is below --min-bytes, which is 1K by default")).into()
            );
        }
        let request = Request {
            backend: self.backend,
            nccl_lib: self.nccl_lib,
            python: self.python,
            placement: self.ranks.placement().map_err(Usage)?,
            local_ranks: self.ranks.world_size,
            sweep: self.sweep,
            deadline: self.timeout,
        };
        let observer = Observer::start(&self.folder.dir, "probe", verbose)?;
        let results = probe::run(&request, &observer)?;
        let (_, mut report) = observer.finish(results.completed());
        results.judge(&mut report);
        self.output.write_once_per_host(
            request.placement.as_ref(),
            &report,
            &results.sections(),
            &Extra { probe: &results },
        )
    }
}
