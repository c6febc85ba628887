//! One rank, in a process of its own so that the supervisor can end it whatever it is stuck in.
//!
//! gloo_rank.py is the same for the gloo backend: it takes the same task and sends the same news.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::ring::Ring;
use super::sweep::Step;
use super::{Backend, nccl};
use crate::session::own_program;
use crate::team::{Placement, Store, Table};

/// Starts each line of news. Libraries print to the same stream.
pub const MARKER: &str = "@ranksnoop ";

#[derive(Serialize, Deserialize)]
pub struct Task {
    pub backend: Backend,
    pub placement: Placement,
    pub nccl_lib: Option<PathBuf>,
    pub steps: Vec<Step>,
    pub patience: Duration,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    /// Completes "while ...". It restarts the deadline.
    Phase(String),
    Listening(u16),
    /// What was loaded or chosen, or left out.
    Using(String),
    Gpus(u32),
    Measured(Measurement),
    /// Over all ranks: the mean time and the sum of wrong elements.
    Totals(Vec<Measurement>),
    Failed(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Measurement {
    pub step: Step,
    /// For one iteration.
    pub seconds: f64,
    pub wrong: u64,
}

pub trait Communicator {
    /// Runs the step once for each slot of `outputs`, back to back, and times them together.
    fn run(&mut self, step: &Step, input: &[f32], outputs: &mut [f32]) -> Result<Duration>;
}

pub fn tell(news: News) {
    if let Ok(line) = serde_json::to_string(&news) {
        // If the supervisor is gone, so is this process in a moment.
        let _ = crate::terminal::to_stdout(&format!("{MARKER}{line}\n"));
    }
}

pub fn phase(name: &str) {
    tell(News::Phase(name.into()));
}

/// Tells of a failure, and ends without the exit handlers of libraries that may be stuck.
pub fn conclude(outcome: Result<()>) -> ! {
    let failed = outcome.map_err(|error| tell(News::Failed(format!("{error:#}")))).is_err();
    // SAFETY: it has no preconditions, and all output has been written.
    unsafe { libc::_exit(failed.into()) }
}

impl Task {
    pub fn command(&self, python: &Path) -> Result<Command> {
        let mut command = match self.backend {
            Backend::Gloo => Command::new(python),
            _ => own_program(&["internal", "probe-rank"]),
        };
        if self.backend == Backend::Gloo {
            command.args(["-u", "-c", include_str!("gloo_rank.py")]);
        }
        // The capture then has each rank's number even if it never gets to announce it.
        command
            .env("RANK", self.placement.rank.to_string())
            .env("WORLD_SIZE", self.placement.world_size.to_string());
        command.arg(serde_json::to_string(self)?);
        Ok(command)
    }

    pub fn perform(mut self) -> Result<()> {
        phase("meeting the other ranks");
        let backend = self.backend.name();
        if self.placement.rank == 0 && !self.placement.agent_store {
            self.placement.port = Arc::<Table>::default().serve(self.placement.port)?;
            tell(News::Listening(self.placement.port));
        }
        let mut store = Store::connect(&self.placement, self.patience)?;
        let plan = serde_json::json!([backend, self.placement.world_size, self.steps]);
        if self.placement.rank == 0 {
            store.put("plan", &plan)?;
        }
        let theirs: serde_json::Value = store.take("plan")?;
        ensure!(
            theirs == plan,
            "rank 0 has another plan (backend {}, {} ranks). Give every rank the same options",
            theirs[0],
            theirs[1]
        );
        let mut communicator: Box<dyn Communicator> = match self.backend {
            Backend::Nccl => Box::new(nccl::Nccl::join(&self, &mut store)?),
            _ => Box::new(Ring::join(&self, &mut store)?),
        };
        let own: Result<Vec<_>> =
            self.steps.iter().map(|step| self.measure(step, &mut *communicator)).collect();
        phase("collecting the results");
        store.put(&format!("results/{}", self.placement.rank), &own?)?;
        if self.placement.rank == 0 {
            let all: Result<Vec<Vec<Measurement>>> = (0..self.placement.world_size)
                .map(|rank| store.take(&format!("results/{rank}")))
                .collect();
            store.put("totals", &combine(&all?))?;
        }
        tell(News::Totals(store.take("totals")?));
        store.part(&self.placement)
    }

    fn measure(&self, step: &Step, communicator: &mut dyn Communicator) -> Result<Measurement> {
        phase(&format!("running {} of {} bytes", step.collective.name(), step.bytes()));
        let input = step.input(self.placement.rank);
        let expected = step.expected(self.placement.rank, self.placement.world_size);
        let mut measurement = Measurement { step: *step, seconds: 0.0, wrong: 0 };
        for iterations in [1, step.iterations] {
            // No right result is negative, so an element that was never written is wrong too.
            let mut outputs = vec![-1.0; iterations * step.outputs];
            measurement.seconds =
                communicator.run(step, &input, &mut outputs)?.as_secs_f64() / iterations as f64;
            measurement.wrong += outputs
                .iter()
                .zip(expected.iter().cycle())
                .filter(|(got, expected)| got != expected)
                .count() as u64;
        }
        tell(News::Measured(measurement));
        Ok(measurement)
    }
}

/// For each step that every rank finished: the mean time and the sum of wrong elements.
pub fn combine(ranks: &[Vec<Measurement>]) -> Vec<Measurement> {
    let total = |index: usize| Measurement {
        step: ranks[0][index].step,
        seconds: ranks.iter().map(|own| own[index].seconds).sum::<f64>() / ranks.len() as f64,
        wrong: ranks.iter().map(|own| own[index].wrong).sum(),
    };
    (0..ranks.iter().map(Vec::len).min().unwrap_or(0)).map(total).collect()
}
