use std::ffi::OsString;

use anyhow::Result;
use clap::Args;

use super::{Folder, SizeLimit};
use crate::session::Session;
use crate::session::privilege::{self, Reach};
use crate::session::wrapped::{self, Wrapping};

/// Launch a command and record it. Findings go to stderr as they become known
#[derive(Args)]
#[command(after_help = "Run it as yourself: only the recorder gets root, through sudo.\n\
    Exit status: the command's own; 124 on --timeout; 125 if tracing cannot start.")]
pub struct Run {
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    limit: SizeLimit,
    #[command(flatten)]
    wrapping: Wrapping,
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn run(self, verbose: bool) -> Result<u8> {
        let recorder = privilege::recorder_under_sudo(Reach::Caller)?;
        let name = wrapped::name_of(&self.command);
        let session = self.wrapping.tolerate(Session::join(
            recorder,
            &self.folder.dir,
            &name,
            self.limit.max_size,
            verbose,
        ))?;
        let ending =
            self.wrapping.run(&self.command, || session.iter().for_each(Session::time_out))?;
        let leave = if ending.started { Session::leave } else { Session::withdraw };
        session.into_iter().for_each(|session| leave(session, ending.status));
        Ok(ending.pass_on())
    }
}
