//! Takes processes that are already running into the job.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use procfs::process::Stat;

use super::Recorder;
use crate::invocation::{Invocation, Unreadable};
use crate::jobs::Origin;
use crate::libraries::Occasion;
use crate::proc::Handle;
use crate::protocol::{Hooks, Selection};
use crate::selection::{Hint, Selector};
use crate::{namespaces, now, proc, threads};
use ranksnoop_capture::{Body, Event, LaunchId, Netns, Pid, ProcessId};

const ENDED: &str = "it ended during the snapshot";
/// Between looks at every process, where the kernel says which to look at.
const BETWEEN_SEARCHES: Duration = Duration::from_secs(5);

struct Adopted {
    launch: LaunchId,
    /// Its parent is not in the job, so its end is the launch's.
    leads: bool,
    started: u64,
}

#[derive(Default)]
pub struct Adoption {
    selector: Option<Selector>,
    by_pid: HashMap<u32, Adopted>,
    /// The processes to look at next.
    hints: HashMap<u32, Hint>,
    next_search: Option<Instant>,
}

impl Adoption {
    pub fn hint(&mut self, pid: u32, hint: Hint) {
        let known = self.hints.entry(pid).or_insert(hint);
        *known = hint.max(*known);
    }

    /// The end of a launch, if this exit is that.
    pub fn exit(&mut self, pid: u32, exit: &Body) -> Option<Body> {
        let (Adopted { launch, .. }, Body::Exit { status, .. }) =
            (self.by_pid.remove(&pid).filter(|adopted| adopted.leads)?, exit)
        else {
            return None;
        };
        Some(Body::LaunchEnd { launch, status: Some(*status) })
    }

    /// The same for exits that no hook has reported.
    fn vanished(&mut self) -> Vec<Body> {
        let lives = |pid: u32, started| {
            proc::stat(Pid(pid))
                .is_some_and(|stat| stat.starttime == started && proc::is_alive(&stat))
        };
        let gone = self.by_pid.extract_if(|pid, adopted| !lives(*pid, adopted.started));
        gone.filter(|(_, adopted)| adopted.leads)
            .map(|(_, adopted)| Body::LaunchEnd { launch: adopted.launch, status: None })
            .collect()
    }
}

impl Recorder {
    /// Returns how many processes there are to begin with.
    pub(super) fn attach(&mut self, selection: Selection) -> Result<usize> {
        let only_training = self.hooks == Hooks::Watch;
        if let Some(kernel) = self.kernel.as_mut().filter(|_| only_training) {
            let home = match selection {
                Selection::Netns(netns) if self.client.uid == 0 => netns,
                _ => Netns(namespaces::inode("self", "net")?),
            };
            kernel.watch(*self.home.insert(home))?;
        }
        let selector = self.adoption.selector.insert(Selector::new(selection, self.client)?);
        selector.only_training = only_training;
        let count = self.search();
        self.tick(true, true);
        Ok(count)
    }

    fn launch_of(&self, pid: u32) -> Option<LaunchId> {
        let adopted = self.adoption.by_pid.get(&pid).map(|adopted| adopted.launch);
        adopted.or_else(|| self.kernel.as_ref()?.launch_of(pid))
    }

    /// Looks at every process, if that is due. Returns how many it has found.
    pub(super) fn search(&mut self) -> usize {
        if self.adoption.next_search > Some(Instant::now()) {
            return 0;
        }
        let Some(mut selector) = self.adoption.selector.take() else { return 0 };
        match &self.kernel {
            None => self
                .out
                .extend(self.adoption.vanished().into_iter().map(|body| Event { t: now(), body })),
            Some(kernel) if kernel.hooks_loading && self.hooks == Hooks::Watch => {
                self.adoption.next_search = Some(Instant::now() + BETWEEN_SEARCHES);
            }
            Some(_) => {}
        }
        let newcomers = selector.newcomers(|pid| self.launch_of(pid).is_some());
        self.adoption.selector = Some(selector);
        self.adopt(&newcomers)
    }

