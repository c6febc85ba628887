//! Pairs look-ups with their answers, and keeps those that may be about the job's hosts.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use ranksnoop_ebpf::{Channel, LOOKUP_BYTES, LookupRecord};

use ranksnoop_capture::wire::dns;
use ranksnoop_capture::wire::name_services::{self, Reply, Request};
use ranksnoop_capture::{
    Body, Direction, Event, HostTime, Lookup, NameService, ProcessId, Question, Resolution,
};

/// A query is reported as unanswered from this age on. No resolver's timeout is shorter.
const OVERDUE_MS: u32 = 900;
/// No resolver library waits longer for a name server.
const FORGOTTEN_MS: u32 = 30_000;
/// Nor does sssd's library wait longer for its daemon, and the others give up sooner.
const FORGOTTEN_BY_DAEMON_MS: u32 = 300_000;
/// A daemon's socket has one question at a time, which has no id.
const ONLY_QUESTION: u16 = 0;
const MOST_NAMES: usize = 8192;

/// The host names that a capture may hold. Other services that the job uses are its own business.
#[derive(Default)]
pub struct Names {
    /// Those that the job was told to connect to, and its hosts' own.
    pub given: BTreeSet<String>,
    pub search_domains: BTreeSet<String>,
}

impl Names {
    pub fn add(&mut self, name: &str) {
        if self.given.len() < MOST_NAMES {
            self.given.insert(name.trim_end_matches('.').to_ascii_lowercase());
        }
    }

    /// The name as the program gave it, if it is an address, one of `given` or a single label.
    pub fn own<'a>(&self, name: &'a str) -> Option<&'a str> {
        let without = |domain: &String| name.strip_suffix(domain.as_str())?.strip_suffix('.');
        let forms = || [name].into_iter().chain(self.search_domains.iter().filter_map(without));
        forms()
            .find(|form| self.given.contains(*form))
            .or_else(|| forms().find(|form| !form.contains('.') || form.parse::<IpAddr>().is_ok()))
    }
}

struct Pending {
    asked: HostTime,
    /// Its outcome is what holds unless an answer comes.
    lookup: Lookup,
}

impl Pending {
    fn waited(&self, until: HostTime) -> u32 {
        u32::try_from(until.0.saturating_sub(self.asked.0) / 1_000_000).unwrap_or(u32::MAX)
    }

    fn conclude(&self, outcome: Resolution, at: HostTime) -> Event {
        let lookup = Lookup { outcome, milliseconds: self.waited(at), ..self.lookup.clone() };
        Event { t: self.asked, body: Body::Lookup(lookup) }
    }

    fn give_up(&self, at: HostTime) -> Event {
        let is_refused =
            self.lookup.outcome == Resolution::Unanswered && self.waited(at) < OVERDUE_MS;
        self.conclude(if is_refused { Resolution::NoResolver } else { self.lookup.outcome }, at)
    }
}

/// The start of the message that is passing on a daemon's socket.
struct Message {
    process: ProcessId,
    direction: Direction,
    bytes: Vec<u8>,
}

/// One call on a socket that carries look-ups.
pub struct Call<'a> {
    pub process: ProcessId,
    pub direction: Direction,
    pub record: LookupRecord,
    pub bytes: &'a [u8],
}

impl Call<'_> {
    fn time(&self) -> HostTime {
        HostTime(self.record.head.time)
    }

    fn asks(&self, name: &str, question: Question, through: Option<NameService>) -> Pending {
        let (process, name, outcome) = (self.process, name.into(), Resolution::Unanswered);
        let lookup = Lookup { process, name, question, outcome, milliseconds: 0, through };
        Pending { asked: self.time(), lookup }
    }
}

#[derive(Default)]
pub struct Lookups {
    /// By socket and query id.
    pending: BTreeMap<(u64, u16), Pending>,
    /// By socket.
    messages: HashMap<u64, Message>,
}

