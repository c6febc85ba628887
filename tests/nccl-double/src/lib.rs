//! Stands in for a GPU, so that NVIDIA's own libnccl can go through its start-up in a test.
//!
//! Load this library in place of libnccl, with `NCCL_DOUBLE_REAL` naming the real one. It replaces
//! the CUDA runtime inside that library, in this process's memory only, and answers for NVML.
//! All socket traffic is the real library's. x86-64 only.
//!
//! Linked as `libcuda.so` it is also a driver whose memory is the host's. Collectives never reach
//! the real library: they are computed here, with or without it.
//!
//! Preloaded after the real libnccl, it is the CUDA runtime of PyTorch 2.7. PyTorch's NCCL calls
//! then do reach the real library. Kernels do nothing, so collectives return and move no data.

#![allow(non_snake_case, reason = "the exported names are NVIDIA's")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each is a C entry point that trusts its caller's pointers, as the real one does"
)]

mod collectives;
mod driver;
mod nccl;
mod nvml;
mod patch;
mod runtime;
mod torch;
