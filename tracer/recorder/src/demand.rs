//! Whether the hook on system calls is wanted, which taxes every process on the host.
//!
//! Messages and states are seen without it. It adds the calls that fail, look-ups, and who accepts
//! a connection, and those matter while a job starts or makes a group.

use std::time::Duration;

use foldhash::{HashMap, HashSet};

use ranksnoop_capture::{
    Body, Change, CommunicatorId, Event, HostTime, LaunchId, Message, NcclChannel, ProcessFacts,
    ProcessId, TcpState,
};

/// It stays for this long after the latest sign of a set-up.
const LINGER: Duration = Duration::from_secs(5);
/// For this long a rank may be about to meet the others. PyTorch waits no longer for one.
const RANK_PATIENCE: Duration = Duration::from_secs(30 * 60);
/// Most programs that load PyTorch, and have no other sign of a rank, never meet any.
const LIBRARY_PATIENCE: Duration = Duration::from_secs(120);
const WEB_PORTS: [u16; 2] = [80, 443];

struct Participant {
    launch: LaunchId,
    /// Until when it is expected to meet others.
    expected: Option<HostTime>,
    /// It has made a collective call, or was connected before the recording.
    trains: bool,
    is_launcher: bool,
}

#[derive(Default)]
pub struct Demand {
    processes: HashMap<ProcessId, Participant>,
    communicators: HashMap<CommunicatorId, ProcessId>,
    until: Option<HostTime>,
}

impl Demand {
    pub fn linger(&mut self, from: HostTime) {
        self.until = self.until.max(Some(from + LINGER));
    }

    /// It must be told of each process before anything else about it.
    pub fn note_process(&mut self, facts: &ProcessFacts, t: HostTime) {
        let Some(launch) = facts.launch else { return };
        let new = Participant { launch, expected: None, trains: false, is_launcher: false };
        self.processes.entry(facts.process).or_insert(new).is_launcher = facts.launcher().is_some();
        if facts.launcher_rank().is_some() || facts.launcher().is_some() {
            self.expect(facts.process, t + RANK_PATIENCE);
        }
    }

    /// It has, or is loading, a library that trains.
    pub fn note_library(&mut self, process: ProcessId, t: HostTime, is_wrapped: bool) {
        self.expect(process, t + if is_wrapped { RANK_PATIENCE } else { LIBRARY_PATIENCE });
        self.linger(t);
    }

    pub fn forget(&mut self, process: ProcessId) {
        self.processes.remove(&process);
        self.communicators.retain(|_, owner| *owner != process);
    }

    /// Takes what goes into the capture.
    pub fn note(&mut self, event: &Event) {
        let trainer = match &event.body {
            Body::Socket { change, .. } => return self.note_socket(change, event.t),
            Body::Communicator(made) => {
                self.communicators.insert(made.communicator, made.process);
                None
            }
            Body::Ledger(ledger) if !ledger.latest.is_empty() || !ledger.exchanges.is_empty() => {
                self.communicators.get(&ledger.communicator).copied()
            }
            Body::Closed { communicator, .. } => {
                self.communicators.remove(communicator);
                None
            }
            _ => None,
        };
        trainer.into_iter().for_each(|process| self.note_training(process));
    }

    pub fn note_training(&mut self, process: ProcessId) {
        self.processes.entry(process).and_modify(|one| one.trains = !one.is_launcher);
    }

    fn note_socket(&mut self, change: &Change, t: HostTime) {
        let Some(process) = change.process() else { return };
        let Some(participant) = self.processes.get(&process) else { return };
        match change {
            Change::Listen { .. } => self.linger(t),
            Change::Message { message, .. } if opens_set_up(message) => {
                self.expect(process, t + RANK_PATIENCE);
                self.linger(t);
            }
            Change::Dial { remote, .. }
                if participant.expected.is_some() && !WEB_PORTS.contains(&remote.port()) =>
            {
                self.expect(process, t + LIBRARY_PATIENCE);
            }
            Change::Found { state: TcpState::Established, remote: Some(remote), .. }
                if !WEB_PORTS.contains(&remote.port()) =>
            {
                self.note_training(process);
            }
            _ => {}
        }
    }