impl Lookups {
    pub fn record(&mut self, call: &Call, names: &Names, out: &mut Vec<Event>) -> Option<()> {
        let sock = call.record.sock;
        if call.record.errno == libc::EINTR as u32 {
            return None;
        }
        if call.record.errno != 0 {
            self.messages.remove(&sock);
            let ended = self.pending.extract_if((sock, 0)..=(sock, u16::MAX), |_, _| true);
            out.extend(ended.map(|(_, pending)| pending.give_up(call.time())));
            return None;
        }
        match zerocopy::try_transmute!(call.record.channel).ok()? {
            channel @ (Channel::Dns | Channel::UnconnectedDns) => {
                self.dns(call, channel, names, out)
            }
            Channel::Nscd => self.daemon(call, NameService::Nscd, names, out),
            Channel::Resolved => self.daemon(call, NameService::Resolved, names, out),
            Channel::Sssd => self.daemon(call, NameService::Sssd, names, out),
        }
    }

    fn dns(
        &mut self,
        call: &Call,
        channel: Channel,
        names: &Names,
        out: &mut Vec<Event>,
    ) -> Option<()> {
        let packet = dns::packet(call.bytes).filter(|packet| packet.question != Question::Other)?;
        let (sock, t) = (call.record.sock, call.time());
        let key = (sock, packet.id);
        match packet.resolution {
            // musl goes on waiting, for another server or for better luck.
            Some(Resolution::Failed) if channel == Channel::UnconnectedDns => {
                self.pending.get_mut(&key)?.lookup.outcome = Resolution::Failed;
            }
            Some(outcome) => {
                out.push(self.pending.remove(&key)?.conclude(outcome, t));
                // glibc does not wait for the other answer of a server that has failed.
                let abandoned = self
                    .pending
                    .extract_if((sock, 0)..=(sock, u16::MAX), |_, _| outcome == Resolution::Failed);
                out.extend(abandoned.map(|(_, pending)| pending.conclude(outcome, t)));
            }
            // The same question, to one more server.
            None if self.pending.get(&key).is_some_and(|first| first.waited(t) < OVERDUE_MS) => {}
            None => {
                let query = call.asks(names.own(&packet.name)?, packet.question, None);
                out.push(self.pending.insert(key, query)?.give_up(t));
            }
        }
        Some(())
    }

    fn daemon(
        &mut self,
        call: &Call,
        service: NameService,
        names: &Names,
        out: &mut Vec<Event>,
    ) -> Option<()> {
        let (&Call { process, direction, .. }, key) = (call, (call.record.sock, ONLY_QUESTION));
        let new = || Message { process, direction, bytes: Vec::new() };
        let message = self.messages.entry(call.record.sock).or_insert_with(new);
        if (message.process, message.direction) != (process, direction) {
            *message = new();
        }
        message.bytes.extend(call.bytes);
        message.bytes.truncate(LOOKUP_BYTES);
        if direction == Direction::Sent {
            let Request { name, question } = name_services::request(service, &message.bytes)?;
            self.pending.insert(key, call.asks(names.own(&name)?, question, Some(service)));
        } else {
            let reply = name_services::reply(service, &message.bytes)?;
            if let (pending, Reply::Outcome(outcome)) = (self.pending.remove(&key)?, reply) {
                out.push(pending.conclude(outcome, call.time()));
            }
        }
        Some(())
    }

    pub fn awaits_answer(&self) -> bool {
        !self.pending.is_empty()
    }

    /// A socket that ends with its process is never seen to close.
    pub fn forget(&mut self, process: ProcessId) {
        self.messages.retain(|_, message| message.process != process);
        self.pending.retain(|_, Pending { lookup, .. }| {
            lookup.process != process || lookup.through.is_none()
        });
    }

