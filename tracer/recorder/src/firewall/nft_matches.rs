//! The match expressions of `nft -j`, to conditions.

use std::collections::HashMap;

use ranksnoop_capture::Interface;
use ranksnoop_capture::firewall::Condition;
use ranksnoop_capture::firewall::End::{Destination, Source};
use serde_json::Value;

use super::conditions::{SYN, Selector, all, any, constant, not, tcp_flag};

/// What the names in a rule stand for.
pub struct Scope<'a> {
    pub sets: &'a HashMap<String, Vec<Value>>,
    /// `None` in the families that see the devices below the host's interfaces.
    pub interfaces: Option<&'a [Interface]>,
}

/// The name and the content of an object such as `{"drop": null}`.
pub fn tagged(value: &Value) -> (&str, &Value) {
    let entry = value.as_object().and_then(|object| object.iter().next());
    entry.map_or(("", &Value::Null), |(name, content)| (name, content))
}

impl Scope<'_> {
    pub fn is_set(&self, value: &Value) -> bool {
        value.get("set").is_some() || value.as_str().is_some_and(|name| name.starts_with('@'))
    }

    pub fn elements<'v>(&'v self, set: &'v Value) -> Option<&'v [Value]> {
        match set.get("set") {
            Some(Value::Array(elements)) => Some(elements),
            Some(only) => Some(std::slice::from_ref(only)),
            None => self.sets.get(set.as_str()?).map(Vec::as_slice),
        }
    }

    pub fn condition(&self, test: &Value) -> Condition {
        let (left, right) = (&test["left"], &test["right"]);
        let port = right.as_u64().filter(|_| matches!(self.selector(left), Selector::Port(_)));
        let up_to = |port: u64| self.selector(left).between("0", &port.to_string());
        let from = |port: u64| self.selector(left).between(&port.to_string(), "65535");
        let holds = match (test["op"].as_str().unwrap_or_default(), port) {
            ("in", _) if let Some((seen, bits)) = flags_seen(left).zip(flags(right)) => {
                constant(seen & bits != 0)
            }
            ("in", _) if let Value::Array(bits) = right => {
                any(bits.iter().map(|bit| self.equals(left, bit)))
            }
            ("in" | "==", _) => self.equals(left, right),
            ("!=", _) => not(self.equals(left, right)),
            ("<=", Some(port)) => up_to(port),
            (">", Some(port)) => not(up_to(port)),
            (">=", Some(port)) => from(port),
            ("<", Some(port)) => not(from(port)),
            _ => Condition::Unknown,
        };
        all([implied(left), holds])
    }

    /// Whether a verdict map's key is that of one entry.
    pub fn lookup(&self, key: &Value, entry: &Value) -> Condition {
        all([implied(key), self.equals(key, entry)])
    }

    fn equals(&self, left: &Value, right: &Value) -> Condition {
        if self.is_set(right) {
            let Some(elements) = self.elements(right) else { return Condition::Unknown };
            // A map's entry is a pair.
            let keys = elements.iter().map(|element| element.get(0).unwrap_or(element));
            return any(keys.map(|key| self.equals(left, key)));
        }
        let selector = self.selector(left);
        match (tagged(left), tagged(right)) {
            (_, ("elem", element)) => self.equals(left, &element["val"]),
            (("concat", Value::Array(keys)), ("concat", Value::Array(values))) => {
                all(keys.iter().zip(values).map(|(key, value)| self.equals(key, value)))
            }
            (("fib", fib), _) if let Some(exists) = right.as_bool() => match fib_flags(fib)[..] {
                ["saddr"] | ["saddr", "iif" | "mark"] | ["saddr", "mark", "iif"] => {
                    if exists {
                        Condition::ReversePath
                    } else {
                        not(Condition::ReversePath)
                    }
                }
                _ => Condition::Unknown,
            },
            _ if let Some((seen, bits)) = flags_seen(left).zip(flags(right)) => {
                constant(seen == bits)
            }
            (_, ("prefix", prefix)) => {
                selector.equals(&format!("{}/{}", word(&prefix["addr"]), prefix["len"]))
            }
            (_, ("range", range)) => selector.between(&word(&range[0]), &word(&range[1])),
            _ => selector.equals(&word(right)),
        }
    }

    fn selector(&self, left: &Value) -> Selector<'_> {
        let (kind, expression) = tagged(left);
        let field = |name| expression[name].as_str().unwrap_or_default();
        let interface = |end| {
            self.interfaces.map_or(Selector::Unknown, |all| Selector::Interface(end, all, '*'))
        };
        match (kind, field("protocol"), field(if kind == "payload" { "field" } else { "key" })) {
            ("payload", "ip" | "ip6", "saddr") => Selector::Address(Source),
            ("payload", "ip" | "ip6", "daddr") => Selector::Address(Destination),
            ("payload", "tcp" | "th", "sport") => Selector::Port(Source),
            ("payload", "tcp" | "th", "dport") => Selector::Port(Destination),
            ("payload", "ip", "protocol")
            | ("payload", "ip6", "nexthdr")
            | ("meta", _, "l4proto") => Selector::Protocol,
            ("meta", _, "nfproto" | "protocol") => Selector::Family,
            ("meta", _, "iif" | "iifname") => interface(Source),
            ("meta", _, "oif" | "oifname") => interface(Destination),
            ("meta", _, "pkttype") => Selector::PacketType,
            ("meta", _, "mark") => Selector::Mark,
            ("&", ..) if expression[0]["meta"]["key"] == "mark" => Selector::Mark,
            ("ct", _, "state") => Selector::State,
            ("ct", _, "status") => Selector::Status,
            ("fib", ..) if field("result") == "type" => match fib_flags(expression)[..] {
                ["saddr"] => Selector::AddressType(Source),
                ["daddr"] => Selector::AddressType(Destination),
                _ => Selector::Unknown,
            },
            _ => Selector::Unknown,
        }
    }
}

