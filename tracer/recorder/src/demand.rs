//! Whether the hook on system calls is wanted, which taxes every process on the host.
//!
//! Messages and states are seen without it. It adds the calls that fail, look-ups, and who accepts
//! a connection, and those matter while a job starts or makes a group.
//!
//! Servers load PyTorch too, and a pod's probes have its rank's variables. So what a process asks
//! for ends with it, and only a training library's own set-up can put off its deadline for long.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use ranksnoop_capture::{
    Body, Change, CommunicatorId, Direction, Event, HostTime, LaunchId, Message, NcclChannel,
    ProcessFacts, ProcessId, TcpState,
};

/// It stays for this long after the latest sign of a set-up.
const LINGER: Duration = Duration::from_secs(5);
/// For this long a rank may be about to meet the others. PyTorch waits no longer for one.
const RANK_PATIENCE: Duration = Duration::from_secs(30 * 60);
/// Most programs that load PyTorch, and have no other sign of a rank, never meet any.
const LIBRARY_PATIENCE: Duration = Duration::from_secs(120);
const WEB_PORTS: [u16; 2] = [80, 443];

#[derive(Default)]
struct Participant {
    /// Until when it is expected to meet others.
    expected: Option<HostTime>,
    /// Until when its latest sign of a set-up keeps the hook.
    lingers: Option<HostTime>,
    world_size: Option<u32>,
    is_launcher: bool,
    has_library: bool,
    has_nccl: bool,
    first_connection: Option<HostTime>,
    gloo_peers: u32,
    has_nccl_peer: bool,
    has_begun_set_up: bool,
    /// It has made a collective call, or was connected before the recording.
    trains: bool,
}

impl Participant {
    fn linger(&mut self, from: HostTime) {
        self.lingers = self.lingers.max(Some(from + LINGER));
    }

    fn expect(&mut self, until: HostTime) {
        self.expected = self.expected.max(Some(until));
    }

    /// Every command of a batch script has a rank, but no others to meet.
    fn has_peers(&self) -> bool {
        self.world_size > Some(1)
    }

    fn has_met(&self) -> bool {
        // Beside Gloo, NCCL may be set up at its first collective, minutes later.
        let has_mesh = !self.has_nccl
            && self.world_size.is_some_and(|size| self.gloo_peers + 1 >= size.max(2));
        let is_of_unknown_stack = !self.has_library && !self.is_launcher;
        self.has_nccl_peer || has_mesh || is_of_unknown_stack && self.first_connection.is_some()
    }
}

#[derive(Default)]
pub struct Demand {
    processes: HashMap<ProcessId, (LaunchId, Participant)>,
    /// When the first process of each was seen.
    launches: HashMap<LaunchId, HostTime>,
    communicators: HashMap<CommunicatorId, ProcessId>,
    until: Option<HostTime>,
    /// Whoever wraps a command has said that it is a job.
    pub is_wrapped: bool,
}

impl Demand {
    /// For a sign that is no known process's.
    pub fn linger(&mut self, from: HostTime) {
        self.until = self.until.max(Some(from + LINGER));
    }

    fn update(&mut self, process: ProcessId, change: impl FnOnce(&mut Participant)) {
        self.processes.entry(process).and_modify(|(_, one)| change(one));
    }

    /// It must be told of each process before anything else about it.
    pub fn note_process(&mut self, facts: &ProcessFacts, t: HostTime) {
        let Some(launch) = facts.launch else { return };
        let (own, one) =
            self.processes.entry(facts.process).or_insert((launch, Participant::default()));
        (*own, one.is_launcher) = (launch, facts.launcher().is_some());
        one.world_size = facts.launcher_rank().and_then(|(_, size)| size);
        // A shell that keeps starting commands passes its variables on to each.
        let launched = *self.launches.entry(launch).or_insert(t);
        if one.is_launcher {
            one.expect(t + RANK_PATIENCE);
        } else if self.is_wrapped || one.has_peers() {
            one.expect(launched + RANK_PATIENCE);
        }
    }

    /// It was found by a sign of training, and may be at any stage.
    pub fn note_found(&mut self, process: ProcessId, t: HostTime) {
        self.update(process, |one| one.expect(t + LIBRARY_PATIENCE));
    }

    pub fn note_loading(&mut self, process: ProcessId, t: HostTime) {
        let is_wrapped = self.is_wrapped;
        self.update(process, |one| {
            let is_rank = is_wrapped || one.has_peers();
            one.expect(t + if is_rank { RANK_PATIENCE } else { LIBRARY_PATIENCE });
            one.linger(t);
            one.has_library = true;
        });
    }

