//! Turns what the kernel and the host show into a capture's events.

mod adoption;
mod hardware;
mod records;
mod retirement;
mod stacks;
mod surveys;
mod syscall_hook;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use self::adoption::Adoption;
use self::surveys::Survey;
use super::client::Client;
use super::demand::Demand;
use super::jobs::Jobs;
use super::kernel::Kernel;
use super::ledger::{Ledgers, Moment};
use super::libraries::Inspector;
use super::lookups::{Lookups, Names};
use super::namespaces::View;
use super::proc::Handle;
use super::processes::Processes;
use super::protocol::{Hooks, JobNews, Reply, Request};
use super::scope::Scope;
use super::sockets::Sockets;
use super::stacks::Stacks;
use super::watched::Watched;
use super::{host, now, xid};
use ranksnoop_capture::{Body, Event, HostTime, LaunchId, Netns, Pid};

const REVIEW: Duration = Duration::from_millis(250);
const TICK: Duration = Duration::from_secs(1);
/// Counters are sampled each tick for this long after a connection opened or stalled, then every tenth.
const BUSY: Duration = Duration::from_secs(30);

pub struct Recorder {
    /// `None` where eBPF is denied.
    kernel: Option<Kernel>,
    hooks: Hooks,
    client: Client,
    demand: Demand,
    /// How many of `out` it has been told of.
    noticed: usize,
    /// Empty except for `watch`.
    jobs: Jobs,
    found: Vec<JobNews>,
    /// `watch` keeps its sockets' history between jobs, since a port may be taken before one starts.
    home: Option<Netns>,
    processes: Processes,
    sockets: Sockets,
    scope: Scope,
    lookups: Lookups,
    inspector: Inspector,
    ledgers: Option<Ledgers>,
    adoption: Adoption,
    watched: HashMap<Netns, Watched>,
    names: Names,
    /// With the time of its latest review. `None` with `--light`.
    stacks: Option<(Stacks, Instant)>,
    kernel_log: Option<xid::Log>,
    /// Wanted once the records so far are handled.
    surveys: Vec<(Netns, Survey)>,
    launches: u32,
    wrappers: Vec<(Handle, LaunchId)>,
    /// A process has been asked to stop, so its sockets' counters are wanted at once.
    sample_due: bool,
    ticks: u64,
    last_tick: Instant,
    last_review: Instant,
    last_activity: Instant,
    out: Vec<Event>,
    warnings: Vec<String>,
}

