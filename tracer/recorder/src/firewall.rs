//! The nftables and iptables rules that can divert or stop a packet.

use std::path::Path;
use std::process::{Command, Stdio};

use ranksnoop_capture::{Action, FirewallRule};

/// The recorder is root, so the user's PATH plays no part.
const SYSTEM_FOLDERS: [&str; 4] = ["/usr/sbin", "/sbin", "/usr/bin", "/bin"];
/// A Kubernetes node has tens of thousands.
const MOST_RULES: usize = 2000;
const LONGEST_RULE: usize = 300;

/// The rules of the calling thread's namespace, or `None` if no tool could list any.
pub fn rules() -> Option<Vec<FirewallRule>> {
    let mut listings = Vec::new();
    for (family, names) in [("iptables", "ip_tables_names"), ("ip6tables", "ip6_tables_names")] {
        // Asking the legacy tool where nobody uses it would load its kernel modules.
        let tables = std::fs::read(format!("/proc/thread-self/net/{names}")).unwrap_or_default();
        if !tables.is_empty() {
            let text = run(&format!("{family}-legacy-save"), &[])
                .or_else(|| run(&format!("{family}-save"), &[]));
            listings.push(text.map(|text| from_iptables(&format!("{family}-legacy"), &text)));
        }
        listings
            .push(run(&format!("{family}-nft-save"), &[]).map(|text| from_iptables(family, &text)));
    }
    // nft lists the tables of iptables-nft too, in words that their author would not know.
    let listed_by_iptables = |rule: &FirewallRule| {
        let tool = if rule.table.starts_with("ip6 ") { "ip6tables" } else { "iptables" };
        let table = rule.table.strip_prefix("ip ").or(rule.table.strip_prefix("ip6 "));
        let same = |other: &FirewallRule| {
            other.tool == tool && Some(&*other.table) == table && other.chain == rule.chain
        };
        listings.iter().flatten().flatten().any(same)
    };
    let nftables = run("nft", &["--stateless", "--terse", "list", "ruleset"]).map(|text| {
        from_nftables(&text).into_iter().filter(|rule| !listed_by_iptables(rule)).collect()
    });
    listings.insert(0, nftables);
    let mut rules: Vec<_> =
        listings.into_iter().flatten().reduce(|all, more| [all, more].concat())?;
    rules.sort_by_key(|rule| rule.action == Action::Dnat);
    rules.truncate(MOST_RULES);
    Some(rules)
}

pub fn system_program(name: &str) -> Option<std::path::PathBuf> {
    SYSTEM_FOLDERS.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.exists())
}

fn run(program: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(system_program(program)?)
        .args(arguments)
        .env_clear()
        .stdin(Stdio::null())
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}

/// The words of a rule, less its comment and anything else in quotes that has a space in it.
fn words(line: &str) -> Vec<&str> {
    let mut words = Vec::new();
    let mut rest = line.trim();
    while !rest.is_empty() {
        let end = match rest.strip_prefix('"') {
            Some(quoted) => quoted.find('"').map(|end| end + 2),
            None => rest.find(' '),
        };
        let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
        if matches!(words.last(), Some(&("comment" | "--comment"))) && word != "--comment" {
            while matches!(words.last(), Some(&("comment" | "--comment" | "-m"))) {
                words.pop();
            }
        } else {
            words.push(word);
        }
        rest = after.trim_start();
    }
    words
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
        text: words.join(" ").chars().take(LONGEST_RULE).collect(),
    }
}

fn from_nftables(listing: &str) -> Vec<FirewallRule> {
    let (mut table, mut chain, mut hook) = (String::new(), None, None);
    let mut rules = Vec::new();
    for line in listing.lines() {
        let mut words = &words(line)[..];
        match words {
            ["table", family, name, ..] => table = format!("{family} {name}"),
            ["chain", name, "{"] => (chain, hook) = (Some(*name), None),
            ["}"] => chain = None,
            ["type", ..] => {
                hook = word_after(words, &["hook"]).map(str::to_owned);
                words = &words[words.len().saturating_sub(2)..];
            }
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
        let words = words(line);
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
            \t\tmeta mark 0x1 accept comment \"do not drop me\"\n\t\tct status dnat accept\n\
            \t\tmeta l4proto tcp redirect to :15001 comment \"secret\"\n\t}\n\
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
