//! What a diagnosis needs of a capture, taken one event at a time.
//!
//! Its size follows what is open, and not how long the job has run. A reading replaces the one
//! before it, a conversation keeps its start and its end, and what has closed is retired once there
//! is more of it than any start-up makes. The live diagnosis and `report` both read through this.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::net::IpAddr;

use super::{
    Body, Change, CommunicatorId, Event, HostTime, Message, Netns, Origin, ProcessId, SocketId,
};

/// Of the closed sockets and ended processes that told nobody an address, so many of the first
/// stay, and as many of the latest.
const CLOSED_AT_EACH_END: usize = 4096;

/// The closed sockets that a digest has left out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retired {
    pub sockets: u64,
    /// When the last of them closed.
    pub until: HostTime,
}

/// Events of which only the first few and the latest few say anything.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Series {
    Ticks,
    SyscallHook,
    Host(Netns),
    PortUse(Netns),
    Traffic(Netns, IpAddr, IpAddr),
    Rdma(Netns),
    Xids,
    Process(ProcessId, Reading),
    Socket(SocketId, Reading),
    Activity(ProcessId),
    Making(CommunicatorId),
    Communicator(CommunicatorId, Reading),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Reading {
    /// What makes it what it is. All of these stay.
    Life,
    Latest,
    Repeated,
    Talk,
    Stack,
}

const READINGS: [Reading; 5] =
    [Reading::Life, Reading::Latest, Reading::Repeated, Reading::Talk, Reading::Stack];

impl Series {
    fn outlasts_a_stop(self) -> bool {
        matches!(
            self,
            Self::Socket(_, Reading::Latest)
                | Self::Communicator(_, Reading::Latest)
                | Self::Activity(_)
                | Self::Process(_, Reading::Stack)
                | Self::Rdma(_)
        )
    }

    /// How many of its first events stay, and how many of its latest.
    fn ends(self) -> (usize, usize) {
        match self {
            Self::Ticks | Self::SyscallHook | Self::Traffic(..) | Self::Making(_) => (0, 1),
            Self::Activity(_) | Self::Communicator(_, Reading::Latest) => (0, 1),
            // Its first one places it among the hosts.
            Self::Host(_) => (1, 1),
            Self::PortUse(_) | Self::Xids => (64, 64),
            Self::Rdma(_) => (1, 2),
            Self::Process(_, Reading::Talk) => (256, 64),
            Self::Process(_, reading)
            | Self::Socket(_, reading)
            | Self::Communicator(_, reading) => match reading {
                Reading::Life => (usize::MAX, 0),
                Reading::Latest => (1, 2),
                Reading::Repeated => (64, 64),
                Reading::Talk => (32, 16),
                Reading::Stack => (0, 4),
            },
        }
    }
}

#[derive(Default)]
struct Kept {
    first: Vec<u64>,
    latest: VecDeque<u64>,
}

/// What has closed or ended, in order.
struct Closed<T> {
    count: usize,
    latest: VecDeque<(T, HostTime)>,
}

impl<T> Default for Closed<T> {
    fn default() -> Self {
        Self { count: 0, latest: VecDeque::new() }
    }
}

impl<T> Closed<T> {
    /// Gives the one that is now to be retired.
    fn push(&mut self, item: T, at: HostTime) -> Option<(T, HostTime)> {
        self.count += 1;
        if self.count > CLOSED_AT_EACH_END {
            self.latest.push_back((item, at));
        }
        (self.latest.len() > CLOSED_AT_EACH_END).then(|| self.latest.pop_front())?
    }
}

#[derive(Default)]
pub struct Digest {
    /// By their place in the capture.
    events: BTreeMap<u64, Event>,
    count: u64,
    series: HashMap<Series, Kept>,
    /// Those that have told or been told an address, which makes them part of a group's history.
    lasting_sockets: HashSet<SocketId>,
    lasting_processes: HashSet<ProcessId>,
    /// Those that have been split, and so give others their identity.
    lasting_communicators: HashSet<CommunicatorId>,
    closed: Closed<SocketId>,
    destroyed: Closed<CommunicatorId>,
    ended: Closed<ProcessId>,
    retired: Option<Retired>,
}

