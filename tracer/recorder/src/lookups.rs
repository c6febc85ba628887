//! Pairs DNS queries with their answers, and keeps those that may be about the job's hosts.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ranksnoop_ebpf::DataRecord;

use ranksnoop_capture::wire::dns;
use ranksnoop_capture::{Body, Event, HostTime, Lookup, ProcessId, Question, Resolution};

/// A query is reported as unanswered from this age on. No resolver's timeout is shorter.
const OVERDUE_MS: u32 = 900;
/// No resolver library waits longer.
const FORGOTTEN_MS: u32 = 30_000;

/// The host names that a capture may hold. Other services that the job uses are its own business.
#[derive(Default)]
pub struct Names {
    /// Those that the job was told to connect to, and its hosts' own.
    pub given: BTreeSet<String>,
    pub search_domains: BTreeSet<String>,
}

impl Names {
    pub fn add(&mut self, name: &str) {
        self.given.insert(name.trim_end_matches('.').to_ascii_lowercase());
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
}

/// By socket and query id.
#[derive(Default)]
pub struct Lookups(BTreeMap<(u64, u16), Pending>);

impl Lookups {
    pub fn record(
        &mut self,
        record: &DataRecord,
        bytes: &[u8],
        process: ProcessId,
        names: &Names,
        out: &mut Vec<Event>,
    ) -> Option<()> {
        let t = HostTime(record.head.time);
        let on_socket = (record.sock, 0)..=(record.sock, u16::MAX);
        if record.offset != 0 {
            for (_, pending) in self.0.extract_if(on_socket, |_, _| true) {
                let overdue = pending.waited(t) >= OVERDUE_MS;
                out.push(pending.conclude(
                    if overdue { Resolution::Unanswered } else { Resolution::NoResolver },
                    t,
                ));
            }
            return None;
        }
        let packet = dns::packet(bytes).filter(|packet| packet.question != Question::Other)?;
        let key = (record.sock, packet.id);
        if let Some(outcome) = packet.resolution {
            out.push(self.0.remove(&key)?.conclude(outcome, t));
            // glibc does not wait for the other answer of a server that has failed.
            let abandoned = self.0.extract_if(on_socket, |_, _| outcome == Resolution::Failed);
            out.extend(abandoned.map(|(_, pending)| pending.conclude(outcome, t)));
            return None;
        }
        let (name, question) = (names.own(&packet.name)?.into(), packet.question);
        let lookup =
            Lookup { process, name, question, outcome: Resolution::Unanswered, milliseconds: 0 };
        let earlier = self.0.insert(key, Pending { asked: t, lookup })?;
        out.push(earlier.conclude(Resolution::Unanswered, t));
        Some(())
    }

    pub fn report_overdue(&mut self, now: HostTime, out: &mut Vec<Event>) {
        self.0.retain(|_, pending| {
            if pending.waited(now) >= OVERDUE_MS {
                out.push(pending.conclude(Resolution::Unanswered, now));
            }
            pending.waited(now) < FORGOTTEN_MS
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
