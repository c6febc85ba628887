//! Finds the running processes that `attach` and `watch` are about, now and as they appear.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use procfs::process::Stat;

use super::client::Client;
use super::proc::{self, Handle};
use super::protocol::Selection;
use super::{command_line, libraries};
use ranksnoop_capture::{Framework, Pid, RANK_LAUNCHERS};

/// A process is looked at each time for this long, since it loads its libraries as it starts.
const YOUNG: Duration = Duration::from_secs(30);
/// And then this often, since a notebook or a Ray worker may begin to train at any time.
const SECOND_LOOK: Duration = Duration::from_secs(15);

/// How many ancestors may stand between a process and the one that is named.
const GENERATIONS: usize = 64;

/// Why the kernel points a process out, weakest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hint {
    NewProgram,
    /// Its mappings may not show that yet.
    TrainingLibrary,
    /// It is followed already, as part of a job that it has now left.
    NewUser,
}

pub struct Selector {
    selection: Selection,
    /// Even of a process's descendants and of a cgroup.
    pub only_training: bool,
    client: Client,
    /// What the selection names, held open so that it cannot come to mean something else.
    process: Option<Handle>,
    cgroup: Option<File>,
    /// When each pid was first seen, and last looked at.
    seen: HashMap<u32, (Instant, Instant)>,
    first_round: bool,
}

impl Selector {
    pub fn new(selection: Selection, client: Client) -> Result<Self> {
        let (process, cgroup) = match &selection {
            Selection::Pid(pid) => (Some(client.open(*pid)?), None),
            Selection::Cgroup(path) => {
                let folder = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok();
                let folder = folder.filter(|folder| is_cgroup(&proc::path_of(folder)));
                (None, Some(folder.with_context(|| format!("{} is no cgroup", path.display()))?))
            }
            _ => (None, None),
        };
        let (only_training, seen) = (false, HashMap::new());
        Ok(Self { selection, only_training, client, process, cgroup, seen, first_round: true })
    }

    /// The selected processes that are not `followed` yet, parents first.
    pub fn newcomers(&mut self, followed: impl Fn(u32) -> bool) -> Vec<Stat> {
        let listing = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids: HashSet<u32> =
            listing.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        self.seen.retain(|pid, _| pids.contains(pid));
        let (now, first_round) = (Instant::now(), std::mem::take(&mut self.first_round));
        let mut due = |pid: u32| {
            let new = !self.seen.contains_key(&pid);
            let born = now.checked_sub(YOUNG).filter(|_| first_round).unwrap_or(now);
            let (first, last) = self.seen.entry(pid).or_insert((born, now));
            let due = new || now - *first < YOUNG || now - *last >= SECOND_LOOK;
            *last = if due { now } else { *last };
            due
        };
        let due =
            pids.into_iter().filter(|pid| due(*pid)).map(|pid| (pid, Hint::NewProgram)).collect();
        self.among(&due, followed)
    }

    /// As [`Self::newcomers`], of these alone.
    pub fn among(&self, hints: &HashMap<u32, Hint>, followed: impl Fn(u32) -> bool) -> Vec<Stat> {
        let own = [std::process::id(), self.client.pid];
        let is_new = |pid: &u32| hints[pid] == Hint::NewUser || !followed(*pid);
        let unknown = hints.keys().copied().filter(|pid| !own.contains(pid) && is_new(pid));
        let mut stats: Vec<_> = unknown.filter_map(|pid| proc::stat(Pid(pid))).collect();
        // Nor what the recorder itself runs, which a cgroup may hold too.
        stats.retain(|stat| stat.ppid as u32 != std::process::id());
        stats.sort_by_key(|stat| (stat.starttime, stat.pid));

        let mut in_cgroup = HashSet::new();
        if let Some(folder) = &self.cgroup {
            list_cgroup(&proc::path_of(folder), &mut in_cgroup);
        }
        let mut taken = HashSet::new();
        stats.retain(|stat| {
            let (pid, parent) = (Pid(stat.pid as u32), stat.ppid as u32);
            let Some(process) = Handle::started_at(pid, stat.starttime) else { return false };
            let trains = |slurm_job| trains(&process, slurm_job, hints[&pid.0]);
            let selected = || match &self.selection {
                Selection::Pid(_) if self.only_training => self.descends(stat) && trains(None),
                Selection::Pid(_) => self.is_named(pid),
                Selection::Cgroup(_) => {
                    in_cgroup.contains(&pid.0) && (!self.only_training || trains(None))
                }
                Selection::Netns(netns) => process.netns().ok() == Some(*netns) && trains(None),
                Selection::SlurmJob(id) => trains(Some(id)),
                Selection::All => trains(None),
            };
            let is_known = followed(pid.0) || followed(parent) || taken.contains(&parent);
            let wanted = (is_known || selected()) && self.client.check(&process).is_ok();
            wanted && taken.insert(pid.0)
        });
        stats
    }

    fn is_named(&self, pid: Pid) -> bool {
        self.process.as_ref().is_some_and(|root| root.pid == pid && root.stat().is_some())
    }

    /// Whether it is the named process or one of its descendants.
    fn descends(&self, stat: &Stat) -> bool {
        let parent = |pid: &Pid| Some(Pid(proc::stat(*pid)?.ppid as u32));
        let lineage = std::iter::successors(Some(Pid(stat.pid as u32)), parent);
        lineage.take(GENERATIONS).any(|pid| self.is_named(pid))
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

/// Whether a launcher gave it a rank, it is one, or it has loaded a library that trains.
fn trains(process: &Handle, slurm_job: Option<&str>, hint: Hint) -> bool {
    let read = |file| process.text(file).unwrap_or_default();
    let environ = read("environ");
    let variable = |name| proc::variable(&environ, name);
    if slurm_job.is_some() && variable("SLURM_JOB_ID") != slurm_job {
        return false;
    }
    let ranked =
        RANK_LAUNCHERS.iter().any(|[rank, size, _]| variable(rank).and(variable(size)).is_some());
    ranked
        || hint == Hint::TrainingLibrary
        || slurm_job.and(variable("SLURM_STEP_ID")).is_some()
        || command_line::script(&read("cmdline"))
            .is_some_and(|script| Framework::of_script(&script).is_some())
        || libraries::mapped(process).iter().any(|path| libraries::trains(path))
}
