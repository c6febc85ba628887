//! Gives each process a lasting id, and completes the kernel's description from /proc.

use std::collections::{HashMap, HashSet};

use nix::time::ClockId;
use ranksnoop_ebpf::{HIDDEN_PID, TaskRecord};

use super::invocation::Invocation;
use super::job_files::Root;
use super::libraries::Inspection;
use super::proc::Handle;
use super::{command_line, now, read_clock, settings};
use ranksnoop_capture::{
    Body, Event, HostTime, LaunchId, Netns, Pid, ProcessFacts, ProcessId, Status, Vendor,
};

#[derive(Default)]
pub struct Processes {
    /// By pid as the kernel side writes it, each with the clock tick at which it started.
    living: HashMap<u32, (ProcessId, u64)>,
    /// The latest description of each living process of the job.
    of_job: HashMap<ProcessId, ProcessFacts>,
    count: u32,
}

impl Processes {
    pub fn introduce(&mut self, task: &TaskRecord, out: &mut Vec<Event>) {
        let mut parts: Vec<_> =
            task.path.iter().map(|part| text(part)).filter(|p| !p.is_empty()).collect();
        parts.reverse();
        let mut facts = self.facts(task.head.pid, task.parent, task.started);
        facts.uid = task.uid;
        facts.name = text(&task.name);
        facts.executable = (!parts.is_empty()).then(|| format!("/{}", parts.join("/")));
        facts.netns = Netns(task.netns);
        // The record may have been written just before the process was adopted.
        let adopted = self.of_job.get(&facts.process).and_then(|known| known.launch);
        facts.launch = (task.launch != 0).then_some(LaunchId(task.launch)).or(adopted);
        // The process may have moved on to another program, or be gone.
        if !facts.outside
            && let Some(process) = Handle::started_at(facts.pid, task.started / tick())
            && let Some(executable) = process.link("exe")
            && parts.last().is_some_and(|name| executable.contains(name.as_str()))
        {
            facts.executable = Some(executable);
            let invocation = match facts.launch {
                Some(_) => Invocation::of_member(&process),
                None => Invocation::of_outsider(&process),
            };
            complete(&mut facts, &process, invocation.ok());
        }
        out.push(self.announce(HostTime(task.head.time), facts));
    }

    fn announce(&mut self, t: HostTime, facts: ProcessFacts) -> Event {
        if facts.launch.is_some() {
            self.of_job.insert(facts.process, facts.clone());
        }
        Event { t, body: Body::Process(facts.into()) }
    }

    pub fn add_libraries(&mut self, process: ProcessId, found: Inspection) -> Option<Event> {
        let Inspection { libraries, rccl_conf } = found;
        let facts = self
            .of_job
            .get_mut(&process)
            .filter(|facts| facts.libraries.as_ref() != Some(&libraries))?;
        facts.libraries = Some(libraries);
        if let Some(settings) = rccl_conf {
            facts.nccl_conf = settings;
        }
        Some(Event { t: now(), body: Body::Process(facts.clone().into()) })
    }

    /// A process of the job, unless it has ended.
    pub fn open(&self, process: ProcessId) -> Option<Handle> {
        let pid = self.of_job.get(&process)?.pid;
        let (_, started) = self.living.get(&pid.0).filter(|(id, _)| *id == process)?;
        Handle::started_at(pid, *started)
    }

    pub fn of_job(&self) -> &HashMap<ProcessId, ProcessFacts> {
        &self.of_job
    }

    /// The id of a process that has been introduced.
    pub fn known(&self, pid: u32) -> Option<ProcessId> {
        self.living.get(&pid).map(|(id, _)| *id)
    }

    /// The same, if it is the one that started at this clock tick.
    pub fn started_at(&self, pid: Pid, tick: u64) -> Option<ProcessId> {
        self.living.get(&pid.0).filter(|(_, started)| *started == tick).map(|(id, _)| *id)
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.of_job.remove(&process);
    }

    /// Each is described anew if it is met again.
    pub fn forget_outsiders(&mut self, outsiders: &HashSet<ProcessId>) {
        self.living.retain(|_, (process, _)| !outsiders.contains(process));
    }

