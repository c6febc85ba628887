//! The nccl backend: real collectives on one GPU per process.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cudarc::driver::sys::{CUdeviceptr, CUstream};

use super::cuda::{self, Gpu};
use super::libnccl::{ByValue, LibNccl};
use super::sweep::{Collective, Step};
use super::worker::{Communicator, News, Task, phase, tell};
use crate::team::Store;

const FLOAT32: c_int = 7;
const SUM: c_int = 0;
const ROOT: c_int = 0;

type Handle = *mut c_void;
type Init = unsafe extern "C" fn(*mut Handle, c_int, ByValue, c_int) -> c_int;
/// The second integer is the reduction, or a broadcast's root.
type WithOption =
    unsafe extern "C" fn(CUdeviceptr, CUdeviceptr, usize, c_int, c_int, Handle, CUstream) -> c_int;
type Gather =
    unsafe extern "C" fn(CUdeviceptr, CUdeviceptr, usize, c_int, Handle, CUstream) -> c_int;

pub struct Nccl {
    library: LibNccl,
    gpu: Gpu,
    handle: Handle,
    all_reduce: WithOption,
    reduce_scatter: WithOption,
    broadcast: WithOption,
    all_gather: Gather,
}

/// Tells how many GPUs there are, if the library loads too.
pub fn survey(library: &Path) -> Result<()> {
    phase("asking the NVIDIA driver");
    let gpus = cuda::count()?;
    LibNccl::load(library)?;
    tell(News::Gpus(gpus));
    Ok(())
}

impl Nccl {
    pub fn join(task: &Task, store: &mut Store) -> Result<Self> {
        phase("opening the GPU");
        let gpu = Gpu::open(task.placement.local_rank)?;
        let library =
            LibNccl::load(task.nccl_lib.as_deref().context("no NCCL library was found")?)?;
        tell(News::Using(format!("{} on {}", library.describe(), gpu.name)));
        phase("initialising NCCL");
        if task.placement.rank == 0 {
            store.set("nccl-id", &library.unique_id()?)?;
        }
        let id = ByValue(
            store.get("nccl-id")?.try_into().ok().context("the NCCL id in the store is damaged")?,
        );
        let (init, mut handle): (Init, _) =
            (library.function("ncclCommInitRank")?, std::ptr::null_mut());
        // SAFETY: the signature is NCCL's, and the pointer is to a live local.
        let status = unsafe {
            init(
                &raw mut handle,
                task.placement.world_size as c_int,
                id,
                task.placement.rank as c_int,
            )
        };
        library.check("ncclCommInitRank", status)?;
        Ok(Self {
            all_reduce: library.function("ncclAllReduce")?,
            reduce_scatter: library.function("ncclReduceScatter")?,
            broadcast: library.function("ncclBroadcast")?,
            all_gather: library.function("ncclAllGather")?,
            library,
            gpu,
            handle,
        })
    }

    /// `from` and `to` must be GPU memory with room for the step's inputs and outputs.
    unsafe fn enqueue(&self, step: &Step, from: CUdeviceptr, to: CUdeviceptr) -> Result<()> {
        let (handle, stream) = (self.handle, self.gpu.stream);
        // SAFETY: the signatures are NCCL's, and the caller vouches for the buffers.
        let status = unsafe {
            match step.collective {
                Collective::AllReduce => {
                    (self.all_reduce)(from, to, step.inputs, FLOAT32, SUM, handle, stream)
                }
                Collective::AllGather => {
                    (self.all_gather)(from, to, step.inputs, FLOAT32, handle, stream)
                }
                Collective::ReduceScatter => {
                    (self.reduce_scatter)(from, to, step.outputs, FLOAT32, SUM, handle, stream)
                }
                Collective::Broadcast => {
                    (self.broadcast)(from, to, step.inputs, FLOAT32, ROOT, handle, stream)
                }
            }
        };
        self.library.check(step.collective.name(), status)
    }
}

impl Communicator for Nccl {
    fn run(&mut self, step: &Step, input: &[f32], outputs: &mut [f32]) -> Result<Duration> {
        let (from, to, scratch) =
            (self.gpu.upload(input)?, self.gpu.upload(outputs)?, self.gpu.upload(&[0.0])?);
        // A barrier, so that no rank's time includes another's copying.
        let barrier =
            Step { collective: Collective::AllReduce, inputs: 1, outputs: 1, iterations: 1 };
        // SAFETY: the buffer holds one element, and lives until the wait is over.
        unsafe { self.enqueue(&barrier, scratch.address, scratch.address)? };
        self.gpu.wait()?;
        let started = Instant::now();
        for offset in (0..size_of_val(outputs)).step_by(step.outputs * size_of::<f32>()) {
            // SAFETY: `outputs` is a whole number of slots, and both buffers outlive the wait.
            unsafe { self.enqueue(step, from.address, to.address + offset as u64)? };
        }
        self.gpu.wait()?;
        let time = started.elapsed();
        to.download(outputs)?;
        Ok(time)
    }
}
