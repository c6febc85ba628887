use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;

use super::output::{Output, output_file};
use super::{Folder, SizeLimit};
use crate::failure::Usage;
use crate::session::account::Account;
use crate::session::attachment::Attachment;
use crate::session::{places, privilege};
use ranksnoop_capture::Pid;
use ranksnoop_diagnosis::report::Report;
use ranksnoop_recorder::protocol::{Hooks, Selection};

/// Record and diagnose what is already running, starting from a snapshot
#[derive(Args)]
#[command(after_help = "Without root or eBPF it still gives a verdict, from snapshots alone.\n\
    Exit status: 0 clean, 1 faults, 2 bad usage, 3 inconclusive.")]
pub struct Attach {
    #[command(flatten)]
    target: Target,
    /// Stop after this long, and not only at Ctrl-C
    #[arg(long, value_name = "SECS", value_parser = crate::units::seconds)]
    duration: Option<Duration>,
    /// Hook no system call, for leaving on. It sees no messages, failed binds or DNS
    #[arg(long)]
    light: bool,
    /// For root: record only this user's processes, and write every file as that user
    #[arg(long, value_name = "NAME|UID", value_parser = Account::parse)]
    user: Option<Account>,
    /// Append all that would be printed to this file
    #[arg(long, value_name = "FILE", value_parser = output_file())]
    log: Option<PathBuf>,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    limit: SizeLimit,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct Target {
    /// This process and its descendants
    #[arg(short, long, value_parser = super::pid)]
    pid: Option<Pid>,
    /// Every process in this cgroup: its folder, or its path in /proc/PID/cgroup
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// The training processes in this network namespace: /proc/PID/ns/net, or its name
    #[arg(long, value_name = "PATH")]
    netns: Option<PathBuf>,
    /// The tasks of this Slurm job
    #[arg(long, value_name = "ID")]
    slurm_job: Option<u64>,
    /// Every training process that you may trace
    #[arg(long)]
    all: bool,
}

impl Attach {
    pub fn run(self, verbose: bool) -> Result<u8> {
        if self.user.is_some() && !privilege::is_root() {
            return Err(Usage(anyhow!(
                "only root can use --user. Leave it out to record your own processes"
            ))
            .into());
        }
        let journal = Attachment {
            selection: self.target.selection().map_err(Usage)?,
            hooks: if self.light { Hooks::Light } else { Hooks::Full },
            duration: self.duration,
            dir: &self.folder.dir,
            user: self.user,
            log: self.log.as_deref(),
            max_bytes: self.limit.max_size,
            verbose,
        }
        .record()?;
        let saved = format!("capture: {}", journal.path.display());
        let mut report = Report::of(&[journal.into_capture()]);
        report.remarks.push(saved);
        self.output.write(&report, &[], &())
    }
}

impl Target {
    fn selection(self) -> Result<Selection> {
        Ok(match self {
            Self { pid: Some(pid), .. } => Selection::Pid(pid),
            Self { cgroup: Some(path), .. } => Selection::Cgroup(places::cgroup(&path)?),
            Self { netns: Some(path), .. } => Selection::Netns(places::netns(&path)?),
            Self { slurm_job: Some(id), .. } => Selection::SlurmJob(id.to_string()),
            _ => Selection::All,
        })
    }
}