    /// The id of a process, which is described from /proc if the kernel has not introduced it.
    pub fn id(&mut self, pid: u32, out: &mut Vec<Event>) -> ProcessId {
        self.known(pid).unwrap_or_else(|| self.look_up(pid, out))
    }

    /// Like [`Self::id`], but it notices that a pid has been reused.
    pub fn look_up(&mut self, pid: u32, out: &mut Vec<Event>) -> ProcessId {
        let process = Handle::open(Pid(pid));
        let invocation = || Invocation::of_outsider(process.as_ref()?).ok();
        self.describe(pid, process.as_ref(), None, invocation, out)
    }

    /// Describes a running process as one of the job's.
    pub fn adopt(
        &mut self,
        process: &Handle,
        launch: LaunchId,
        invocation: Option<Invocation>,
        out: &mut Vec<Event>,
    ) -> ProcessId {
        self.describe(process.pid.0, Some(process), Some(launch), || invocation, out)
    }

    fn describe(
        &mut self,
        pid: u32,
        process: Option<&Handle>,
        launch: Option<LaunchId>,
        invocation: impl FnOnce() -> Option<Invocation>,
        out: &mut Vec<Event>,
    ) -> ProcessId {
        let stat = process.and_then(Handle::stat);
        let started = stat.as_ref().map(|stat| stat.starttime * tick());
        let started = started.unwrap_or_else(|| read_clock(ClockId::CLOCK_BOOTTIME));
        let known = self.count;
        let mut facts = self.facts(pid, stat.as_ref().map_or(0, |stat| stat.ppid as u32), started);
        let id = facts.process;
        if self.count > known || launch.is_some() {
            facts.launch = launch;
            facts.name = stat.map_or_else(|| "unknown".into(), |stat| stat.comm);
            facts.uid = process.and_then(Handle::status).map_or(u32::MAX, |status| status.euid);
            if let Some(process) = process {
                facts.executable = process.link("exe");
                facts.netns = process.netns().unwrap_or(Netns(0));
                complete(&mut facts, process, invocation());
            }
            out.push(self.announce(now(), facts));
        }
        id
    }

    pub fn exit(&mut self, pid: u32, status: i32) -> Option<Body> {
        let (process, _) = self.living.remove(&pid)?;
        Some(Body::Exit { process, status: Status::from_wait(status) })
    }

    /// A description with the identity filled in. `started` is in nanoseconds since boot.
    fn facts(&mut self, pid: u32, parent: u32, started: u64) -> ProcessFacts {
        let same = self.living.get(&pid).filter(|known| known.1 == started / tick());
        let process = same.map(|known| known.0).unwrap_or_else(|| {
            self.count += 1;
            ProcessId(self.count)
        });
        self.living.insert(pid, (process, started / tick()));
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
            started: since_boot(started),
            netns: Netns(0),
            launch: None,
            environment: None,
            nccl_conf: Default::default(),
            flags: Default::default(),
            libraries: None,
        }
    }
}

/// Adds what only /proc has.
fn complete(facts: &mut ProcessFacts, process: &Handle, invocation: Option<Invocation>) {
    let Some(Invocation { cmdline, environ }) = invocation else { return };
    facts.script = command_line::script(&cmdline);
    if let Some(environ) = environ {
        // Until it is seen to have loaded RCCL.
        let settings =
            settings::from_environ(&environ, Root::of(process).ok().as_ref(), Vendor::Nvidia);
        facts.environment = Some(settings.environment);
        facts.nccl_conf = settings.nccl_conf;
        facts.flags = command_line::launcher_flags(&cmdline, &environ);
    }
}

/// The nanoseconds in the unit of /proc's start times.
fn tick() -> u64 {
    1_000_000_000 / procfs::ticks_per_second()
}

fn since_boot(boot_time: u64) -> HostTime {
    let age = read_clock(ClockId::CLOCK_BOOTTIME).saturating_sub(boot_time);
    HostTime(now().0.saturating_sub(age))
}

fn text(terminated: &[u8]) -> String {
    String::from_utf8_lossy(terminated.split(|byte| *byte == 0).next().unwrap_or_default()).into()
}
