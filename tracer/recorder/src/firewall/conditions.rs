//! Builds the conditions of both tools, and settles what is the same for every TCP SYN.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ranksnoop_capture::firewall::{Condition, CtState, End};
use ranksnoop_capture::{Interface, Prefix};

/// A longer list is replaced by shorter prefixes that cover it.
const MOST_PREFIXES: usize = 1024;
pub const SYN: u64 = 2;

pub fn constant(holds: bool) -> Condition {
    if holds { Condition::ALWAYS } else { Condition::NEVER }
}

pub fn not(condition: Condition) -> Condition {
    match condition {
        Condition::Not { of } => *of,
        Condition::Unknown => Condition::Unknown,
        _ if condition == Condition::ALWAYS => Condition::NEVER,
        _ if condition == Condition::NEVER => Condition::ALWAYS,
        _ => Condition::Not { of: condition.into() },
    }
}

pub fn all(conditions: impl IntoIterator<Item = Condition>) -> Condition {
    let mut parts = Vec::new();
    for condition in conditions {
        match condition {
            Condition::All { of } => parts.extend(of),
            _ if condition == Condition::NEVER => return condition,
            _ => parts.push(condition),
        }
    }
    parts.dedup();
    if parts.len() == 1 { parts.remove(0) } else { Condition::All { of: parts } }
}

pub fn any(conditions: impl IntoIterator<Item = Condition>) -> Condition {
    use Condition::{Port, Prefix};
    let mut parts = Vec::new();
    for condition in conditions {
        match (parts.last_mut(), condition) {
            (_, Condition::Any { of }) => parts.extend(of),
            (_, condition) if condition == Condition::ALWAYS => return condition,
            (Some(Prefix { end, among }), Prefix { end: same, among: more }) if *end == same => {
                among.extend(more);
            }
            (Some(Port { end, among }), Port { end: same, among: more }) if *end == same => {
                among.extend(more);
            }
            (_, condition) => parts.push(condition),
        }
    }
    parts.dedup();
    let mut parts: Vec<_> = parts.into_iter().map(bounded).collect();
    if parts.len() == 1 { parts.remove(0) } else { Condition::Any { of: parts } }
}

/// Outside the prefixes that cover a long list there is still no match. Inside, it is unknown.
fn bounded(condition: Condition) -> Condition {
    let Condition::Prefix { end, among } = &condition else { return condition };
    if among.len() <= MOST_PREFIXES {
        return condition;
    }
    let mut cover: BTreeSet<_> = among.iter().map(|one| (one.address, one.length)).collect();
    for most in (0..128).step_by(4).rev() {
        if cover.len() > MOST_PREFIXES {
            let shorten = |(address, length): (IpAddr, u8)| {
                let length = length.min(most);
                (Prefix { address, length }.network().address, length)
            };
            cover = cover.into_iter().map(shorten).collect();
        }
    }
    let among = cover.into_iter().map(|(address, length)| Prefix { address, length }).collect();
    all([Condition::Prefix { end: *end, among }, Condition::Unknown])
}

pub fn is_decidable(condition: &Condition) -> bool {
    match condition {
        Condition::All { of } | Condition::Any { of } => of.iter().all(is_decidable),
        Condition::Not { of } => is_decidable(of),
        other => *other != Condition::Unknown,
    }
}

/// The bit of a TCP flag.
pub fn tcp_flag(name: &str) -> Option<u64> {
    let names = ["fin", "syn", "rst", "psh", "ack", "urg", "ecn", "cwr"];
    match &*name.to_ascii_lowercase() {
        "none" => Some(0),
        "all" => Some(0x3f),
        name => names.iter().position(|known| *known == name).map(|bit| 1 << bit),
    }
}

/// What a rule compares with a value.
#[derive(Clone, Copy)]
pub enum Selector<'a> {
    Family,
    Protocol,
    Address(End),
    AddressType(End),
    Port(End),
    /// With the host's interfaces, and the character that ends a prefix of names.
    Interface(End, &'a [Interface], char),
    PacketType,
    State,
    Status,
    Mark,
    Unknown,
}

impl Selector<'_> {
    pub fn equals(self, value: &str) -> Condition {
        self.try_equals(value).unwrap_or(Condition::Unknown)
    }

    fn try_equals(self, value: &str) -> Option<Condition> {
        Some(match (self, &*value.to_ascii_lowercase()) {
            // Nothing, or a verdict map's catch-all.
            (_, "" | "*") => return None,
            (Self::Family, "ip" | "ipv4") => Condition::Ipv4,
            (Self::Family, "ip6" | "ipv6") => not(Condition::Ipv4),
            (Self::Family, "arp") => Condition::NEVER,
            (Self::Protocol, name) => constant(matches!(name, "tcp" | "6" | "all")),
            (Self::Address(end), _) => {
                let prefix = match value.split_once('/') {
                    Some((ip, length)) => {
                        Prefix { address: ip.parse().ok()?, length: length.parse().ok()? }
                    }
                    None => Prefix::of_one(value.parse().ok()?),
                };
                Condition::Prefix { end, among: vec![prefix] }
            }
            (Self::AddressType(end), "local") => Condition::Local { end },
            (Self::AddressType(end), "unicast") => not(Condition::Local { end }),
            (Self::AddressType(_) | Self::PacketType, "broadcast" | "multicast" | "anycast") => {
                Condition::NEVER
            }
            (Self::PacketType, "host" | "unicast") => Condition::ALWAYS,
            (Self::Port(_), _) => self.between(value, value),
            (Self::Interface(_, _, '+'), "+") => Condition::ALWAYS,
            (Self::Interface(end, interfaces, wildcard), _) => {
                let matches = |name: &&String| match value.strip_suffix(wildcard) {
                    Some(start) => name.starts_with(start),
                    None => *name == value,
                };
                let names = interfaces.iter().map(|interface| &interface.name);
                let among: Vec<_> = names.filter(matches).cloned().collect();
                if among.is_empty() {
                    Condition::NEVER
                } else {
                    Condition::Interface { end, among }
                }
            }
            (Self::State, "new") => Condition::State { state: CtState::New },
            (Self::State, "untracked") => Condition::State { state: CtState::Untracked },
            (Self::State, "invalid") => Condition::State { state: CtState::Invalid },
            (Self::State, "established" | "related") => Condition::NEVER,
            (Self::State | Self::Status, "dnat") => Condition::Dnat,
            (Self::Mark, mark) => {
                let mark = mark.split('/').next()?.trim_start_matches("0x");
                Condition::Mark { unmarked: u64::from_str_radix(mark, 16).ok()? == 0 }
            }
            _ => return None,
        })
    }

    pub fn between(self, first: &str, last: &str) -> Condition {
        match self {
            Self::Port(end) if let (Ok(first), Ok(last)) = (first.parse(), last.parse()) => {
                Condition::Port { end, among: vec![first..=last] }
            }
            Self::Address(end) if let (Ok(first), Ok(last)) = (first.parse(), last.parse()) => {
                Condition::AddressRange { end, first, last }
            }
            _ => Condition::Unknown,
        }
    }
}
