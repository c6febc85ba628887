//! What the kernel side and the recorder share: load-time settings, map values and records.

#![no_std]

mod config;
mod ledger;
mod records;

pub use config::*;
pub use ledger::*;
pub use records::*;
