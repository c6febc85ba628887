//! Captures to a report. It does no I/O, reads no clock and needs no Linux.

pub mod model;
pub mod report;
pub mod rules;
