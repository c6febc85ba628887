//! End-to-end tests: the real binary, the real kernel, real PyTorch and real libnccl.
//!
//! They need root and the tools that `cargo xtask test` installs. Each has hosts of its own.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod audit;
mod bad_input;
mod command_line;
mod firewalls;
mod guests;
mod healthy;
mod loopback;
mod members;
mod ports;
mod probe;
mod relays;
mod support;
mod wrapper;