/// A header's field matches only packets that have the header, even under `!=`.
fn implied(left: &Value) -> Condition {
    match tagged(left) {
        ("concat" | "&", Value::Array(parts)) => all(parts.iter().map(implied)),
        ("payload", header) => match header["protocol"].as_str().unwrap_or_default() {
            "ip" => Condition::Ipv4,
            "ip6" => not(Condition::Ipv4),
            "udp" | "udplite" | "icmp" | "icmpv6" | "igmp" | "sctp" | "dccp" | "esp" | "ah"
            | "comp" | "gre" | "arp" => Condition::NEVER,
            _ => Condition::ALWAYS,
        },
        _ => Condition::ALWAYS,
    }
}

/// What a SYN gives for `tcp flags`, with or without a mask.
fn flags_seen(left: &Value) -> Option<u64> {
    match tagged(left) {
        ("payload", header) if header["protocol"] == "tcp" && header["field"] == "flags" => {
            Some(SYN)
        }
        ("&", operands) => Some(flags_seen(&operands[0])? & flags(&operands[1])?),
        _ => None,
    }
}

fn flags(value: &Value) -> Option<u64> {
    match value.get("|").unwrap_or(value) {
        Value::Array(parts) => parts.iter().try_fold(0, |bits, part| Some(bits | flags(part)?)),
        Value::String(name) => tcp_flag(name),
        number => number.as_u64(),
    }
}

fn fib_flags(fib: &Value) -> Vec<&str> {
    match &fib["flags"] {
        Value::Array(flags) => flags.iter().filter_map(Value::as_str).collect(),
        only => only.as_str().into_iter().collect(),
    }
}

/// Empty for anything but a name or a number.
fn word(value: &Value) -> String {
    match value {
        Value::String(name) => name.clone(),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    }
}