    pub(super) fn follow_hints(&mut self) {
        let hints = std::mem::take(&mut self.adoption.hints);
        let Some(selector) = self.adoption.selector.as_ref().filter(|_| !hints.is_empty()) else {
            return;
        };
        let newcomers = selector.among(&hints, |pid| self.launch_of(pid).is_some());
        if self.adopt(&newcomers) > 0 {
            // They may have children already.
            self.adoption.next_search = None;
        }
    }

    fn adopt(&mut self, newcomers: &[Stat]) -> usize {
        if !newcomers.is_empty() {
            self.demand.linger(now());
            self.hook(true);
        }
        let (mut adopted, mut put_off) = (Vec::new(), Vec::new());
        for stat in newcomers {
            let follows_parent = put_off.contains(&stat.ppid);
            match if follows_parent { Ok(None) } else { self.adopt_one(stat) } {
                Ok(Some(process)) => adopted.push(process),
                Ok(None) => {
                    put_off.push(stat.pid);
                    self.adoption.hint(stat.pid as u32, Hint::NewProgram);
                }
                // One that comes and goes later on was never part of what the user asked about.
                Err(_) if self.ticks > 0 => {}
                Err(error) => self
                    .warnings
                    .push(format!("{} (pid {}) is left out: {error:#}", stat.comm, stat.pid)),
            }
        }
        if !adopted.is_empty() {
            self.survey();
            self.scope.review(now(), &mut self.out);
            self.last_activity = Instant::now();
        }
        for process in &adopted {
            let Some(handle) = self.processes.open(*process) else { continue };
            self.inspect(*process, Occasion::Attached);
            let threads =
                threads::folded(threads::of(&handle), |inode| self.sockets.with_inode(inode));
            self.out.push(Event { t: now(), body: Body::Threads { process: *process, threads } });
        }
        adopted.len() + put_off.len()
    }

    /// `None` amid `exec`: a launch is named, and joins a job, by what is read of it here.
    fn adopt_one(&mut self, stat: &Stat) -> Result<Option<ProcessId>> {
        let pid = Pid(stat.pid as u32);
        let handle = Handle::started_at(pid, stat.starttime).context(ENDED)?;
        let netns = match self.watch(&handle) {
            Err(_) if handle.netns().is_err() => anyhow::bail!(ENDED),
            netns => netns?,
        };
        // It may have run a setuid program since it was selected.
        self.client.check(&handle)?;
        let earlier = match Invocation::of_member(&handle) {
            Err(Unreadable::AmidExec) => return Ok(None),
            read => read.ok(),
        };
        let uid = handle.status().context(ENDED)?.ruid;
        let inherited =
            self.launch_of(stat.ppid as u32).filter(|launch| !self.jobs.is_left_by(*launch, uid));
        let launch = inherited.unwrap_or(LaunchId(self.launches + 1));
        self.kernel.iter_mut().try_for_each(|kernel| kernel.adopt(&handle, launch))?;
        self.ledgers.iter().for_each(|ledgers| ledgers.adopt(handle.clone()));
        let mut events = Vec::new();
        // The kernel reports only an `exec` that ends from here on.
        let invocation = Invocation::of_member(&handle).ok().or(earlier);
        let process = self.processes.adopt(&handle, launch, invocation, &mut events);
        if let (None, Some(Event { body: Body::Process(facts), .. })) = (inherited, events.last()) {
            self.new_launch(facts.program().into(), netns, true);
            if let (Hooks::Watch, Some(watched)) = (self.hooks, self.watched.get(&netns)) {
                let origin = Origin::of(&handle, facts, watched.host_name());
                let living = self.living_launches();
                self.found.push(self.jobs.add(launch, origin, &living));
            }
        }
        self.adoption
            .by_pid
            .insert(pid.0, Adopted { launch, leads: inherited.is_none(), started: stat.starttime });
        events.into_iter().for_each(|event| self.admit(event));
        if inherited.is_none() {
            self.demand.note_found(process, now());
        }
        self.scope.release_process(process, &mut self.out);
        Ok(Some(process))
    }
}
