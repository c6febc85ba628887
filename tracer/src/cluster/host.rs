//! The controller's side of one host, on a thread of its own: from the dial to the capture's end.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::bootstrap::Bootstrap;
use super::channel::{Channel, GRACE, Heard};
use super::hostlist::HostName;
use super::protocol::{Answer, BETWEEN_PULSES, FromHost, LONGEST_SILENCE, Order, View};
use super::route::{self, Route};
use crate::session::journal::Journal;
use crate::terminal;
use ranksnoop_capture::Body;
use ranksnoop_diagnosis::rules::words;

/// The others wait this long for a host's first word. It may still join them later.
const AWAITED_DIALLING: Duration = Duration::from_secs(5);
/// The same for each later step, and at the end. A reading of stacks may take 8 s.
const AWAITED_WORKING: Duration = Duration::from_secs(15);
/// The others record after this long from its dial, however steadily it takes its copy.
const AWAITED_IN_ALL: Duration = Duration::from_secs(30);
/// For the rest of a capture, from a host that keeps sending.
const LONGEST_ENDING: Duration = Duration::from_secs(60);
const MOST_DIALS: u32 = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    Queued,
    Dialling,
    Starting,
    /// Its agent has been at work since then.
    Ready(Instant),
    Ended,
}

/// How the hosts were chosen.
#[derive(Clone, Copy, PartialEq)]
pub enum Roster {
    /// By name, so some may have no part in the job.
    Named,
    /// As a job's nodes or pods, so one that shows no process is a part of the job that is missing.
    OfJob,
}

pub struct State {
    pub stage: Stage,
    /// Its last sign of life.
    pub heard: Instant,
    /// When its turn came.
    pub dialled: Instant,
    /// When its agent asked for the mission.
    pub started: Option<Instant>,
    pub journal: Option<Journal>,
    /// How many there were to attach to.
    pub processes: Option<usize>,
    pub failure: Option<String>,
    /// What is missing although it did not fail.
    pub omission: Option<String>,
    pub warnings: Vec<String>,
}

impl State {
    /// Whether it is on its way, and not so slow that it would hold up the others.
    pub fn is_awaited(&self) -> bool {
        self.is_starting() && self.dialled.elapsed() < AWAITED_IN_ALL
    }

    /// Whether it is on its way, and has shown so lately.
    pub fn is_starting(&self) -> bool {
        match self.stage {
            Stage::Dialling => self.heard.elapsed() < AWAITED_DIALLING,
            Stage::Starting => self.heard.elapsed() < AWAITED_WORKING,
            _ => false,
        }
    }
}

pub struct Host {
    pub name: HostName,
    state: Mutex<State>,
}