    fn expect(&mut self, process: ProcessId, until: HostTime) {
        self.processes
            .entry(process)
            .and_modify(|one| one.expected = one.expected.max(Some(until)));
    }

    pub fn is_lingering(&self, now: HostTime) -> bool {
        self.until > Some(now)
    }

    /// Whether a launch has a process that is expected to train, and none that does.
    pub fn is_any_starting(&self, now: HostTime) -> bool {
        let all = || self.processes.values();
        let started: HashSet<_> = all().filter(|one| one.trains).map(|one| one.launch).collect();
        all().any(|one| one.expected > Some(now) && !started.contains(&one.launch))
    }
}

fn opens_set_up(message: &Message) -> bool {
    match message {
        Message::NcclHello { channel, .. } => *channel != NcclChannel::Ras,
        other => matches!(
            other,
            Message::GlooHello | Message::JaxRegister | Message::StoreArrivals { .. }
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ranksnoop_capture::{Netns, Options, Pid, SocketId};

    const PROCESS: ProcessId = ProcessId(1);

    fn at(seconds: u64) -> HostTime {
        HostTime(0) + Duration::from_secs(seconds)
    }

    fn with_process(variables: &[(&str, &str)]) -> Demand {
        let environment =
            variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        let facts = ProcessFacts {
            process: PROCESS,
            pid: Pid(7),
            outside: false,
            parent_pid: Pid(1),
            parent: None,
            uid: 0,
            name: "python".into(),
            executable: None,
            script: None,
            started: at(0),
            netns: Netns(1),
            launch: Some(LaunchId(1)),
            environment: Some(environment.collect()),
            nccl_conf: Default::default(),
            flags: Default::default(),
            libraries: None,
        };
        let mut demand = Demand::default();
        demand.note_process(&facts, at(0));
        demand
    }

    fn tell(demand: &mut Demand, seconds: u64, change: Change) {
        demand.note(&Event { t: at(seconds), body: Body::Socket { socket: SocketId(1), change } });
    }

    #[test]
    fn a_rank_is_starting_until_it_trains_ends_or_would_have_timed_out() {
        let rank = || with_process(&[("RANK", "1"), ("WORLD_SIZE", "2")]);
        assert!(rank().is_any_starting(at(1700)) && !rank().is_any_starting(at(1900)));
        let (mut training, mut ended) = (rank(), rank());
        training.note_training(PROCESS);
        ended.forget(PROCESS);
        assert!(!training.is_any_starting(at(1)) && !ended.is_any_starting(at(1)));
    }

    #[test]
    fn a_program_that_only_loads_a_library_is_given_up_on_unless_it_dials() {
        let mut demand = with_process(&[]);
        assert!(!demand.is_any_starting(at(0)));
        demand.note_library(PROCESS, at(0), false);
        let dial =
            |address: &str| Change::Dial { process: PROCESS, remote: address.parse().unwrap() };
        tell(&mut demand, 100, dial("10.0.0.1:443"));
        assert!(demand.is_any_starting(at(110)) && !demand.is_any_starting(at(130)));
        tell(&mut demand, 100, dial("10.0.0.1:29500"));
        assert!(demand.is_any_starting(at(130)));
    }

    #[test]
    fn a_new_listener_of_a_job_in_training_brings_the_hook_back_for_a_moment() {
        let mut demand = with_process(&[("RANK", "1"), ("WORLD_SIZE", "2")]);
        demand.note_training(PROCESS);
        let listen = |process| Change::Listen {
            process,
            local: "10.0.0.1:40000".parse().unwrap(),
            backlog: 16,
            errno: None,
            options: Options::default(),
        };
        tell(&mut demand, 50, listen(ProcessId(2)));
        assert!(!demand.is_lingering(at(51)));
        tell(&mut demand, 50, listen(PROCESS));
        assert!(demand.is_lingering(at(51)) && !demand.is_lingering(at(56)));
    }
}
