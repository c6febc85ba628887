//! Gives each process a lasting id, and completes the kernel's description from /proc.

use std::collections::HashMap;
use std::fs;

use nix::time::ClockId;
use ranksnoop_ebpf::{HIDDEN_PID, TaskRecord};

use super::namespaces::{self, Root};
use super::{now, proc, read_clock, settings};
use crate::capture::{
    Body, Event, HostTime, LaunchId, Libraries, Netns, Pid, ProcessFacts, ProcessId, Status,
};

/// /proc gives start times in clock ticks. Two that are closer than this are the same.
const SAME_START: u64 = 20_000_000;

#[derive(Default)]
pub struct Processes {
    /// By pid as the kernel side writes it.
    living: HashMap<u32, (ProcessId, HostTime)>,
    /// The latest description of each living process of the job.
    of_job: HashMap<ProcessId, ProcessFacts>,
    count: u32,
}

impl Processes {
    pub fn introduce(&mut self, task: &TaskRecord, out: &mut Vec<Event>) {
        let mut parts: Vec<_> =
            task.path.iter().map(|part| text(part)).filter(|p| !p.is_empty()).collect();
        parts.reverse();
        let mut facts = self.facts(task.head.pid, task.parent, since_boot(task.started));
        facts.uid = task.uid;
        facts.name = text(&task.name);
        facts.executable = (!parts.is_empty()).then(|| format!("/{}", parts.join("/")));
        facts.netns = Netns(task.netns);
        // The record may have been written just before the process was adopted.
        let adopted = self.of_job.get(&facts.process).and_then(|known| known.launch);
        facts.launch = (task.launch != 0).then_some(LaunchId(task.launch)).or(adopted);
        // The process may have moved on to another program, or be gone.
        if let Some(executable) = executable(facts.pid).filter(|_| !facts.outside)
            && parts.last().is_some_and(|name| executable.contains(name.as_str()))
        {
            facts.executable = Some(executable);
            complete(&mut facts);
        }
        out.push(self.announce(HostTime(task.head.time), facts));
    }

    fn announce(&mut self, t: HostTime, facts: ProcessFacts) -> Event {
        if facts.launch.is_some() {
            self.of_job.insert(facts.process, facts.clone());
        }
        Event { t, body: Body::Process(facts.into()) }
    }

    pub fn add_libraries(&mut self, process: ProcessId, libraries: Libraries) -> Option<Event> {
        let facts = self
            .of_job
            .get_mut(&process)
            .filter(|facts| facts.libraries.as_ref() != Some(&libraries))?;
        facts.libraries = Some(libraries);
        Some(Event { t: now(), body: Body::Process(facts.clone().into()) })
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.of_job.remove(&process);
    }

    /// The id of a process, which is described from /proc if the kernel has not introduced it.
    pub fn id(&mut self, pid: u32, out: &mut Vec<Event>) -> ProcessId {
        match self.living.get(&pid) {
            Some((id, _)) => *id,
            None => self.look_up(pid, None, out),
        }
    }

    /// Like [`Self::id`], but it notices that a pid has been reused. With `launch` it joins the job.
    pub fn look_up(
        &mut self,
        pid: u32,
        launch: Option<LaunchId>,
        out: &mut Vec<Event>,
    ) -> ProcessId {
        let process = procfs::process::Process::new(pid as i32);
        let stat = process.as_ref().ok().and_then(|process| process.stat().ok());
        let tick = 1_000_000_000 / procfs::ticks_per_second();
        let started = stat.as_ref().map_or_else(now, |stat| since_boot(stat.starttime * tick));
        let known = self.count;
        let mut facts = self.facts(pid, stat.as_ref().map_or(0, |stat| stat.ppid as u32), started);
        let id = facts.process;
        if self.count > known || launch.is_some() {
            facts.launch = launch;
            facts.name = stat.map_or_else(|| "unknown".into(), |stat| stat.comm);
            facts.uid = process.and_then(|process| process.uid()).unwrap_or(u32::MAX);
            facts.executable = executable(facts.pid);
            facts.netns = Netns(namespaces::inode(pid, "net").unwrap_or(0));
            complete(&mut facts);
            out.push(self.announce(now(), facts));
        }
        id
    }

    pub fn exit(&mut self, pid: u32, status: i32) -> Option<Body> {
        let (process, _) = self.living.remove(&pid)?;
        Some(Body::Exit { process, status: Status::from_wait(status) })
    }

    /// A description with the identity filled in.
    fn facts(&mut self, pid: u32, parent: u32, started: HostTime) -> ProcessFacts {
        let same = self.living.get(&pid).filter(|known| known.1.0.abs_diff(started.0) < SAME_START);
        let process = same.map(|known| known.0).unwrap_or_else(|| {
            self.count += 1;
            ProcessId(self.count)
        });
        self.living.insert(pid, (process, started));
        ProcessFacts {
            process,
            pid: Pid(pid & !HIDDEN_PID),
            outside: pid & HIDDEN_PID != 0,
            parent_pid: Pid(parent & !HIDDEN_PID),
            parent: self.living.get(&parent).map(|known| known.0).filter(|id| *id != process),
            uid: 0,
            name: String::new(),
            executable: None,
            script: None,
            started,
            netns: Netns(0),
            launch: None,
            environment: None,
            nccl_conf: Default::default(),
            flags: Default::default(),
            libraries: None,
        }
    }
}

/// Adds what only /proc has. An outsider's environment is never read.
fn complete(facts: &mut ProcessFacts) {
    let read = |file| proc::text(facts.pid, file);
    let environ = facts.launch.and_then(|_| read("environ"));
    // Both read as empty once the process is dying, and only an environment can really be empty.
    let Some(cmdline) = read("cmdline").filter(|cmdline| !cmdline.is_empty()) else { return };
    facts.script = settings::script(&cmdline);
    if let Some(environ) = environ {
        let settings = settings::from_environ(&environ, Root::of(facts.pid).ok().as_ref());
        facts.environment = Some(settings.environment);
        facts.nccl_conf = settings.nccl_conf;
        if facts.is_torchrun() {
            facts.flags = settings::flags(&cmdline);
        }
    }
}

fn executable(pid: Pid) -> Option<String> {
    Some(fs::read_link(format!("/proc/{pid}/exe")).ok()?.to_string_lossy().into())
}

fn since_boot(boot_time: u64) -> HostTime {
    let age = read_clock(ClockId::CLOCK_BOOTTIME).saturating_sub(boot_time);
    HostTime(now().0.saturating_sub(age))
}

fn text(terminated: &[u8]) -> String {
    String::from_utf8_lossy(terminated.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}