    pub fn report_overdue(&mut self, now: HostTime, out: &mut Vec<Event>) {
        self.pending.retain(|_, pending| {
            if pending.waited(now) >= OVERDUE_MS {
                out.push(pending.give_up(now));
            }
            let is_dns = pending.lookup.through.is_none();
            pending.waited(now) < if is_dns { FORGOTTEN_MS } else { FORGOTTEN_BY_DAEMON_MS }
        });
    }
}

#[cfg(test)]
mod tests {
    use ranksnoop_ebpf::Head;

    use super::*;

    const CLOSE: &[u8] = &[];

    /// The name, outcome and milliseconds of each look-up in one socket's calls.
    fn lookups(
        channel: Channel,
        calls: &[(u64, Direction, &[u8])],
    ) -> Vec<(String, Resolution, u32)> {
        let (mut lookups, mut out) = (Lookups::default(), Vec::new());
        for &(milliseconds, direction, bytes) in calls {
            let record = LookupRecord {
                head: Head { time: milliseconds * 1_000_000, kind: 0, pid: 1 },
                sock: 1,
                length: bytes.len() as u64,
                errno: if bytes == CLOSE { libc::EBADF as u32 } else { 0 },
                channel: channel as u32,
            };
            let call = Call { process: ProcessId(1), direction, record, bytes };
            lookups.record(&call, &Names::default(), &mut out);
        }
        let found = out.into_iter().filter_map(|event| match event.body {
            Body::Lookup(lookup) => Some((lookup.name, lookup.outcome, lookup.milliseconds)),
            _ => None,
        });
        found.collect()
    }

    #[test]
    fn musl_asks_all_servers_at_once_and_outwaits_one_that_fails() {
        use Direction::{Received, Sent};
        let packet = |flags: [u8; 2]| {
            [&[0, 7], &flags, &[0, 1, 0, 1, 0, 0, 0, 0][..], b"\x05node0\0\0\x01"].concat()
        };
        let [query, failure, answer] = [[1, 0], [0x81, 2], [0x81, 0]].map(packet);
        let start =
            [(0, Sent, &query[..]), (0, Sent, &query), (1, Received, &failure), (1, Sent, &query)];
        let then = |last| lookups(Channel::UnconnectedDns, &[&start[..], &[last]].concat());
        assert_eq!(then((9, Received, &answer)), [("node0".into(), Resolution::Found, 9)]);
        assert_eq!(then((5000, Received, CLOSE)), [("node0".into(), Resolution::Failed, 5000)]);
    }

    #[test]
    fn of_a_daemons_requests_only_those_about_the_jobs_hosts_are_kept() {
        use Direction::{Received, Sent};
        let words =
            |words: &[u32]| Vec::from_iter(words.iter().flat_map(|word| word.to_ne_bytes()));
        let (reply, none) = (words(&[24, 0, 0, 0]), words(&[0, 0]));
        let asked = [(0x11, "ada\0"), (0x52, "payroll.example\0"), (0x52, "node0\0")];
        let asked =
            asked.map(|(command, name)| (words(&[16 + name.len() as u32, command, 0, 0]), name));
        let calls = asked.iter().flat_map(|(header, name)| {
            [
                (0, Sent, &header[..]),
                (0, Sent, name.as_bytes()),
                (3, Received, &reply),
                (3, Received, &none),
            ]
        });
        let found = lookups(Channel::Sssd, &Vec::from_iter(calls));
        assert_eq!(found, [("node0".into(), Resolution::NoSuchName, 3)]);
    }

    #[test]
    fn only_names_that_may_be_the_jobs_are_kept() {
        let mut names = Names { search_domains: ["svc.local".into()].into(), ..Names::default() };
        names.add("Head.Pods.");
        assert_eq!(names.own("head.pods.svc.local"), Some("head.pods"));
        assert_eq!(names.own("node7.svc.local"), Some("node7"));
        assert_eq!(names.own("10.0.0.1"), Some("10.0.0.1"));
        assert_eq!(names.own("payroll.example.svc.local"), None);
        assert_eq!(names.own("payroll.example"), None);
    }
}