    pub fn note_training(&mut self, process: ProcessId) {
        self.update(process, |one| one.trains = !one.is_launcher);
    }

    pub fn forget(&mut self, process: ProcessId) {
        let Some((launch, _)) = self.processes.remove(&process) else { return };
        if self.processes.values().all(|(other, _)| *other != launch) {
            self.launches.remove(&launch);
        }
        self.communicators.retain(|_, owner| *owner != process);
    }

    /// Takes what goes into the capture.
    pub fn note(&mut self, event: &Event) {
        match &event.body {
            Body::Socket { change, .. } => self.note_socket(change, event.t),
            Body::Process(facts) => {
                let Some(found) = &facts.libraries else { return };
                self.update(facts.process, |one| {
                    one.has_nccl = found.nccl.is_some();
                    one.has_library |= one.has_nccl || found.torch || !found.frameworks.is_empty();
                });
            }
            Body::Communicator(made) => {
                self.communicators.insert(made.communicator, made.process);
            }
            Body::Ledger(ledger) if !ledger.latest.is_empty() || !ledger.exchanges.is_empty() => {
                if let Some(process) = self.communicators.get(&ledger.communicator) {
                    self.note_training(*process);
                }
            }
            Body::Closed { communicator, .. } => {
                self.communicators.remove(communicator);
            }
            _ => {}
        }
    }

    fn note_socket(&mut self, change: &Change, t: HostTime) {
        let Some(process) = change.process() else { return };
        let Some((_, one)) = self.processes.get_mut(&process) else { return };
        let is_web = |remote: &SocketAddr| WEB_PORTS.contains(&remote.port());
        match change {
            Change::Listen { .. } => one.linger(t),
            Change::Message { message: Message::NcclAddress { .. }, direction, .. } => {
                one.has_nccl_peer |= *direction == Direction::Received;
                one.linger(t);
            }
            Change::Message { message, .. } if opens_set_up(message) => {
                one.gloo_peers += u32::from(*message == Message::GlooHello);
                one.has_begun_set_up = true;
                one.expect(t + RANK_PATIENCE);
                one.linger(t);
            }
            Change::Dial { remote, .. } if is_web(remote) => {}
            Change::Dial { .. } | Change::Accept { .. } => {
                let (is_first, is_expected) =
                    (one.first_connection.is_none(), one.expected.is_some());
                let first = *one.first_connection.get_or_insert(t);
                // A start-up is not over while one connection follows another.
                let goes_on = one.lingers > Some(t) && !one.trains && t < first + LIBRARY_PATIENCE;
                if is_expected && is_first || goes_on {
                    one.linger(t);
                }
                if is_expected && is_first {
                    one.expect(t + LIBRARY_PATIENCE);
                }
            }
            Change::Found { state: TcpState::Established, remote: Some(remote), .. }
                if !is_web(remote) =>
            {
                self.note_training(process);
            }
            _ => {}
        }
    }

    pub fn is_lingering(&self, now: HostTime) -> bool {
        self.until > Some(now) || self.processes.values().any(|(_, one)| one.lingers > Some(now))
    }

    /// Whether some process may yet send the messages of a set-up, as far as can be known.
    pub fn is_any_distributed(&self) -> bool {
        self.processes.values().any(|(_, one)| {
            one.has_begun_set_up || one.is_launcher || one.has_library && one.has_peers()
        })
    }

