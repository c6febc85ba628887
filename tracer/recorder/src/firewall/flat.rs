//! The flat list of the rules that can divert or stop a packet, each as its text.

use std::collections::HashSet;

use ranksnoop_capture::firewall::Tool;
use ranksnoop_capture::{Action, FirewallRule};

use super::text::{self, Syntax};

/// A Kubernetes node has tens of thousands.
const MOST_RULES: usize = 2000;

/// `nftables` is nft's text, and `saved` that of each iptables variant.
pub fn list(nftables: &str, saved: &[(Tool, String)]) -> Vec<FirewallRule> {
    let iptables: Vec<_> =
        saved.iter().flat_map(|(tool, listing)| from_iptables(tool.name(), listing)).collect();
    let chains: HashSet<_> =
        iptables.iter().map(|rule| (&*rule.tool, &*rule.table, &*rule.chain)).collect();
    // nft lists the tables of iptables-nft too, in words that their author would not know.
    let mut rules = from_nftables(nftables);
    rules.retain(|rule| match rule.table.split_once(' ') {
        Some(("ip", table)) => !chains.contains(&("iptables", table, &rule.chain)),
        Some(("ip6", table)) => !chains.contains(&("ip6tables", table, &rule.chain)),
        _ => true,
    });
    rules.extend(iptables);
    rules.sort_by_key(|rule| rule.action == Action::Dnat);
    rules.truncate(MOST_RULES);
    rules
}

fn word_after<'a>(words: &[&'a str], markers: &[&str]) -> Option<&'a str> {
    words
        .windows(2)
        .find(|pair| markers.contains(&pair[0]))
        .map(|pair| pair[1].trim_end_matches(';'))
}

fn action(word: &str) -> Option<Action> {
    Some(match word.trim_end_matches(';').to_ascii_lowercase().as_str() {
        "redirect" => Action::Redirect,
        "dnat" => Action::Dnat,
        "tproxy" => Action::Tproxy,
        "queue" | "nfqueue" => Action::Queue,
        "drop" => Action::Drop,
        "reject" => Action::Reject,
        _ => return None,
    })
}

fn rule(
    tool: &str,
    place: (&str, &str, Option<String>),
    action: Action,
    words: &[&str],
) -> FirewallRule {
    let target = word_after(words, &["to", "--to-ports", "--on-port", "--to-destination"]);
    FirewallRule {
        tool: tool.into(),
        table: place.0.into(),
        chain: place.1.into(),
        hook: place.2,
        action,
        to_port: target
            .and_then(|target| target.rsplit(':').next()?.split('-').next()?.parse().ok()),
        text: text::joined(words),
    }
}

fn from_nftables(listing: &str) -> Vec<FirewallRule> {
    let (mut table, mut chain, mut hook) = (String::new(), None, None);
    let mut rules = Vec::new();
    for (line, handle) in listing.lines().map(text::without_handle) {
        let Some(words) = text::words(line, Syntax::Nftables) else { continue };
        let mut words = &words[..];
        match words {
            ["table", family, name, ..] => table = format!("{family} {name}"),
            ["chain", name, "{"] => (chain, hook) = (Some(*name), None),
            ["}"] => chain = None,
            ["type", ..] => {
                hook = word_after(words, &["hook"]).map(str::to_owned);
                words = &words[words.len().saturating_sub(2)..];
            }
            // It may be the middle of a comment.
            _ if handle.is_none() => continue,
            _ => {}
        }
        if let Some((chain, action)) = chain.zip(words.iter().rev().find_map(|word| action(word)))
            && words[0] != "chain"
            && word_after(words, &["jump", "goto", "status"]).and_then(self::action).is_none()
        {
            rules.push(rule("nftables", (&table, chain, hook.clone()), action, words));
        }
    }
    rules
}

fn from_iptables(tool: &str, listing: &str) -> Vec<FirewallRule> {
    const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
    let mut table = "";
    let mut rules = Vec::new();
    for line in listing.lines() {
        table = line.strip_prefix('*').unwrap_or(table);
        let Some(words) = text::words(line, Syntax::Iptables) else { continue };
        let (chain, target, words) = match words[..] {
            ["-A", chain, ..] => (chain, word_after(&words, &["-j"]), words.clone()),
            [chain, policy, ..] if chain.starts_with(':') => {
                (&chain[1..], Some(policy), vec!["-P", &chain[1..], policy])
            }
            _ => continue,
        };
        let hook = BUILT_IN.contains(&chain).then(|| chain.to_ascii_lowercase());
        rules.extend(
            target.and_then(action).map(|action| rule(tool, (table, chain, hook), action, &words)),
        );
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    fn brief(rules: Vec<FirewallRule>) -> Vec<String> {
        let line = |r: FirewallRule| {
            format!(
                "{}/{} {:?} {:?} {:?}: {}",
                r.table, r.chain, r.hook, r.action, r.to_port, r.text
            )
        };
        rules.into_iter().map(line).collect()
    }

    #[test]
    fn nftables_listing() {
        let listing = "table inet av {\n\tchain out {\n\t\ttype nat hook output priority -101; policy accept;\n\
            \t\tmeta mark 0x1 accept comment \"do not drop me\" # handle 2\n\t\tct status dnat accept # handle 3\n\
            \t\tmeta l4proto tcp redirect to :15001 comment \"secret\" # handle 4\n\t}\n\
            \tchain in {\n\t\ttype filter hook input priority filter; policy drop;\n\t}\n}\n";
        assert_eq!(
            brief(from_nftables(listing)),
            [
                "inet av/out Some(\"output\") Redirect Some(15001): meta l4proto tcp redirect to :15001",
                "inet av/in Some(\"input\") Drop None: policy drop;",
            ]
        );
    }

    #[test]
    fn iptables_listing() {
        let listing = "*nat\n:OUTPUT ACCEPT [0:0]\n\
            -A MESH -p tcp -m comment --comment \"a -j DROP\" -j REDIRECT --to-ports 15001\nCOMMIT\n\
            *filter\n:INPUT DROP [3:180]\n-A INPUT -j ACCEPT\n";
        assert_eq!(
            brief(from_iptables("iptables", listing)),
            [
                "nat/MESH None Redirect Some(15001): -A MESH -p tcp -j REDIRECT --to-ports 15001",
                "filter/INPUT Some(\"input\") Drop None: -P INPUT DROP",
            ]
        );
    }
}
