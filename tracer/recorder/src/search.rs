//! Finds the selected processes in /proc, now and as they appear. Each look is an errand.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::client::Client;
use super::errands::Errands;
use super::proc::Handle;
use super::selection::{Hint, Selector};
use super::task::{FileTree, Task};
use super::threads::{self, Thread};
use ranksnoop_capture::Pid;

/// A process is looked at each time for this long, since it loads its libraries as it starts.
const YOUNG: Duration = Duration::from_secs(30);
/// And then this often, since a notebook or a Ray worker may begin to train at any time.
const SECOND_LOOK: Duration = Duration::from_secs(15);
/// A child waits this long for the look at its parent, whose launch it would join.
const PARENT_WAIT: Duration = Duration::from_secs(2);

/// A running process that is to join the job.
pub struct Newcomer {
    pub process: Handle,
    pub task: Task,
    pub threads: Vec<Thread>,
}

/// A process that the client may trace.
struct Sighting {
    parent: u32,
    started: u64,
    /// If the selection takes it.
    newcomer: Option<Box<Newcomer>>,
}

struct Look {
    since: Instant,
    /// What has happened to the process since.
    again: Option<Hint>,
}

pub struct Search {
    pub selector: Arc<Selector>,
    client: Client,
    errands: Errands<(u32, Option<Sighting>)>,
    under_way: HashMap<u32, Look>,
    /// By start time and pid, so that parents come first.
    sightings: BTreeMap<(u64, u32), Sighting>,
    /// When each pid was first seen, and last looked at.
    seen: HashMap<u32, (Instant, Instant)>,
}

impl Search {
    pub fn new(selector: Selector, client: Client) -> nix::Result<Self> {
        let (selector, errands) = (selector.into(), Errands::new()?);
        let (under_way, sightings, seen) = Default::default();
        Ok(Self { selector, client, errands, under_way, sightings, seen })
    }

    pub fn bell(&self) -> BorrowedFd<'_> {
        self.errands.bell()
    }

    /// Starts a look at each process that is not `followed`, if one is due.
    pub fn look_around(&mut self, followed: impl Fn(u32) -> bool) {
        let listing = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids: HashSet<u32> =
            listing.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        let (now, is_first_round) = (Instant::now(), self.seen.is_empty());
        self.seen.retain(|pid, _| pids.contains(pid));
        let born = now.checked_sub(YOUNG).filter(|_| is_first_round).unwrap_or(now);
        let mut due = Vec::new();
        for pid in pids {
            let is_new = !self.seen.contains_key(&pid);
            let (first, last) = self.seen.entry(pid).or_insert((born, now));
            if is_new || now - *first < YOUNG || now - *last >= SECOND_LOOK {
                *last = now;
                due.extend((!followed(pid)).then_some((pid, Hint::NewProgram)));
            }
        }
        self.look_at(due);
    }

    pub fn look_at(&mut self, hints: Vec<(u32, Hint)>) {
        let in_cgroup = self.selector.in_cgroup();
        for (pid, hint) in hints {
            if let Some(look) = self.under_way.get_mut(&pid) {
                look.again = look.again.max(Some(hint));
            } else if let Some((process, uid)) = self.candidate(pid) {
                let (selector, client) = (self.selector.clone(), self.client);
                let is_in_cgroup = in_cgroup.contains(&pid);
                let look = move || (pid, sight(process, &selector, client, hint, is_in_cgroup));
                self.errands.start(uid, look);
                self.under_way.insert(pid, Look { since: Instant::now(), again: None });
            }
        }
    }

    /// With its user, if that is the client's to trace.
    fn candidate(&self, pid: u32) -> Option<(Handle, u32)> {
        let process = Handle::open(Pid(pid))?;
        let status = process.status()?;
        // A cgroup may hold the recorder and what it runs.
        let is_own = [pid, status.ppid as u32].contains(&std::process::id());
        let is_allowed = [0, status.ruid].contains(&self.client.uid);
        (is_allowed && !is_own && pid != self.client.pid).then_some((process, status.ruid))
    }

    /// The next process to adopt, parents first. Looks are waited for as by [`Errands::next`].
    pub fn next(&mut self, patience: Duration, followed: impl Fn(u32) -> bool) -> Option<Newcomer> {
        loop {
            while let Some((pid, sighting)) = self.errands.next(patience) {
                self.sightings.extend(sighting.map(|one| ((one.started, pid), one)));
                if let Some(hint) = self.under_way.remove(&pid).and_then(|look| look.again) {
                    self.look_at(vec![(pid, hint)]);
                }
            }
            let ((_, pid), sighting) = self.next_sighting()?;
            match sighting.newcomer {
                _ if followed(pid) => {}
                Some(newcomer) => return Some(*newcomer),
                None if followed(sighting.parent) => self.look_at(vec![(pid, Hint::Child)]),
                None => {}
            }
        }
    }

    /// The oldest whose parent has been decided on.
    fn next_sighting(&mut self) -> Option<((u64, u32), Sighting)> {
        let mut undecided = HashSet::new();
        let (key, _) = self.sightings.iter().find(|((_, pid), Sighting { parent, .. })| {
            let waits = undecided.contains(parent)
                || self.under_way.get(parent).is_some_and(|one| one.since.elapsed() < PARENT_WAIT);
            undecided.extend(waits.then_some(*pid));
            !waits
        })?;
        self.sightings.remove_entry(&key.clone())
    }
}

fn sight(
    process: Handle,
    selector: &Selector,
    client: Client,
    hint: Hint,
    is_in_cgroup: bool,
) -> Option<Sighting> {
    client.check(&process).ok()?;
    let invocation = selector.take(&process, hint, is_in_cgroup);
    let task = Task { invocation, ..Task::glanced(&process)? };
    let (parent, started) = (task.parent, task.started);
    let newcomer = (task.invocation.is_some() || hint == Hint::Child).then(|| {
        let task = Task { file_tree: FileTree::of(&process), ..task };
        Newcomer { threads: threads::of(&process), process, task }.into()
    });
    Some(Sighting { parent, started, newcomer })
}
