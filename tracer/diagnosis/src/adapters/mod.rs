//! What each stack's keys, sizes and variables mean. The model and the rules ask here, and know
//! none of them. Their recording halves are the capture crate's `wire` and the recorder's allow-list.

pub mod gloo;
pub mod launchers;
pub mod nccl;
pub mod store;
pub mod torch;
pub mod torchrun;
