//! A user's command from start to end, with the exit status that a shell would give for it.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::job::Job;
use super::privilege;
use crate::capture::{Status, hands_off};
use crate::report::{hand_off_advice, terminal};

const TIMED_OUT: u8 = 124;

#[derive(Args)]
pub struct Wrapping {
    /// After this long, report and then stop the command with TERM and KILL
    #[arg(long, value_name = "SECS", value_parser = crate::units::seconds)]
    pub timeout: Option<Duration>,
    /// Start the command even if tracing cannot start
    #[arg(long)]
    best_effort: bool,
}

pub struct Ending {
    pub status: Status,
    pub exit_status: u8,
    pub started: bool,
}

/// The command's name, after a warning if it starts its work out of sight.
pub fn name_of(command: &[OsString]) -> String {
    let name = Path::new(&command[0]).file_name().unwrap_or(&command[0]).to_string_lossy();
    if hands_off(&name) {
        terminal::warn(&hand_off_advice(&name));
    }
    name.into()
}

impl Wrapping {
    /// `None` if the command is to run untraced.
    pub fn tolerate<T>(&self, tracing: Result<T>) -> Result<Option<T>> {
        match tracing {
            // Still root under sudo means that dropping it failed, and the job must not inherit it.
            Err(error) if self.best_effort && privilege::sudo_user()?.is_none() => {
                terminal::warn(&format!("running untraced: {error:#}"));
                Ok(None)
            }
            tracing => tracing.map(Some),
        }
    }

    pub fn run(&self, command: &[OsString], before_stopping: impl FnOnce()) -> Result<Ending> {
        let program = command[0].display();
        let mut job = match Job::start(Command::new(&command[0]).args(&command[1..]))? {
            Ok(job) => job,
            Err(error) => {
                let missing = error.kind() == ErrorKind::NotFound;
                let hint = match missing && std::env::var_os("SUDO_USER").is_some() {
                    true => {
                        ". sudo resets PATH: run ranksnoop as yourself, and it calls sudo for the recorder alone"
                    }
                    false => "",
                };
                terminal::to_stderr(&terminal::error(&format!(
                    "cannot run {program}: {error}{hint}"
                )));
                let exit_status = if missing { 127 } else { 126 };
                return Ok(Ending {
                    status: Status::Code(exit_status),
                    exit_status,
                    started: false,
                });
            }
        };
        if let Some(status) = job.wait(self.timeout)? {
            return Ok(Ending { status, exit_status: status.shell_code(), started: true });
        }
        before_stopping();
        terminal::to_stderr(&terminal::notice(&format!(
            "--timeout has passed; stopping {program}"
        )));
        Ok(Ending { status: job.stop()?, exit_status: TIMED_OUT, started: true })
    }
}