    /// Whether some launch has yet to train, and has a rank that has not met the others, or none
    /// that has.
    pub fn is_any_starting(&self, now: HostTime) -> bool {
        let launches_with = |test: fn(&Participant) -> bool| -> HashSet<LaunchId> {
            self.processes
                .values()
                .filter(|(_, one)| test(one))
                .map(|(launch, _)| *launch)
                .collect()
        };
        let (training, met) =
            (launches_with(|one| one.trains), launches_with(Participant::has_met));
        self.processes.values().any(|(launch, one)| {
            let is_rank = one.has_library && !one.is_launcher;
            let is_alone = if is_rank { !one.has_met() } else { !met.contains(launch) };
            one.expected > Some(now) && is_alone && !training.contains(launch)
        })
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
    const RANK: [(&str, &str); 2] = [("RANK", "1"), ("WORLD_SIZE", "2")];

    fn at(seconds: u64) -> HostTime {
        HostTime(0) + Duration::from_secs(seconds)
    }

    fn facts(variables: &[(&str, &str)]) -> ProcessFacts {
        let environment =
            variables.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        ProcessFacts {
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
        }
    }

    fn with_process(variables: &[(&str, &str)]) -> Demand {
        let mut demand = Demand::default();
        demand.note_process(&facts(variables), at(0));
        demand
    }

    fn tell(demand: &mut Demand, seconds: u64, change: Change) {
        demand.note(&Event { t: at(seconds), body: Body::Socket { socket: SocketId(1), change } });
    }

    #[test]
    fn a_rank_is_starting_until_it_trains_ends_or_would_have_timed_out() {
        let rank = || with_process(&RANK);
        assert!(rank().is_any_starting(at(1700)) && !rank().is_any_starting(at(1900)));
        let (mut training, mut ended) = (rank(), rank());
        training.note_training(PROCESS);
        ended.forget(PROCESS);
        assert!(!training.is_any_starting(at(1)) && !ended.is_any_starting(at(1)));
    }

    #[test]
    fn a_rank_has_started_once_it_has_met_the_others() {
        let heard =
            |message| Change::Message { process: PROCESS, direction: Direction::Received, message };
        let address = "10.0.0.1:29500".parse().unwrap();
        let dial = Change::Dial { process: PROCESS, remote: address };
        let (gloo, nccl) = (heard(Message::GlooHello), heard(Message::NcclAddress { address }));
        for (has_library, steps) in [
            (true, vec![dial.clone(), gloo.clone(), gloo]),
            (true, vec![dial.clone(), nccl]),
            (false, vec![dial]),
        ] {
            let mut demand = with_process(&[("RANK", "1"), ("WORLD_SIZE", "3")]);
            if has_library {
                demand.note_loading(PROCESS, at(0));
            }
            for step in steps {
                assert!(demand.is_any_starting(at(60)));
                tell(&mut demand, 60, step);
            }
            assert!(!demand.is_any_starting(at(60)) && demand.is_lingering(at(61)));
        }
    }

    #[test]
    fn a_run_of_connections_keeps_the_hook_until_it_pauses_or_for_two_minutes() {
        let dial = Change::Dial { process: PROCESS, remote: "10.0.0.1:9000".parse().unwrap() };
        for (gap, until, is_kept) in [(4, 100, true), (4, 200, false), (10, 100, false)] {
            let mut demand = with_process(&RANK);
            (0..=until).step_by(gap).for_each(|second| tell(&mut demand, second, dial.clone()));
            assert_eq!(demand.is_lingering(at(until + 1)), is_kept, "{gap} {until}");
        }
    }

    #[test]
    fn a_program_that_only_loads_a_library_is_given_up_on_unless_it_dials() {
        let mut demand = with_process(&[("SLURM_PROCID", "0")]);
        assert!(!demand.is_any_starting(at(0)));
        demand.note_loading(PROCESS, at(0));
        let dial =
            |address: &str| Change::Dial { process: PROCESS, remote: address.parse().unwrap() };
        tell(&mut demand, 100, dial("10.0.0.1:443"));
        assert!(demand.is_any_starting(at(110)) && !demand.is_any_starting(at(130)));
        tell(&mut demand, 100, dial("10.0.0.1:29500"));
        assert!(demand.is_any_starting(at(130)));
    }

    #[test]
    fn a_server_that_loads_a_library_is_given_up_on_however_often_it_connects() {
        let dial = Change::Dial { process: PROCESS, remote: "10.0.0.1:5432".parse().unwrap() };
        let accept = Change::Accept { process: PROCESS, listener: None };
        for change in [accept, dial] {
            let mut demand = with_process(&[]);
            demand.note_loading(PROCESS, at(0));
            (30..600).step_by(30).for_each(|second| tell(&mut demand, second, change.clone()));
            assert!(!demand.is_any_starting(at(571)) && !demand.is_lingering(at(571)));
            assert!(!demand.is_any_distributed());
        }
    }

    #[test]
    fn what_a_probe_asks_for_ends_with_it() {
        let mut demand = with_process(&RANK);
        demand.note_found(PROCESS, at(0));
        demand.note_loading(PROCESS, at(0));
        assert!(demand.is_any_starting(at(1)) && demand.is_lingering(at(1)));
        demand.forget(PROCESS);
        assert!(!demand.is_any_starting(at(1)) && !demand.is_lingering(at(1)));
    }

    #[test]
    fn the_commands_of_an_idle_shell_do_not_put_off_its_deadline_until_one_trains() {
        let (mut demand, command) = (with_process(&RANK), ProcessId(2));
        demand.note_process(&ProcessFacts { process: command, ..facts(&RANK) }, at(3600));
        assert!(!demand.is_any_starting(at(3601)));
        demand.note_loading(command, at(3601));
        assert!(demand.is_any_starting(at(5000)));
    }

    #[test]
    fn a_new_listener_of_a_job_in_training_brings_the_hook_back_for_a_moment() {
        let mut demand = with_process(&RANK);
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