impl Digest {
    pub fn add(&mut self, event: Event) {
        self.count += 1;
        if let Some(series) = series_of(&event.body) {
            self.keep_in(series);
        }
        match &event.body {
            // The tick before a loss is where its interval starts.
            Body::Lost { .. } => drop(self.series.remove(&Series::Ticks)),
            // The readings from before a stop show whether the job was still moving.
            Body::Timeout { .. } | Body::Stop { .. } => {
                for (series, kept) in &mut self.series {
                    if series.outlasts_a_stop() && kept.first.len() < 8 {
                        kept.first.extend(kept.latest.drain(..));
                    }
                }
            }
            Body::Socket { socket, change } => self.note_socket(*socket, change, event.t),
            Body::Process(facts) => self.lasting_processes.extend(facts.parent),
            Body::Exit { process, .. } if !self.lasting_processes.contains(process) => {
                if let Some((oldest, _)) = self.ended.push(*process, event.t) {
                    READINGS
                        .into_iter()
                        .for_each(|reading| self.retire(Series::Process(oldest, reading)));
                    self.retire(Series::Activity(oldest));
                }
            }
            Body::Communicator(made) => {
                self.lasting_processes.insert(made.process);
                if let Origin::Split { parent, .. } = made.origin {
                    self.lasting_communicators.insert(parent);
                }
            }
            Body::Closed { communicator, .. }
                if !self.lasting_communicators.remove(communicator) =>
            {
                if let Some((oldest, _)) = self.destroyed.push(*communicator, event.t) {
                    READINGS
                        .into_iter()
                        .for_each(|reading| self.retire(Series::Communicator(oldest, reading)));
                    self.retire(Series::Making(oldest));
                }
            }
            _ => {}
        }
        self.events.insert(self.count, event);
    }

    fn keep_in(&mut self, series: Series) {
        let ((first, latest), kept) = (series.ends(), self.series.entry(series).or_default());
        if kept.first.len() < first {
            return kept.first.push(self.count);
        }
        kept.latest.push_back(self.count);
        if kept.latest.len() > latest {
            kept.latest.pop_front().and_then(|oldest| self.events.remove(&oldest));
        }
    }

    fn note_socket(&mut self, socket: SocketId, change: &Change, at: HostTime) {
        match change {
            Change::Message { process, message, .. } if is_about_a_group(message) => {
                self.lasting_sockets.insert(socket);
                self.lasting_processes.insert(*process);
            }
            Change::Listen { process, .. } => {
                self.lasting_sockets.insert(socket);
                self.lasting_processes.insert(*process);
            }
            Change::Gone { .. } if !self.lasting_sockets.remove(&socket) => {
                if let Some((oldest, until)) = self.closed.push(socket, at) {
                    READINGS
                        .into_iter()
                        .for_each(|reading| self.retire(Series::Socket(oldest, reading)));
                    let sockets = self.retired.map_or(0, |retired| retired.sockets) + 1;
                    self.retired = Some(Retired { sockets, until });
                }
            }
            _ => {}
        }
    }

    fn retire(&mut self, series: Series) {
        let kept = self.series.remove(&series).unwrap_or_default();
        kept.first.iter().chain(&kept.latest).for_each(|place| drop(self.events.remove(place)));
    }

    pub fn retired(&self) -> Option<Retired> {
        self.retired
    }

    /// In the order in which they came.
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.events.values()
    }

    pub fn into_events(self) -> Vec<Event> {
        self.events.into_values().collect()
    }
}

fn is_about_a_group(message: &Message) -> bool {
    matches!(
        message,
        Message::NcclHello { .. }
            | Message::NcclCheckIn { .. }
            | Message::NcclAddress { .. }
            | Message::GlooHello
            | Message::JaxRegister
            | Message::JaxProcess { .. }
            | Message::JaxJoined
            | Message::StoreValue { .. }
    )
}

