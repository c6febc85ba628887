//! Gives each process a lasting id, and keeps what is known of those of the job.

use std::collections::{BTreeSet, HashMap, HashSet};

use nix::time::ClockId;
use ranksnoop_ebpf::HIDDEN_PID;

use super::invocation::Invocation;
use super::proc::{self, Handle};
use super::settings::{self, ConfPlaces};
use super::task::Task;
use super::viewpoint::Viewpoint;
use super::{command_line, now, read_clock};
use ranksnoop_capture::{
    Body, Event, HostTime, LaunchId, Pid, ProcessFacts, ProcessId, Status, Vendor,
};

const MOST_ANCESTORS: usize = 8;
const MOST_LOADED: usize = 32;

/// What it takes to find out more about one program of a job's process. None of it is recorded.
#[derive(Clone)]
pub struct Source {
    /// It changes at each `exec`.
    pub program: u64,
    pub viewpoint: Viewpoint,
    pub conf_places: ConfPlaces,
    /// The library whose file of settings has been read.
    pub conf_of: Option<Vendor>,
    /// The libraries that train, as the kernel saw them loaded.
    pub loaded: BTreeSet<String>,
}

#[derive(Default)]
pub struct Processes {
    /// By pid as the kernel side writes it, each with the clock tick at which it started.
    living: HashMap<u32, (ProcessId, u64)>,
    /// The latest description of each living process of the job.
    of_job: HashMap<ProcessId, ProcessFacts>,
    sources: HashMap<ProcessId, Source>,
    count: u32,
    programs: u64,
}

impl Processes {
    /// Describes a process anew. It is an outsider if it has no `launch`.
    pub fn introduce(&mut self, task: &Task, launch: Option<LaunchId>) -> ProcessFacts {
        let started = proc::ticks(task.started);
        let process = self.started_at(Pid(task.pid), started).unwrap_or_else(|| {
            self.count += 1;
            ProcessId(self.count)
        });
        self.living.insert(task.pid, (process, started));
        let mut facts = ProcessFacts {
            process,
            pid: Pid(task.pid & !HIDDEN_PID),
            outside: task.pid & HIDDEN_PID != 0,
            parent_pid: Pid(task.parent & !HIDDEN_PID),
            parent: self.known(task.parent).filter(|parent| *parent != process),
            uid: task.uid,
            name: task.name.clone(),
            executable: task.executable.clone(),
            script: None,
            started: since_boot(task.started),
            netns: task.netns,
            launch,
            environment: None,
            nccl_conf: Default::default(),
            flags: Default::default(),
            libraries: None,
        };
        let conf_places = task.invocation.as_ref().map(|known| complete(&mut facts, known));
        if launch.is_some() {
            self.programs += 1;
            let source = Source {
                program: self.programs,
                viewpoint: self.viewpoint_of(task),
                conf_places: conf_places.unwrap_or_default(),
                conf_of: None,
                loaded: BTreeSet::new(),
            };
            self.sources.insert(process, source);
            self.of_job.insert(process, facts.clone());
        }
        facts
    }

    pub fn viewpoint_of(&self, task: &Task) -> Viewpoint {
        let parent = |pid: &Pid| Some(self.of_job.get(&self.known(pid.0)?)?.parent_pid);
        let ancestors = std::iter::successors(Some(Pid(task.parent)), parent);
        Viewpoint::of(task, ancestors.take(MOST_ANCESTORS).collect())
    }

    pub fn note_loaded(&mut self, process: ProcessId, library: String) {
        let source = self.sources.get_mut(&process);
        if let Some(source) = source.filter(|source| source.loaded.len() < MOST_LOADED) {
            source.loaded.insert(library);
        }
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

    pub fn source(&self, process: ProcessId) -> Option<&Source> {
        self.sources.get(&process)
    }

    pub fn member_mut(&mut self, process: ProcessId) -> Option<(&mut ProcessFacts, &mut Source)> {
        self.of_job.get_mut(&process).zip(self.sources.get_mut(&process))
    }

    /// The id of a process that has been introduced.
    pub fn known(&self, pid: u32) -> Option<ProcessId> {
        self.living.get(&pid).map(|(id, _)| *id)
    }

    /// The same, if it is the one that started at this clock tick.
    pub fn started_at(&self, pid: Pid, tick: u64) -> Option<ProcessId> {
        self.living.get(&pid.0).filter(|(_, started)| *started == tick).map(|(id, _)| *id)
    }

    /// The clock tick at which a process that has been introduced started.
    pub fn start_of(&self, pid: Pid) -> Option<u64> {
        self.living.get(&pid.0).map(|(_, started)| *started)
    }

    pub fn launch_of(&self, process: ProcessId) -> Option<LaunchId> {
        self.of_job.get(&process)?.launch
    }

    /// Gives what was known of it, if it was of the job.
    pub fn forget(&mut self, process: ProcessId) -> Option<(ProcessFacts, Source)> {
        self.of_job.remove(&process).zip(self.sources.remove(&process))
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
        let task = Handle::open(Pid(pid)).as_ref().and_then(Task::glanced);
        let task = task.unwrap_or_else(|| Task::unknown(pid, read_clock(ClockId::CLOCK_BOOTTIME)));
        self.started_at(Pid(pid), proc::ticks(task.started)).unwrap_or_else(|| {
            let facts = self.introduce(&task, None);
            let process = facts.process;
            out.push(Event { t: now(), body: Body::Process(facts.into()) });
            process
        })
    }

    pub fn exit(&mut self, pid: u32, status: i32) -> Option<Body> {
        let (process, _) = self.living.remove(&pid)?;
        Some(Body::Exit { process, status: Status::from_wait(status) })
    }
}

/// Adds what the allow-lists pass of its arguments and, within the job, of its environment.
pub fn complete(facts: &mut ProcessFacts, invocation: &Invocation) -> ConfPlaces {
    facts.script = command_line::script(&invocation.cmdline);
    let (Some(environ), Some(_)) = (&invocation.environ, facts.launch) else {
        return ConfPlaces::default();
    };
    facts.environment = Some(settings::environment(environ));
    facts.flags = command_line::launcher_flags(&invocation.cmdline, environ);
    ConfPlaces::of(environ)
}

fn since_boot(boot_time: u64) -> HostTime {
    let age = read_clock(ClockId::CLOCK_BOOTTIME).saturating_sub(boot_time);
    HostTime(now().0.saturating_sub(age))
}
