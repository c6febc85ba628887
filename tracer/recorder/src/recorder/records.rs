//! The kernel's records, and the questions that each raises.

use std::time::Instant;

use ranksnoop_ebpf::LimitRecord;

use super::{Recorder, Survey};
use crate::ledger::Moment;
use crate::libraries::Occasion;
use crate::lookups;
use crate::parse::{self, Record};
use crate::proc::Handle;
use crate::selection::Hint;
use ranksnoop_capture::wire::nccl;
use ranksnoop_capture::{
    Body, Change, Errno, Event, HostTime, LaunchId, Message, Pid, ProcessId, Rendezvous, SocketId,
};

/// A flood of records must not keep requests and ticks waiting.
const MOST_RECORDS_AT_ONCE: usize = 1024;

impl Recorder {
    /// Handles a batch of records. Returns whether more are waiting.
    pub(super) fn drain(&mut self) -> bool {
        let (mut record, mut events) = (Vec::new(), Vec::new());
        for _ in 0..MOST_RECORDS_AT_ONCE {
            if !self.kernel.as_mut().is_some_and(|kernel| kernel.next_record(&mut record)) {
                return false;
            }
            self.decode(&record, &mut events);
            events.drain(..).for_each(|event| self.admit(event));
        }
        true
    }

    fn decode(&mut self, bytes: &[u8], events: &mut Vec<Event>) -> Option<()> {
        let (head, record) = parse::record(bytes)?;
        let t = HostTime(head.time);
        match record {
            Record::Task(task) => {
                if self.jobs.is_left_by(LaunchId(task.launch), task.uid) {
                    self.adoption.hint(head.pid, Hint::NewUser);
                }
                self.processes.introduce(&task, events);
            }
            Record::Executed => self.adoption.hint(head.pid, Hint::NewProgram),
            Record::Loading => self.note_loading(head.pid, t),
            Record::Signal(signal) => {
                let is_target =
                    |wrapper: &Handle| wrapper.pid.0 == head.pid && wrapper.stat().is_some();
                let body = match self.wrappers.iter().find(|(wrapper, _)| is_target(wrapper)) {
                    Some(&(_, launch)) => Body::Stop { launch, signal },
                    None => Body::Signal { process: self.processes.known(head.pid)?, signal },
                };
                self.sample_due |= matches!(body, Body::Stop { .. });
                self.sample_ledgers(Moment::Signal, t);
                events.push(Event { t, body });
            }
            Record::Exit(status) => {
                self.sample_ledgers(Moment::Exit(Pid(head.pid)), t);
                let body = self.processes.exit(head.pid, status)?;
                let end = self.adoption.exit(head.pid, &body);
                events.extend([body].into_iter().chain(end).map(|body| Event { t, body }));
            }
            Record::NoDescriptor(LimitRecord {
                limits: [soft_limit, hard_limit], errno, ..
            }) => {
                let (process, errno) = (self.processes.id(head.pid, events), Errno(errno));
                let body = Body::NoDescriptor { process, errno, soft_limit, hard_limit };
                events.push(Event { t, body });
            }
            Record::Data(direction, record, data) => {
                let process = self.processes.id(head.pid, events);
                if !self.sockets.data(direction, &record, data, process, events) {
                    self.kernel.as_mut()?.unfollow(record.sock);
                }
            }
            Record::Lookup(direction, record, bytes) => {
                let process = self.processes.id(head.pid, events);
                let call = lookups::Call { process, direction, record, bytes };
                self.lookups.record(&call, &self.names, events);
            }
            Record::Socket(kind, record) => {
                let process = (head.pid != 0).then(|| self.processes.id(head.pid, events));
                self.sockets.record(kind, &record, process, events);
            }
            Record::Collective(record) => self.ledgers.as_mut()?.mark(&record),
            Record::Call(..) => {}
        }
        Some(())
    }

    fn note_loading(&mut self, pid: u32, t: HostTime) {
        let known = self.processes.known(pid);
        let Some(process) = known.filter(|known| self.scope.in_job(Some(*known))) else {
            // A child that has run no program of its own is yet to be introduced.
            if self.kernel.as_ref().is_some_and(|kernel| kernel.launch_of(pid).is_some()) {
                self.demand.linger(t);
            }
            return self.adoption.hint(pid, Hint::TrainingLibrary);
        };
        self.demand.note_loading(process, t);
        // Only that hook tells of the library's code.
        if self.hook(true)
            && let Some((ledgers, process)) =
                self.ledgers.as_ref().zip(self.processes.open(process))
        {
            ledgers.adopt(process);
        }
    }

    /// Passes an event on, and looks up what it raises a question about.
    pub(super) fn admit(&mut self, event: Event) {
        let (mut view_of, mut refused) = (None, None);
        match &event.body {
            Body::Process(facts) if facts.launch.is_some() => {
                self.demand.note_process(facts, event.t);
                let master = facts.meeting_place().map(|(host, _)| host);
                master
                    .into_iter()
                    .chain(facts.variable("MASTER_ADDR"))
                    .for_each(|name| self.names.add(name));
                view_of = Some(facts.process).filter(|_| !self.watched.contains_key(&facts.netns));
            }
            Body::Exit { process, .. } => {
                self.note_libraries(false);
                self.demand.forget(*process);
                self.inspector.forget(*process);
                self.lookups.forget(*process);
                self.processes.forget(*process);
            }
            Body::Socket { socket, change } => match change {
                Change::Bind { asked: address, errno: Some(Errno::ADDRESS_IN_USE), .. }
                | Change::Listen { local: address, errno: Some(Errno::ADDRESS_IN_USE), .. } => {
                    refused = Some((*socket, address.port()))
                }
                Change::Connect { errno: Some(Errno::NO_ADDRESS), .. } => {
                    refused = Some((*socket, 0))
                }
                Change::Listen { process, backlog, .. } => {
                    view_of = Some(*process);
                    self.inspect(
                        *process,
                        if *backlog == nccl::BACKLOG {
                            Occasion::NcclListener
                        } else {
                            Occasion::FirstSocket
                        },
                    );
                }
                Change::Dial { process, .. } | Change::Accept { process, .. }
                    if self.scope.in_job(Some(*process)) =>
                {
                    self.last_activity = Instant::now();
                    self.inspect(*process, Occasion::FirstSocket);
                }
                Change::Message {
                    message: Message::StoreValue { value: Rendezvous::Name { text }, .. },
                    ..
                } => self.names.add(text),
                Change::Message { message: Message::ProxyRequest { host, .. }, .. }
                    if self.names.own(host).is_none() =>
                {
                    return;
                }
                _ => {}
            },
            _ => {}
        }
        self.scope.admit(event, &mut self.out);
        if let Some(process) = view_of.and_then(|process| self.processes.open(process))
            && let Err(error) = self.watch(&process)
        {
            log::debug!("a process left before its namespaces were read: {error}");
        }
        refused.into_iter().for_each(|(socket, port)| self.examine(socket, port));
    }

    pub(super) fn inspect(&mut self, process: ProcessId, occasion: Occasion) {
        if self.scope.in_job(Some(process)) {
            self.inspector.ask(process, occasion, || self.processes.open(process));
        }
    }

    /// Has it found out who holds the port that a socket was refused, or any port for 0.
    fn examine(&mut self, socket: SocketId, port: u16) {
        if let Some(netns) = self.scope.released_in(socket)
            && self.watched.get_mut(&netns).is_some_and(|watched| watched.examined.insert(port))
        {
            self.surveys
                .push((netns, if port == 0 { Survey::PortUse } else { Survey::Holders(port) }));
        }
    }
}
