//! What must hold for any input. The tracer is no library, so its modules are included by path.

#![allow(dead_code, unused_imports, reason = "the targets use only part of the tracer's modules")]

#[path = "../../tracer/src/capture/mod.rs"]
mod capture;
#[path = "../../tracer/src/model/mod.rs"]
mod model;
#[path = "../../tracer/src/report/mod.rs"]
mod report;
#[path = "../../tracer/src/rules/mod.rs"]
mod rules;
#[path = "../../tracer/src/wire/mod.rs"]
mod wire;

pub mod diagnosis;
pub mod files;
pub mod mutation;
pub mod traffic;
