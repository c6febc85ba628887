//! Adds up sampled counters into totals for each pair of addresses. No event is needed per message.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::time::Instant;

use super::links::{self, Links};
use super::tcp_info::TcpInfo;
use ranksnoop_capture::{Netns, SocketId, Traffic};

/// An interval with less than this from one address to another is a pause.
const BULK_BYTES: u64 = 64 << 10;
/// Start-up alone stays below this.
const REPORTED_BYTES: u64 = 1 << 20;

/// One connection's counters at the two ends of an interval.
pub struct Progress {
    pub socket: SocketId,
    pub addresses: (IpAddr, IpAddr),
    pub before: TcpInfo,
    pub after: TcpInfo,
}

impl Progress {
    fn gain(&self, counter: impl Fn(&TcpInfo) -> u64) -> u64 {
        counter(&self.after).saturating_sub(counter(&self.before))
    }

    fn bytes(&self) -> u64 {
        self.gain(|info| info.bytes_acked)
    }
}

struct Pair {
    totals: Traffic,
    /// Since its latest bulk interval. It counts only if another follows.
    paused_ms: u64,
    most_acked: u64,
}

#[derive(Default)]
pub struct Meter {
    pairs: HashMap<(IpAddr, IpAddr), Pair>,
    last_reading: Option<Instant>,
    /// Bytes that each link had sent by then. They are read only on a host with a bond.
    link_bytes: HashMap<String, u64>,
}

impl Meter {
    /// The totals that this interval has changed.
    pub fn add(
        &mut self,
        netns: Netns,
        progress: Vec<Progress>,
        links: Option<&Links>,
        has_bond: bool,
    ) -> Vec<Traffic> {
        let interval_ms = self
            .last_reading
            .replace(Instant::now())
            .map_or(u64::MAX, |last| last.elapsed().as_millis() as u64);
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        progress.into_iter().for_each(|one| groups.entry(one.addresses).or_default().push(one));
        groups.retain(|(from, to), flows| {
            from != to
                && !to.is_loopback()
                && flows.iter().map(Progress::bytes).sum::<u64>() >= BULK_BYTES
        });
        for (_, pair) in
            self.pairs.iter_mut().filter(|(addresses, _)| !groups.contains_key(addresses))
        {
            pair.paused_ms += interval_ms;
        }
        let unknown = groups.keys().any(|addresses| !self.pairs.contains_key(addresses));
        let listed = links.filter(|_| has_bond || unknown).map(Links::list).unwrap_or_default();

        let mut changed = Vec::new();
        for ((from, to), flows) in groups {
            let pair = self.pairs.entry((from, to)).or_insert_with(|| {
                let interface =
                    links.and_then(|links| Some(listed.get(&links.route(from, to)?)?.name.clone()));
                Pair {
                    totals: Traffic::none(netns, from, to, flows[0].socket, interface),
                    paused_ms: 0,
                    most_acked: 0,
                }
            });
            pair.add(&flows, interval_ms);
            for member in bond_members(&listed, pair.totals.interface.as_deref()) {
                let sent = self
                    .link_bytes
                    .get(&member.name)
                    .map_or(0, |before| member.bytes_sent.saturating_sub(*before));
                *pair.totals.members.entry(member.name.clone()).or_default() += sent;
            }
            changed.extend((pair.totals.bytes >= REPORTED_BYTES).then(|| pair.totals.clone()));
        }
        self.link_bytes = listed.into_values().map(|link| (link.name, link.bytes_sent)).collect();
        changed
    }
}

impl Pair {
    fn add(&mut self, flows: &[Progress], interval_ms: u64) {
        let Some(busiest) = flows.iter().max_by_key(|flow| flow.bytes()) else { return };
        let totals = &mut self.totals;
        let loaded = || flows.iter().filter(|flow| flow.bytes() * 10 >= busiest.bytes());
        let longest = |counter: fn(&TcpInfo) -> u64| {
            (loaded().map(|flow| flow.gain(counter)).max().unwrap_or(0) / 1000).min(interval_ms)
        };
        let sum = |counter: fn(&TcpInfo) -> u32| {
            flows.iter().map(|flow| flow.gain(|info| counter(info).into())).sum::<u64>()
        };
        let sending_ms = longest(|info| info.busy);
        // The first interval began before the traffic did.
        totals.span_ms += if totals.bytes == 0 {
            sending_ms
        } else {
            interval_ms + std::mem::take(&mut self.paused_ms)
        };
        let rtt_sum = u64::from(totals.rtt_us) * totals.sending_ms
            + u64::from(busiest.after.rtt) * sending_ms;
        totals.sending_ms += sending_ms;
        totals.rtt_us = (rtt_sum / totals.sending_ms.max(1)) as u32;
        totals.least_rtt_us = totals.least_rtt_us.min(busiest.after.least_rtt);
        totals.receiver_limited_ms += longest(|info| info.receiver_limited);
        totals.sender_limited_ms += longest(|info| info.sender_limited);
        totals.bytes += flows.iter().map(Progress::bytes).sum::<u64>();
        totals.segments += sum(|info| info.data_segments_out);
        totals.retransmissions += sum(|info| info.total_retransmits);
        totals.flows = totals.flows.max(loaded().count() as u32);
        if busiest.after.bytes_acked > self.most_acked {
            (totals.socket, self.most_acked) = (busiest.socket, busiest.after.bytes_acked);
        }
    }
}

/// The members of the bond that `interface` is, or lies on as a VLAN or a bridge does.
fn bond_members<'a>(
    listed: &'a BTreeMap<u32, links::Entry>,
    interface: Option<&str>,
) -> impl Iterator<Item = &'a links::Entry> {
    let parent = listed
        .values()
        .find(|entry| Some(&*entry.name) == interface)
        .and_then(|entry| entry.link.parent.as_deref());
    let carries = |entry: &&links::Entry| {
        let bridged = interface.is_some() && entry.link.member_of.as_deref() == interface;
        entry.link.bond.is_some() && (bridged || [interface, parent].contains(&Some(&entry.name)))
    };
    let bond = listed.values().find(carries).map(|bond| &bond.name);
    listed.values().filter(move |entry| bond.is_some() && entry.link.member_of.as_ref() == bond)
}
