use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use crate::session::privilege::{self, Reach};
use crate::session::wrapped::{self, Wrapping};
use crate::trace::filter::Filter;
use crate::trace::lines::Style;
use crate::trace::{Options, Tracer};
use ranksnoop_capture::Pid;

/// Print one line per socket call or collective, in place of strace
#[derive(Args)]
#[command(after_help = "Lines go to standard error, as strace's do.\n\
    Exit status: the command's own; 124 on --timeout; 125 if tracing cannot start; 0 with -p.")]
pub struct Trace {
    /// Trace this running process. May be repeated
    #[arg(short, long, visible_alias = "attach", value_parser = super::pid, value_delimiter = ',', conflicts_with = "command")]
    pid: Vec<Pid>,
    /// Trace child processes too. Threads always are
    #[arg(short, long)]
    follow_forks: bool,
    /// Write to this file
    #[arg(short, long, value_name = "FILE", value_parser = super::output::output_file())]
    output: Option<PathBuf>,
    /// Count calls, errors and time, and print only a summary
    #[arg(short = 'c', long)]
    summary_only: bool,
    /// Show up to this many bytes of each call's payload; at most 4096
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    string_limit: usize,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    wrapping: Wrapping,
    #[arg(value_name = "CMD", required_unless_present = "pid", trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    filter: Filter,
}

impl Trace {
    pub fn run(self, verbose: bool) -> Result<u8> {
        let Self { follow_forks, output, summary_only, string_limit: bytes, style, filter, .. } =
            self;
        let options = Options { follow_forks, output, summary_only, bytes, style, filter, verbose };
        let reach = if self.command.is_empty() { Reach::Everyone } else { Reach::Caller };
        let recorder = privilege::recorder_under_sudo(reach)?;
        if self.command.is_empty() {
            return Tracer::start(recorder, options)?
                .watch(&self.pid, self.wrapping.timeout)
                .map(|()| 0);
        }
        let name = wrapped::name_of(&self.command);
        let tracing = self.wrapping.tolerate(
            Tracer::start(recorder, options).and_then(|tracer| tracer.follow_children(name)),
        )?;
        let ending = self.wrapping.run(&self.command, || ())?;
        tracing.into_iter().for_each(|finish| finish());
        Ok(ending.pass_on())
    }
}