impl Host {
    pub fn new(name: HostName) -> Self {
        let state = State {
            stage: Stage::Queued,
            heard: Instant::now(),
            dialled: Instant::now(),
            started: None,
            journal: None,
            processes: None,
            failure: None,
            omission: None,
            warnings: Vec::new(),
        };
        Self { name, state: Mutex::new(state) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn enter(&self, stage: Stage) {
        let mut state = self.state();
        (state.stage, state.heard) = (stage, Instant::now());
    }

    /// Fails it if an answer has been owed for too long. Its visit then hangs up.
    pub fn enforce_deadline(&self, asked: Instant, patience: Duration) {
        if asked.elapsed() >= patience {
            let reason = format!("its agent had not answered after {}", words::duration(patience));
            self.state().failure.get_or_insert(reason);
        }
    }

    pub fn fail(&self, reason: String) {
        self.state().failure.get_or_insert(reason);
        self.enter(Stage::Ended);
    }
}

/// What is the same for every host.
pub struct Shared {
    pub bootstrap: Bootstrap,
    /// As a line.
    pub mission: String,
    pub dir: PathBuf,
    pub max_bytes: u64,
    pub verbose: bool,
    pub roster: Roster,
    /// When all were told to stop.
    pub stopped: OnceLock<Instant>,
    /// The host that records each.
    pub views: Mutex<HashMap<View, HostName>>,
}

pub struct Visit {
    pub host: Arc<Host>,
    pub route: Route,
    pub shared: Arc<Shared>,
    pub orders: Receiver<Order>,
    pub answers: SyncSender<Answer>,
}

impl Visit {
    pub fn run(self) {
        let mut dials = 1;
        let outcome = loop {
            match self.dial() {
                Err(error) if dials < MOST_DIALS && self.was_turned_away(&error) => dials += 1,
                outcome => break outcome,
            }
            std::thread::sleep(Duration::from_millis(fastrand::u64(100..100 << dials.min(4))));
        };
        self.flush(true);
        match outcome {
            Ok(()) => self.host.enter(Stage::Ended),
            Err(error) => self.host.fail(format!("{error:#}")),
        }
    }

    fn was_turned_away(&self, error: &anyhow::Error) -> bool {
        self.stage() == Stage::Dialling
            && self.shared.stopped.get().is_none()
            && route::was_turned_away(&error.to_string())
    }

    fn stage(&self) -> Stage {
        self.host.state().stage
    }

    fn dial(&self) -> Result<()> {
        let mut channel = Channel::open(&self.route)?;
        channel.stderr.echo = self.shared.verbose.then(|| self.host.name.to_string());
        let ending = self.converse(&mut channel);
        let (status, mut stderr) =
            channel.close(if ending.is_ok() { GRACE } else { Duration::ZERO });
        self.host.state().warnings.append(&mut stderr.warnings);
        let when = match self.stage() {
            Stage::Ready(since) => {
                let recorded = self.host.state().heard.duration_since(since);
                format!("lost after {}: ", words::duration(recorded))
            }
            _ => String::new(),
        };
        match (ending, stderr.last_words(), status) {
            (Ok(Ending::Finished), ..) => Ok(()),
            (Err(error), Some(words), _) => bail!("{when}{error:#} ({words})"),
            (Err(error), None, _) => bail!("{when}{error:#}"),
            (Ok(Ending::Closed), Some(words), _) => bail!("{when}{}", route::with_remedy(words)),
            (Ok(Ending::Closed), None, Some(status)) => {
                bail!("{when}{} {status}", self.route.program)
            }
            (Ok(Ending::Closed), None, None) => bail!("{when}it closed the connection"),
        }
    }

    fn converse(&self, channel: &mut Channel) -> Result<Ending> {
        self.send(channel, self.shared.bootstrap.script.as_bytes())?;
        let (mut pulsed, mut told_to_stop) = (None::<Instant>, false);
        loop {
            match channel.next()? {
                Heard::Closed => return Ok(Ending::Closed),
                Heard::Nothing => self.check_silence()?,
                Heard::Message(message) => {
                    if matches!(*message, FromHost::WantsMission) {
                        pulsed = Some(Instant::now());
                    }
                    if self.take(*message, channel)? {
                        return Ok(Ending::Finished);
                    }
                }
            }
            ensure!(self.host.state().failure.is_none(), "it was given up");
            let is_overdue = |stopped: &Instant| stopped.elapsed() >= LONGEST_ENDING;
            ensure!(!self.shared.stopped.get().is_some_and(is_overdue), "it did not stop sending");
            // Until the agent runs, a shell would take an order for a command.
            let Some(pulsed) = &mut pulsed else { continue };
            let mut orders = Vec::from_iter(self.orders.try_iter());
            if self.shared.stopped.get().is_some() && !std::mem::replace(&mut told_to_stop, true) {
                orders.push(Order::Stop);
            }
            if pulsed.elapsed() >= BETWEEN_PULSES {
                *pulsed = Instant::now();
                orders.push(Order::Pulse);
            }
            for order in orders {
                self.send(channel, (serde_json::to_string(&order)? + "\n").as_bytes())?;
            }
        }
    }

    /// Returns whether the agent has finished.
    fn take(&self, message: FromHost, channel: &mut Channel) -> Result<bool> {
        let stage = self.stage();
        self.host.enter(match (stage, &message) {
            (Stage::Ready(_), _) => stage,
            (_, FromHost::Attached(_) | FromHost::Answer(_)) => Stage::Ready(Instant::now()),
            _ => Stage::Starting,
        });
        match message {
            FromHost::WantsScript => self.send(channel, self.shared.bootstrap.script.as_bytes())?,
            FromHost::WantsCopy => self.send_copy(channel)?,
            FromHost::WantsMission => {
                self.host.state().started.get_or_insert_with(Instant::now);
                channel.stderr.forget_login();
                self.send(channel, self.shared.mission.as_bytes())?;
            }
            FromHost::Capture { host, header, view } => {
                if let Some(twin) = view.and_then(|view| self.twin(view)) {
                    let warning = format!("the processes are those that {twin} records");
                    self.host.state().warnings.push(warning);
                    return Ok(true);
                }
                ensure!(self.host.state().journal.is_none(), "it sent a second capture");
                let journal = Journal::start(&self.shared.dir, host, header, self.shared.max_bytes);
                self.host.state().journal = Some(journal?);
            }
            FromHost::Event(event) => {
                let is_tick = event.body == Body::Tick;
                let mut state = self.host.state();
                if state.processes == Some(0)
                    && matches!(&event.body, Body::Process(facts) if facts.launch.is_some())
                {
                    state.omission = None;
                }
                state.journal.as_mut().context("it sent events of no capture")?.record(event);
                drop(state);
                if is_tick {
                    self.flush(false);
                }
            }
            FromHost::Attached(count) => {
                let mut state = self.host.state();
                state.processes = Some(count);
                if count == 0 && self.shared.roster == Roster::OfJob {
                    state.omission = Some("it showed no process of the job".into());
                }
            }
            FromHost::Pulse => {}
            FromHost::Answer(answer) => {
                self.answers.try_send(answer).ok().context("it answered what it was not asked")?
            }
            FromHost::Finished => return Ok(true),
        }
        // The time that this end took, as over a slow folder, is no silence of the host's.
        self.host.state().heard = Instant::now();
        Ok(false)
    }

    /// Another name for this machine. Two captures of it would show every rank twice.
    fn twin(&self, view: View) -> Option<HostName> {
        let mut views = self.shared.views.lock().unwrap_or_else(PoisonError::into_inner);
        let first = views.entry(view).or_insert(self.host.name.clone());
        (*first != self.host.name).then(|| first.clone())
    }

    fn flush(&self, wait: bool) {
        let warning = self.host.state().journal.as_mut().and_then(|journal| journal.flush(wait));
        warning.iter().for_each(|warning| terminal::to_stderr(warning));
    }

    fn send_copy(&self, channel: &mut Channel) -> Result<()> {
        let (mut buffer, mut offset) = (vec![0; 64 << 10], 0);
        loop {
            let piece = self.shared.bootstrap.piece(offset, &mut buffer)?;
            if piece.is_empty() || !self.deliver(channel, piece)? {
                return Ok(());
            }
            offset += piece.len() as u64;
            self.host.enter(Stage::Starting);
        }
    }

    /// A channel that has closed shows at the next reading, after the words that say why.
    fn send(&self, channel: &mut Channel, bytes: &[u8]) -> Result<()> {
        self.deliver(channel, bytes).map(drop)
    }

    /// Returns whether the channel is still open.
    fn deliver(&self, channel: &mut Channel, mut bytes: &[u8]) -> Result<bool> {
        while !bytes.is_empty() {
            let Some(taken) = channel.offer(bytes) else { return Ok(false) };
            if taken == 0 || !matches!(self.stage(), Stage::Ready(_)) {
                self.check_silence()?;
            }
            bytes = &bytes[taken..];
        }
        Ok(true)
    }

    fn check_silence(&self) -> Result<()> {
        let (stage, silence) = {
            let state = self.host.state();
            (state.stage, state.heard.elapsed())
        };
        let stopped = self.shared.stopped.get();
        let patience = match (stopped, stage) {
            (None, _) => LONGEST_SILENCE,
            (Some(_), Stage::Ready(_)) => AWAITED_WORKING,
            (Some(_), _) => Duration::ZERO,
        };
        if silence >= patience {
            let silence = words::duration(silence);
            match stage {
                Stage::Dialling => bail!("it had not answered after {silence}"),
                Stage::Starting if stopped.is_some() => {
                    bail!("ranksnoop had not started there yet")
                }
                Stage::Starting => bail!("ranksnoop had not started there after {silence}"),
                _ => bail!("it had been silent for {silence}"),
            }
        }
        Ok(())
    }
}

enum Ending {
    Finished,
    Closed,
}
