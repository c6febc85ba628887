//! Throwaway hosts with planted faults, for `demo`. The tests use the same hosts and relay.

pub mod actors;
mod background;
mod network;
pub mod scenes;
mod stage;
