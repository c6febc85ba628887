//! Which collectives to run at which sizes, what goes in, and what must come out.
//!
//! Sizes, time and bandwidths are defined as nccl-tests defines them.

use clap::Args;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Backend;
use crate::units::bytes;

/// Inputs repeat with this period. It is prime, so a misplaced chunk shows, and small, so sums
/// are exact in f32.
const PERIOD: usize = 251;
const ELEMENT: u64 = size_of::<f32>() as u64;
/// Every iteration has an output buffer of its own, so large sizes get fewer iterations.
const MOST_OUTPUT_BYTES: u64 = 256 << 20;

#[derive(Args, Clone, Copy, Serialize, Deserialize)]
#[command(next_help_heading = "Sizes")]
pub struct Sweep {
    /// The smallest size, such as 8 or 1K
    #[arg(long, value_name = "BYTES", default_value = "1K", value_parser = bytes)]
    min_bytes: u64,
    /// The largest size [default: 64M for nccl, else 4M]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    max_bytes: Option<u64>,
    /// From one size to the next
    #[arg(long, value_name = "N", default_value = "16", value_parser = clap::value_parser!(u64).range(2..))]
    step_factor: u64,
    /// Timed runs at each size, after one to warm up
    #[arg(long, value_name = "N", default_value = "10", value_parser = clap::value_parser!(u64).range(1..))]
    iterations: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    AllReduce,
    AllGather,
    ReduceScatter,
    /// From rank 0.
    Broadcast,
}

/// One collective at one size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub collective: Collective,
    /// Elements that each rank puts in and gets out.
    pub inputs: usize,
    pub outputs: usize,
    pub iterations: usize,
}

impl Sweep {
    pub fn is_ordered(&self) -> bool {
        self.max_bytes.is_none_or(|max| self.min_bytes <= max)
    }

    pub fn steps(&self, backend: Backend, world_size: u32) -> Vec<Step> {
        use Collective::{AllGather, AllReduce, Broadcast, ReduceScatter};
        let max = self
            .max_bytes
            .unwrap_or(if backend == Backend::Nccl { 64 << 20 } else { 4 << 20 })
            .max(self.min_bytes);
        let sizes = std::iter::successors(Some(self.min_bytes), |size| {
            (*size < max).then(|| size.saturating_mul(self.step_factor).min(max))
        });
        let collectives = [AllReduce, AllGather, ReduceScatter, Broadcast];
        let mut steps = Vec::new();
        for collective in
            collectives.into_iter().take(if backend == Backend::Bootstrap { 1 } else { 4 })
        {
            for size in sizes.clone() {
                let (whole, ranks) = ((size / ELEMENT).max(1) as usize, world_size as usize);
                // Each rank's share is a multiple of 16 bytes.
                let share = ((whole / ranks) & !3).max(4);
                let (inputs, outputs) = match collective {
                    AllReduce | Broadcast => (whole, whole),
                    AllGather => (share, share * ranks),
                    ReduceScatter => (share * ranks, share),
                };
                let iterations = self.iterations.min((MOST_OUTPUT_BYTES / size).max(1)) as usize;
                steps.push(Step { collective, inputs, outputs, iterations });
            }
        }
        steps.dedup();
        steps
    }
}

fn value(rank: usize, index: usize) -> f32 {
    ((index + 7 * rank) % PERIOD) as f32
}

impl Collective {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::Broadcast => "broadcast",
        }
    }

    /// Bus bandwidth over algorithm bandwidth.
    pub fn bus_factor(self, world_size: u32) -> f64 {
        let others = f64::from(world_size - 1) / f64::from(world_size);
        match self {
            Self::AllReduce => 2.0 * others,
            Self::AllGather | Self::ReduceScatter => others,
            Self::Broadcast => 1.0,
        }
    }
}

impl Step {
    pub fn bytes(&self) -> u64 {
        self.inputs.max(self.outputs) as u64 * ELEMENT
    }

    pub fn input(&self, rank: u32) -> Vec<f32> {
        (0..self.inputs).map(|index| value(rank as usize, index)).collect()
    }

    pub fn expected(&self, rank: u32, world_size: u32) -> Vec<f32> {
        let sums: Vec<f32> = (0..PERIOD)
            .map(|index| (0..world_size as usize).map(|rank| value(rank, index)).sum())
            .collect();
        let at = |index: usize| match self.collective {
            Collective::AllReduce => sums[index % PERIOD],
            Collective::AllGather => value(index / self.inputs, index % self.inputs),
            Collective::ReduceScatter => sums[(rank as usize * self.outputs + index) % PERIOD],
            Collective::Broadcast => value(0, index),
        };
        (0..self.outputs).map(at).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shapes_and_factors_are_those_of_nccl_tests() {
        let sweep = Sweep { min_bytes: 1024, max_bytes: Some(1024), step_factor: 2, iterations: 1 };
        let shape =
            |step: &Step| (step.inputs, step.outputs, step.bytes(), step.collective.bus_factor(5));
        let shapes: Vec<_> = sweep.steps(Backend::Nccl, 5).iter().map(shape).collect();
        assert_eq!(
            shapes,
            [
                (256, 256, 1024, 1.6),
                (48, 240, 960, 0.8),
                (240, 48, 960, 0.8),
                (256, 256, 1024, 1.0)
            ]
        );
    }
}
