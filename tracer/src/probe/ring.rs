//! An all-reduce over a ring of TCP connections.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::runtime::Runtime;
use zerocopy::IntoBytes;

use super::sweep::Step;
use super::worker::Communicator;
use crate::team::Placement;

pub struct Ring {
    pub runtime: Runtime,
    pub placement: Placement,
    pub next: TcpStream,
    pub previous: TcpStream,
}

impl Communicator for Ring {
    fn run(&mut self, step: &Step, input: &[f32], outputs: &mut [f32]) -> Result<Duration> {
        let Self { runtime, placement, next, previous } = self;
        runtime.block_on(async {
            // A barrier, so that no rank's time includes another's checking.
            all_reduce(placement, next, previous, &mut vec![0.0; placement.world_size as usize])
                .await?;
            let started = Instant::now();
            for output in outputs.chunks_mut(step.outputs) {
                output.copy_from_slice(input);
                all_reduce(placement, next, previous, output).await?;
            }
            Ok(started.elapsed())
        })
    }
}

/// Each chunk goes once round the ring being summed, and once more being copied.
async fn all_reduce(
    placement: &Placement,
    next: &mut TcpStream,
    previous: &mut TcpStream,
    values: &mut [f32],
) -> Result<()> {
    let (rank, size, length) =
        (placement.rank as usize, placement.world_size as usize, values.len());
    let chunk = |index: usize| index % size * length / size..(index % size + 1) * length / size;
    for turn in 0..2 * (size - 1) {
        let (outgoing, incoming) =
            (chunk(rank + 2 * size - turn), chunk(rank + 2 * size - turn - 1));
        let mut received = vec![0f32; incoming.len()];
        tokio::try_join!(
            next.write_all(values[outgoing].as_bytes()),
            previous.read_exact(received.as_mut_bytes())
        )
        .context("the ring broke")?;
        for (own, theirs) in values[incoming].iter_mut().zip(received) {
            *own = if turn < size - 1 { *own + theirs } else { theirs };
        }
    }
    Ok(())
}
