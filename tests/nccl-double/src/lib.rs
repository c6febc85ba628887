//! Stands in for a GPU, so that NVIDIA's own libnccl can run in a test. x86-64 only.
//!
//! Load this library in place of libnccl, with `NCCL_DOUBLE_REAL` naming the real one. It replaces
//! the CUDA runtime inside that library, in this process's memory only, and answers for NVML. Each
//! NCCL call goes on to the real function, so probes on it fire and all socket traffic is its own.
//!
//! The work itself is done here, as a GPU would do it. A collective, a send or a receive returns at
//! once and waits in its stream until the other ranks have reached the matching call. A synchronise
//! spins until then. Ranks meet through files, so they must share `TMPDIR`.
//!
//! | To drive it | Do this |
//! |---|---|
//! | From Python | Import tests/programs/double.py, which wraps the functions below in ctypes |
//! | From C or ctypes | Call NCCL's functions, `cuStreamCreate`, `cuStreamSynchronize`, `cuCtxSynchronize`, `cuStreamBeginCapture`, `cuStreamEndCapture`, `cuGraphInstantiate` and `cuGraphLaunch`. Any number is a stream |
//! | As `libcuda.so.1` | It is a driver whose memory is the host's. Once `cuMemAlloc` has been called, collectives compute their results, on f32, with or without the real library |
//! | Under PyTorch 2.7 | Put it first in `LD_PRELOAD`. `torch.cuda.synchronize()` and events then wait for the other ranks. Kernels do nothing, and no data moves. With the real libnccl before it, nothing waits |
//!
//! | Variable | Effect |
//! |---|---|
//! | `NCCL_DOUBLE_HANG=N` | The last rank's collective N, from 0, never runs, as if a link had died |
//! | `NCCL_DOUBLE_CORRUPT=N` | One element of that collective's result is wrong |
//! | `NCCL_DOUBLE_LENIENT=1` | Collectives that differ in kind, count, type or root complete. Otherwise they hang |
//! | `NCCL_DOUBLE_GPUS=N` | The driver has N devices |

#![allow(non_snake_case, reason = "the exported names are NVIDIA's")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each is a C entry point that trusts its caller's pointers, as the real one does"
)]

mod board;
mod collectives;
mod communicators;
mod data;
mod driver;
mod nvml;
mod patch;
mod real;
mod runtime;
mod streams;
mod torch;
