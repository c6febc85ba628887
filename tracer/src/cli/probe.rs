use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use serde::Serialize;

use super::Folder;
use super::output::Output;
use crate::cluster::{self, route::Ssh};
use crate::failure::Usage;
use crate::probe::sweep::Sweep;
use crate::probe::{self, Backend, Request, Results};
use crate::session::{Observer, privilege};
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
    /// Run one rank on each of these hosts, and then on each pair: node[0-2],gpu7 or @FILE
    #[arg(long, value_name = "LIST", conflicts_with = "RankOptions")]
    hosts: Option<String>,
    /// The command that reaches them, with its options [default: ssh]
    #[arg(long, value_name = "CMD", requires = "hosts", value_parser = Ssh::parse)]
    ssh: Option<Ssh>,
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
        let mut request = Request {
            backend: self.backend,
            nccl_lib: self.nccl_lib,
            python: self.python,
            placement: None,
            local_ranks: self.ranks.world_size,
            sweep: self.sweep,
            deadline: self.timeout,
        };
        if let Some(list) = &self.hosts {
            privilege::give_up_sudo()?;
            let targets = self.ssh.unwrap_or_default().to_list(list).map_err(Usage)?;
            let (report, measured) =
                cluster::probe::run(targets, request, &self.folder.dir, verbose)?;
            return self.output.write(&report, &measured.sections(), &measured);
        }
        request.placement = self.ranks.placement().map_err(Usage)?;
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
