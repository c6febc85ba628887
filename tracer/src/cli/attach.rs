use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use nix::sys::statfs::{NSFS_MAGIC, statfs};

use super::output::Output;
use super::{Folder, SizeLimit};
use crate::capture::{Netns, Pid};
use crate::failure::Usage;
use crate::record::protocol::{Hooks, Selection};
use crate::record::selection::is_cgroup;
use crate::report::Report;
use crate::session::attachment::Attachment;

/// Record and diagnose what is already running, starting from a snapshot
#[derive(Args)]
#[command(after_help = "Without root or eBPF it still gives a verdict, from snapshots alone.\n\
    Exit status: 0 clean, 1 faults, 2 bad usage, 3 inconclusive.")]
pub struct Attach {
    #[command(flatten)]
    target: Target,
    /// Stop after this long, and not only at Ctrl-C
    #[arg(long, value_name = "SECS", value_parser = super::seconds)]
    duration: Option<Duration>,
    /// Hook no system call, for leaving on. It sees no messages, failed binds or DNS
    #[arg(long)]
    light: bool,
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
        let journal = Attachment {
            selection: self.target.selection().map_err(Usage)?,
            hooks: if self.light { Hooks::Light } else { Hooks::Full },
            duration: self.duration,
            dir: &self.folder.dir,
            max_bytes: self.limit.max_size,
            verbose,
        }
        .record()?;
        let mut report = Report::of(std::slice::from_ref(&journal.capture));
        report.remarks.push(format!("capture: {}", journal.path.display()));
        self.output.write(&report, &[], &())
    }
}

impl Target {
    fn selection(self) -> Result<Selection> {
        Ok(match self {
            Self { pid: Some(pid), .. } => Selection::Pid(pid),
            Self { cgroup: Some(path), .. } => Selection::Cgroup(cgroup(&path)?),
            Self { netns: Some(path), .. } => Selection::Netns(netns(&path)?),
            Self { slurm_job: Some(id), .. } => Selection::SlurmJob(id.to_string()),
            _ => Selection::All,
        })
    }
}

fn cgroup(path: &Path) -> Result<PathBuf> {
    let text = path.to_string_lossy();
    let relative = text.trim().trim_start_matches("0::").trim_start_matches('/');
    let mounted =
        ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(|root| Path::new(root).join(relative));
    let folder = [path.to_owned()]
        .into_iter()
        .chain(mounted)
        .find(|folder| is_cgroup(&folder.join("cgroup.procs")));
    let folder = folder.with_context(|| {
        format!("{text} is no cgroup. `cat /proc/PID/cgroup` shows that of a process")
    })?;
    Ok(folder.canonicalize()?)
}

fn netns(path: &Path) -> Result<Netns> {
    let is_namespace =
        |file: &PathBuf| statfs(file).is_ok_and(|found| found.filesystem_type() == NSFS_MAGIC);
    let other_kind = std::fs::read_link(path).is_ok_and(|link| {
        link.to_string_lossy().split_once(":[").is_some_and(|(kind, _)| kind != "net")
    });
    let file = [path.to_owned(), Path::new("/run/netns").join(path)]
        .into_iter()
        .find(is_namespace)
        .filter(|_| !other_kind);
    let file = file.with_context(|| {
        format!("{} is no network namespace that you can see. Give /proc/PID/ns/net, or a name from `ip netns`", path.display())
    })?;
    Ok(Netns(file.metadata()?.ino() as u32))
}