impl Recorder {
    pub fn new(mut kernel: Option<Kernel>, client: Client, hooks: Hooks) -> Self {
        let mut sockets = Sockets::default();
        sockets.hooked_since = (hooks != Hooks::Light).then_some(HostTime(0));
        let ledger = kernel.as_mut().and_then(|kernel| kernel.ledger.take());
        Self {
            ledgers: ledger.map(|loaded| Ledgers::start(loaded, client)),
            kernel,
            hooks,
            client,
            demand: Demand::default(),
            noticed: 0,
            jobs: Jobs::default(),
            found: Vec::new(),
            home: None,
            processes: Processes::default(),
            sockets,
            scope: Scope::default(),
            lookups: Lookups::default(),
            inspector: Inspector::start(),
            adoption: Adoption::default(),
            watched: HashMap::new(),
            names: Names::default(),
            stacks: (hooks != Hooks::Light).then(|| (Stacks::new(client), Instant::now())),
            kernel_log: xid::Log::open(),
            surveys: Vec::new(),
            launches: 0,
            wrappers: Vec::new(),
            sample_due: false,
            ticks: 0,
            last_tick: Instant::now(),
            last_review: Instant::now(),
            last_activity: Instant::now(),
            out: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// Does what is asked, or else a moment's recording.
    pub fn step(&mut self, request: Option<Request>) -> Vec<Reply> {
        let ticks = self.ticks;
        let answer = match request {
            Some(Request::Launch { pid, program }) => {
                Some(Reply::launched(self.launch(pid, program)))
            }
            Some(Request::Attach(selection)) => Some(Reply::attached(self.attach(selection))),
            Some(Request::Sync) => {
                self.tick(true, true);
                Some(Reply::Synced)
            }
            Some(Request::Start(_)) | None => {
                self.record();
                None
            }
        };
        let retires = self.hooks == Hooks::Watch && self.ticks > ticks;
        let retired = if retires { self.retire() } else { Vec::new() };
        self.read_stacks(answer.as_ref());
        self.notice_set_ups();
        self.noticed = 0;
        // Ahead of the events, so that no capture, however it is cut, has a gap without its count.
        let kernel = self.kernel.iter_mut().filter(|_| !self.out.is_empty());
        let losses: Vec<_> = kernel.flat_map(Kernel::new_losses).collect();
        let losses = losses.into_iter().map(|body| Event { t: now(), body });
        let warnings = self.warnings.drain(..).map(Reply::Warning);
        let events = losses.chain(self.out.drain(..)).map(Reply::Event);
        let (found, retired) = (self.found.drain(..), retired.into_iter().map(Reply::Job));
        found.map(Reply::Job).chain(events).chain(retired).chain(warnings).chain(answer).collect()
    }

    fn launch(&mut self, pid: Pid, program: String) -> Result<LaunchId> {
        let wrapper = self.client.open(pid)?;
        self.demand.is_wrapped = true;
        self.demand.linger(now());
        self.hook(true);
        let netns = self.watch(&wrapper).context("cannot list the existing sockets")?;
        self.survey();
        let launch = self.new_launch(program, netns, false);
        self.kernel.as_mut().context("no eBPF programs are loaded")?.follow(&wrapper, launch)?;
        self.wrappers.retain(|(wrapper, _)| wrapper.has_running_thread());
        self.wrappers.push((wrapper, launch));
        Ok(launch)
    }

    fn new_launch(&mut self, program: String, netns: Netns, attached: bool) -> LaunchId {
        self.launches += 1;
        let launch = LaunchId(self.launches);
        self.out.push(Event { t: now(), body: Body::Launch { launch, program, netns, attached } });
        launch
    }

    /// Starts watching the process's namespace, or takes its view of one already watched.
    fn watch(&mut self, process: &Handle) -> Result<Netns> {
        let view = View::of(process)?;
        let netns = view.netns;
        if let Some(watched) = self.watched.get_mut(&netns) {
            watched.look_through(view);
            return Ok(netns);
        }
        self.kernel.iter_mut().try_for_each(|kernel| kernel.watch(netns))?;
        for keyword in ["search", "domain"] {
            self.names.search_domains.extend(host::resolver_setting(&view.root, keyword));
        }
        view.inside(host::name).iter().for_each(|name| self.names.add(name));
        let mut watched = Watched::new(view);
        watched.refresh(&self.names.given, false, &mut self.out);
        self.watched.insert(netns, watched);
        self.surveys.push((netns, Survey::Everything));
        Ok(netns)
    }

    fn record(&mut self) {
        let is_behind = self.drain();
        self.follow_hints();
        self.notice_set_ups();
        if !is_behind {
            match &mut self.kernel {
                Some(kernel) => kernel.wait(),
                None => std::thread::sleep(REVIEW / 4),
            }
        }
        if std::mem::take(&mut self.sample_due) && self.scope.has_live_sockets() {
            self.sample();
        }
        self.survey();
        self.note_libraries(false);
        if self.last_tick.elapsed() >= TICK {
            self.ticks += 1;
            self.tick(self.last_activity.elapsed() < BUSY || self.ticks.is_multiple_of(10), false);
        } else if self.last_review.elapsed() >= REVIEW || self.scope.is_crowded() {
            self.review();
        }
    }

    fn note_libraries(&mut self, wait: bool) {
        for (process, libraries) in self.inspector.finished(wait) {
            let event = self.processes.add_libraries(process, libraries);
            event.into_iter().for_each(|event| self.scope.admit(event, &mut self.out));
        }
    }

    fn sample_ledgers(&mut self, moment: Moment, at: HostTime) {
        let Some(ledgers) = &mut self.ledgers else { return };
        let events = ledgers.sample(moment, at, |pid, tick| self.processes.started_at(pid, tick));
        events.into_iter().for_each(|event| self.scope.admit(event, &mut self.out));
    }

    fn review(&mut self) {
        self.last_review = Instant::now();
        self.search();
        self.review_hook();
        self.note_hardware();
        if self.scope.review(now(), &mut self.out) {
            self.watched.values_mut().for_each(|watched| watched.stale = true);
        }
    }

    /// Brings everything up to date, so that a `Tick` vouches for all before its time.
    fn tick(&mut self, sample: bool, wait: bool) {
        self.last_tick = Instant::now();
        let t = now();
        while self.drain() && self.last_tick.elapsed() < TICK {}
        if self.kernel.is_none() {
            self.surveys.extend(self.watched.keys().map(|netns| (*netns, Survey::Changes)));
        }
        self.survey();
        self.review();
        let mut overdue = Vec::new();
        self.lookups.report_overdue(t, &mut overdue);
        overdue.into_iter().for_each(|event| self.admit(event));
        self.sockets.forget_the_departed();
        if sample && self.scope.has_live_sockets() {
            self.sample();
        }
        self.sample_ledgers(if wait { Moment::Sync } else { Moment::Tick }, t);
        self.note_libraries(wait);
        for watched in self.watched.values_mut() {
            watched.examined.clear();
            watched.refresh(&self.names.given, wait, &mut self.out);
        }
        self.out.push(Event { t, body: Body::Tick });
    }
}
