//! ranksnoop. docs/architecture.md is the map of these modules.

mod audit;
mod capture;
mod cli;
mod failure;
mod lab;
mod model;
mod probe;
mod record;
mod redact;
mod report;
mod rules;
mod session;
mod team;
mod trace;
mod units;
mod wire;

use std::process::ExitCode;

use clap::Parser;

use crate::report::terminal;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    ExitCode::from(match std::panic::catch_unwind(|| cli.run()) {
        Ok(Ok(status)) => status,
        Ok(Err(error)) => {
            terminal::to_stderr(&terminal::error(&format!("{error:#}")));
            failure::status_of(&error)
        }
        Err(_) => failure::INTERNAL,
    })
}
