//! Whether a rule's text could match a SYN, where a capture has only the text.
//!
//! Protocols, ports, addresses and states that are spelled out are compared. Any other condition,
//! and any earlier rule that accepts, is taken not to stand in the way.

use std::net::{IpAddr, SocketAddr};

use ranksnoop_capture::{Action, FirewallRule, Prefix};

pub fn may_block(rule: &FirewallRule, hook: &str, from: IpAddr, to: SocketAddr) -> bool {
    let other_family = if to.is_ipv4() { ["ip6 ", "ip6tables"] } else { ["ip ", "iptables"] };
    // A chain of its own, with no hook, may be reached from any.
    let for_forwarding = ["forward", "_fwd_", "docker"]
        .iter()
        .any(|part| rule.chain.to_ascii_lowercase().contains(part));
    let in_path = rule
        .hook
        .as_deref()
        .map_or(!for_forwarding, |own| own == hook || hook == "input" && own == "prerouting");
    let text = rule.text.replace(", ", ",").replace("{ ", "").replace(" }", "");
    let words: Vec<_> =
        text.split(' ').take_while(|word| !["reject", "-j"].contains(word)).collect();
    matches!(rule.action, Action::Drop | Action::Reject)
        && in_path
        && !rule.table.starts_with(other_family[0])
        && !rule.tool.starts_with(other_family[1])
        && (0..words.len()).all(|at| holds(&words, at, from, to) != Some(false))
}

/// The condition that starts at one word, if it is one that can be judged.
fn holds(words: &[&str], at: usize, from: IpAddr, to: SocketAddr) -> Option<bool> {
    let (value, unequal) = match words.get(at + 1..)? {
        ["!=", value, ..] => (*value, true),
        [value, ..] => (*value, at > 0 && words[at - 1] == "!"),
        [] => return None,
    };
    let any = |test: &dyn Fn(&str) -> Option<bool>| {
        Some(value.split(',').map(test).collect::<Option<Vec<_>>>()?.contains(&true))
    };
    let matched = match words[at] {
        "udp" | "icmp" | "icmpv6" if ["dport", "sport", "type"].contains(&value) => {
            return Some(false);
        }
        "-p" | "l4proto" | "protocol" | "nexthdr" => {
            any(&|name| Some(["tcp", "6", "all"].contains(&name)))?
        }
        "nfproto" => any(&|family| Some((family == "ipv4") == to.is_ipv4()))?,
        "dport" | "--dport" | "--dports" => any(&|range| {
            let (low, high) = range.split_once(['-', ':']).unwrap_or((range, range));
            Some((low.parse().ok()?..=high.parse().ok()?).contains(&to.port()))
        })?,
        "saddr" | "-s" if !from.is_unspecified() => any(&|prefix| contains(prefix, from))?,
        "daddr" | "-d" => any(&|prefix| contains(prefix, to.ip()))?,
        "state" | "--ctstate" | "--state" if value != "--state" => {
            any(&|state| Some(state.eq_ignore_ascii_case("new")))?
        }
        _ => return None,
    };
    Some(matched != unequal)
}

fn contains(prefix: &str, ip: IpAddr) -> Option<bool> {
    let (address, length) =
        prefix.split_once('/').unwrap_or((prefix, if ip.is_ipv4() { "32" } else { "128" }));
    Some(Prefix { address: address.parse().ok()?, length: length.parse().ok()? }.contains(ip))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_that_cannot_match_are_told_from_those_that_can() {
        for (text, expected) in [
            ("policy drop;", true),
            ("tcp dport != 29500 reject with icmp type host-prohibited", true),
            ("tcp dport { 22, 39000-41000 } drop", true),
            ("ip saddr @banned drop", true),
            ("-A INPUT -s 10.0.0.0/24 -p tcp -m tcp ! --dport 22 -j DROP", true),
            ("tcp dport { 22, 80 } drop", false),
            ("meta nfproto ipv6 drop", false),
            ("udp dport 40000 drop", false),
            ("ct state invalid drop", false),
            ("ip saddr != 10.0.0.0/8 drop", false),
            ("-A INPUT -p udp -j DROP", false),
            ("-A INPUT -m state --state INVALID -j DROP", false),
            ("-A INPUT -d 10.0.0.9/32 -j REJECT --reject-with tcp-reset", false),
        ] {
            let (tool, table, chain) = ("nftables".into(), "inet fw".into(), "in".into());
            let rule = FirewallRule {
                tool,
                table,
                chain,
                hook: Some("input".into()),
                action: Action::Drop,
                to_port: None,
                text: text.into(),
            };
            assert_eq!(
                may_block(&rule, "input", [10, 0, 0, 2].into(), ([10, 0, 0, 1], 40000).into()),
                expected,
                "{text}"
            );
        }
    }
}
