//! Which processes `attach` and `watch` are about.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use ranksnoop_ebpf::EVERY_NAMESPACE;

use super::client::Client;
use super::invocation::Invocation;
use super::job_files::open_with;
use super::proc::{self, Handle};
use super::protocol::Selection;
use super::task::Task;
use super::{command_line, libraries};
use ranksnoop_capture::{Framework, Netns, Pid, RANK_LAUNCHERS};

/// How many ancestors may stand between a process and the one that is named.
const GENERATIONS: usize = 64;

/// Why a process is looked at, weakest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hint {
    NewProgram,
    /// Its mappings may not show that yet.
    TrainingLibrary,
    /// Its parent is in the job, and so it is too.
    Child,
}

pub struct Selector {
    selection: Selection,
    /// Even of a process's descendants and of a cgroup.
    only_training: bool,
    /// What the selection names, held open so that it cannot come to mean something else.
    process: Option<Handle>,
    cgroup: Option<File>,
}

impl Selector {
    pub fn new(selection: Selection, client: Client, only_training: bool) -> Result<Self> {
        let (process, cgroup) = match &selection {
            Selection::Pid(pid) => (Some(client.open(*pid)?), None),
            Selection::Cgroup(path) => {
                let folder = open_with(libc::O_PATH, path).ok();
                let folder = folder.filter(|folder| is_cgroup(&proc::path_of(folder)));
                (None, Some(folder.with_context(|| format!("{} is no cgroup", path.display()))?))
            }
            _ => (None, None),
        };
        Ok(Self { selection, only_training, process, cgroup })
    }

    /// The network namespace in which the kernel is to describe each new program, if there is one.
    /// The kernel cannot tell a cgroup's processes or a pid's descendants from the others.
    pub fn searched(&self) -> Option<Netns> {
        match self.selection {
            Selection::Netns(netns) => Some(netns),
            Selection::SlurmJob(_) | Selection::All => Some(Netns(EVERY_NAMESPACE)),
            Selection::Pid(_) | Selection::Cgroup(_) => None,
        }
    }

    /// Whether it takes a process that the kernel has described there.
    pub fn takes_described(&self, task: &Task, hint: Hint) -> bool {
        let invocation = task.invocation.as_ref().filter(|known| self.is_of_slurm_job(known));
        invocation
            .is_some_and(|known| hint == Hint::TrainingLibrary || self.is_started_to_train(known))
    }

    /// The pids in the cgroup, if the selection is one.
    pub fn in_cgroup(&self) -> HashSet<u32> {
        let mut pids = HashSet::new();
        self.cgroup.iter().for_each(|folder| list_cgroup(&proc::path_of(folder), &mut pids));
        pids
    }

    /// The invocation of a running process that it takes. One that is out of scope is not read.
    ///
    /// This waits for the process's memory lock.
    pub fn take(&self, process: &Handle, hint: Hint, is_in_cgroup: bool) -> Option<Invocation> {
        let (is_in_scope, must_train) = match &self.selection {
            _ if hint == Hint::Child => return Invocation::of_member(process),
            Selection::Pid(_) if self.only_training => (self.descends(process.pid), true),
            Selection::Pid(_) => (self.is_named(process.pid), false),
            Selection::Cgroup(_) => (is_in_cgroup, self.only_training),
            Selection::Netns(netns) => (process.netns().ok() == Some(*netns), true),
            Selection::SlurmJob(_) | Selection::All => (true, true),
        };
        if !is_in_scope {
            return None;
        }
        let invocation =
            Invocation::of_member(process).filter(|read| self.is_of_slurm_job(read))?;
        let is_taken = !must_train
            || hint == Hint::TrainingLibrary
            || self.is_started_to_train(&invocation)
            || libraries::mapped(process).iter().any(|path| libraries::trains(path));
        is_taken.then_some(invocation)
    }

    /// True unless the selection is another Slurm job.
    fn is_of_slurm_job(&self, invocation: &Invocation) -> bool {
        let Selection::SlurmJob(id) = &self.selection else { return true };
        invocation.variable("SLURM_JOB_ID") == Some(id)
    }

    /// Whether a launcher gave it a rank, or it is a launcher.
    fn is_started_to_train(&self, invocation: &Invocation) -> bool {
        let has = |name| invocation.variable(name).is_some();
        RANK_LAUNCHERS.iter().any(|[rank, size, _]| has(rank) && has(size))
            || matches!(self.selection, Selection::SlurmJob(_)) && has("SLURM_STEP_ID")
            || command_line::script(&invocation.cmdline)
                .is_some_and(|script| Framework::of_script(&script).is_some())
    }

    fn is_named(&self, pid: Pid) -> bool {
        self.process.as_ref().is_some_and(|root| root.pid == pid && root.stat().is_some())
    }

    /// Whether it is the named process or one of its descendants.
    fn descends(&self, pid: Pid) -> bool {
        let parent = |pid: &Pid| Some(Pid(proc::stat(*pid)?.ppid as u32));
        std::iter::successors(Some(pid), parent).take(GENERATIONS).any(|pid| self.is_named(pid))
    }
}

fn list_cgroup(folder: &Path, pids: &mut HashSet<u32>) {
    let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    pids.extend(members.lines().filter_map(|line| line.parse::<u32>().ok()));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        list_cgroup(&entry.path(), pids);
    }
}

pub fn is_cgroup(path: &Path) -> bool {
    use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
    statfs(path).is_ok_and(|found| {
        [CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC].contains(&found.filesystem_type())
    })
}