/// `None` for an event that always stays.
fn series_of(body: &Body) -> Option<Series> {
    Some(match body {
        Body::Tick => Series::Ticks,
        Body::SyscallHook { .. } => Series::SyscallHook,
        Body::Host(facts) => Series::Host(facts.netns),
        Body::PortUse { netns, .. } => Series::PortUse(*netns),
        Body::Traffic(traffic) => Series::Traffic(traffic.netns, traffic.from, traffic.to),
        Body::Process(facts) => Series::Process(facts.process, Reading::Latest),
        Body::Exit { process, .. }
        | Body::Threads { process, .. }
        | Body::Probed { process, .. } => Series::Process(*process, Reading::Life),
        Body::Signal { process, .. } | Body::NoDescriptor { process, .. } => {
            Series::Process(*process, Reading::Repeated)
        }
        Body::Stack(stack) => Series::Process(stack.process, Reading::Stack),
        Body::Rdma { netns, .. } => Series::Rdma(*netns),
        Body::Xid { .. } => Series::Xids,
        Body::Activity(activity) => Series::Activity(activity.process),
        Body::Communicator(made) => Series::Making(made.communicator),
        Body::Ledger(ledger) => Series::Communicator(ledger.communicator, Reading::Latest),
        Body::Marks { communicator, .. } | Body::Closed { communicator, .. } => {
            Series::Communicator(*communicator, Reading::Life)
        }
        Body::Lookup(lookup) => Series::Process(lookup.process, Reading::Talk),
        Body::Socket { socket, change } => Series::Socket(
            *socket,
            match change {
                Change::Sample { .. } => Reading::Latest,
                Change::Queue { .. } | Change::Failed { .. } => Reading::Repeated,
                Change::Message { message, .. } if !is_about_a_group(message) => Reading::Talk,
                _ => Reading::Life,
            },
        ),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bytes, Direction, LaunchId, Ledger, LossStage, StoreOp};

    fn digest(bodies: impl Iterator<Item = Body>) -> Digest {
        let mut digest = Digest::default();
        (0..).zip(bodies).for_each(|(t, body)| digest.add(Event { t: HostTime(t), body }));
        digest
    }

    fn on(socket: u64, change: Change) -> Body {
        Body::Socket { socket: SocketId(socket), change }
    }

    fn saying(message: Message) -> Change {
        Change::Message { process: ProcessId(1), direction: Direction::Sent, message }
    }

    #[test]
    fn a_long_conversation_keeps_its_start_its_end_and_its_addresses() {
        let request = |number: u32| {
            saying(Message::StoreRequest {
                op: StoreOp::Set,
                keys: vec![number.to_string()],
                key_count: 1,
            })
        };
        let address = saying(Message::NcclAddress { address: ([10, 0, 0, 1], 7).into() });
        let changes =
            (0..5000).map(request).chain([address.clone()]).chain((5000..10_000).map(request));
        let kept = digest(changes.map(|change| on(1, change))).into_events();
        assert_eq!(kept.len(), 32 + 1 + 16);
        let bodies = [0, 32, 48].map(|index| kept[index].body.clone());
        assert_eq!(bodies, [request(0), address, request(9999)].map(|change| on(1, change)));
    }

    #[test]
    fn closed_sockets_are_retired_and_open_ones_never() {
        let life = |socket| {
            let gone = Change::Gone { bytes: Bytes::default(), spins: 0 };
            let open = on(socket, Change::Open { netns: Netns(1), inode: socket });
            [Some(open), (socket != 10_000).then(|| on(socket, gone))].into_iter().flatten()
        };
        let digest = digest((0..20_001).flat_map(life));
        assert_eq!(digest.events().count(), 4 * CLOSED_AT_EACH_END + 1);
        assert_eq!(digest.series.len(), 2 * CLOSED_AT_EACH_END + 1);
        assert_eq!(digest.retired().unwrap().sockets, 20_000 - 2 * CLOSED_AT_EACH_END as u64);
    }

    #[test]
    fn the_latest_stacks_stay_and_those_before_a_stop() {
        let stacks = || std::iter::repeat_n(crate::stack::example(), 100);
        let stop = Body::Timeout { launch: LaunchId(1) };
        let kept = digest(stacks().chain([stop]).chain(stacks()));
        let times = Vec::from_iter(kept.events().map(|event| event.t.0));
        assert_eq!(times, [96, 97, 98, 99, 100, 197, 198, 199, 200]);
    }

    #[test]
    fn a_ledger_replaces_all_before_it_but_the_last_before_a_stop() {
        let ledger = || {
            let (communicator, latest, exchanges) = (CommunicatorId(1), Vec::new(), Vec::new());
            Body::Ledger(Ledger { communicator, latest, exchanges }.into())
        };
        let timeout = Body::Timeout { launch: LaunchId(1) };
        let kept = digest([ledger(), ledger(), timeout, ledger(), ledger(), ledger()].into_iter());
        assert_eq!(Vec::from_iter(kept.events().map(|event| event.t.0)), [1, 2, 5]);
    }

    #[test]
    fn the_tick_before_a_loss_stays() {
        let lost = Body::Lost { stage: LossStage::RingBuffer, count: 1 };
        let kept = digest([Body::Tick, Body::Tick, lost, Body::Tick, Body::Tick].into_iter());
        assert_eq!(Vec::from_iter(kept.events().map(|event| event.t.0)), [1, 2, 4]);
    }
}
