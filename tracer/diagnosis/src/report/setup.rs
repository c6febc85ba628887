//! The versions, interfaces and variables that a maintainer asks for, in a few lines for any job.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::section::Section;
use crate::model::{Host, Library, Model, Process};
use crate::rules::{Finding, words};

const MOST_HOSTS: usize = 4;
const MOST_VALUES: usize = 3;
/// These differ from rank to rank, or from run to run, by design.
const IDENTITIES: [&str; 5] =
    ["RANK", "SLURM_PROCID", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"];

pub fn of(model: &Model, findings: &[Finding]) -> Section {
    // Launchers and shells have variables too, and count only where no rank was seen.
    let any_rank = model.processes.iter().any(|process| process.member.is_some());
    let counts = |process: &&Process| {
        if any_rank { process.member.is_some() } else { process.launch.is_some() }
    };
    let processes: Vec<_> = model.processes.iter().filter(counts).collect();
    let lines =
        [versions(model, &processes), interfaces(model, findings), variables(model, &processes)];
    Section { before: lines.concat(), ..Section::new("Set-up") }
}

/// The hosts on which each value of one thing was seen.
#[derive(Default)]
struct Spread<'a>(BTreeMap<&'a str, BTreeSet<&'a str>>);

impl<'a> Spread<'a> {
    fn add(&mut self, value: &'a str, host: &'a Host) {
        self.0.entry(value).or_default().insert(&host.name);
    }

    /// The value alone if all of `hosts` have it. Otherwise each with its hosts, the rarest first.
    fn describe(&self, hosts: usize, label: impl Fn(&str) -> String) -> String {
        let mut values: Vec<_> = self.0.iter().collect();
        values.sort_by_key(|(_, on)| on.len());
        let one = |(value, on): &(&&str, &BTreeSet<&str>)| match on.len() {
            all if all == hosts && self.0.len() == 1 => label(value),
            many if many > MOST_HOSTS => format!("{} on {many} hosts", label(value)),
            _ => format!("{} on {}", label(value), words::list(on.iter().map(|&host| host.into()))),
        };
        let rest = values.len().saturating_sub(MOST_VALUES);
        let rest = (rest > 0).then(|| words::count(rest, "other value"));
        values.iter().take(MOST_VALUES).map(one).chain(rest).collect::<Vec<_>>().join("; ")
    }
}

fn host_count(processes: &[&Process]) -> usize {
    processes.iter().map(|process| process.host).collect::<BTreeSet<_>>().len()
}

fn versions(model: &Model, processes: &[&Process]) -> Vec<String> {
    let (mut kernels, mut nccl) = (Spread::default(), Spread::default());
    model.hosts.iter().for_each(|host| kernels.add(&host.kernel, host));
    for process in processes {
        if let Some(library) = process.nccl() {
            nccl.add(
                library.version.as_deref().unwrap_or("(version unknown)"),
                &model[process.host],
            );
        }
    }
    let libraries = processes.iter().find_map(|process| process.nccl());
    let name = libraries.map(|library| library.vendor).unwrap_or_default().library();
    let found = [
        format!("ranksnoop {}", env!("CARGO_PKG_VERSION")),
        kernels.describe(model.hosts.len(), |release| format!("Linux {release}")),
        nccl.describe(host_count(processes), |version| format!("{name} {version}")),
    ];
    let found: Vec<_> = found.into_iter().filter(|text| !text.is_empty()).collect();
    vec![format!("Versions: {}", found.join("; "))]
}

/// Of the first few hosts, starting with those that the findings are about.
fn interfaces(model: &Model, findings: &[Finding]) -> Vec<String> {
    let blamed: BTreeSet<_> = findings.iter().flat_map(|finding| &finding.hosts).collect();
    let mut hosts: Vec<_> = model.hosts.iter().filter(|host| host.facts.is_some()).collect();
    hosts.sort_by_key(|host| !blamed.contains(&host.name));
    let line = |host: &&Host| {
        let ports = words::list(host.facts.iter().flat_map(|facts| facts.rdma_ports.clone()));
        let rdma = if ports.is_empty() { "" } else { "; RDMA " };
        format!("Interfaces of {}: {}{rdma}{ports}", host.name, addressed(host))
    };
    let rest = hosts.len().saturating_sub(MOST_HOSTS);
    let rest = (rest > 0).then(|| format!("Not listed: {}", words::count(rest, "more host")));
    hosts.iter().take(MOST_HOSTS).map(line).chain(rest).collect()
}

/// Leaves out the dozens of links, as of containers, that have only what the kernel gave them.
fn addressed(host: &Host) -> String {
    let described = host.interfaces().iter().filter_map(|interface| {
        let chosen = interface.addresses.iter().filter(|prefix| match prefix.address {
            IpAddr::V4(ip) => !ip.is_loopback(),
            IpAddr::V6(ip) => !ip.is_loopback() && !ip.is_unicast_link_local(),
        });
        let mut facts: Vec<_> = chosen.map(|prefix| prefix.to_string()).collect();
        if facts.is_empty() {
            return None;
        }
        let link = &interface.link;
        facts.extend(link.kind.iter().chain(&link.driver).take(1).cloned());
        facts.extend(link.mtu.map(|mtu| format!("MTU {mtu}")));
        facts.extend((!interface.up).then(|| "down".into()));
        Some(format!("{} ({})", interface.name, words::list(facts)))
    });
    Some(words::list(described))
        .filter(|list| !list.is_empty())
        .unwrap_or("only loopback and link-local addresses".into())
}

fn variables(model: &Model, processes: &[&Process]) -> Vec<String> {
    let mut spreads: BTreeMap<&str, Spread> = BTreeMap::new();
    for process in processes {
        let from_files = process.facts.nccl_conf.iter().map(|(name, set)| (name, &set.value));
        for (name, value) in process.facts.environment.iter().flatten().chain(from_files) {
            if !IDENTITIES.contains(&name.as_str()) && !name.ends_with("_RANK") {
                spreads.entry(name).or_default().add(value, &model[process.host]);
            }
        }
    }
    let hosts = host_count(processes);
    let describe = |(name, spread): (&&str, &Spread)| {
        spread.describe(hosts, |value| format!("{name}={}", words::shell_word(value)))
    };
    let set: Vec<_> = spreads.iter().map(describe).collect();
    let known = processes.iter().any(|process| process.facts.environment.is_some());
    let mut unset = [Library::Gloo, Library::Nccl].map(Library::interface_variable).to_vec();
    unset.retain(|name| known && !spreads.contains_key(name));
    [("Set at launch", set.join("; ")), ("Not set at launch", unset.join(", "))]
        .into_iter()
        .filter(|(_, list)| !list.is_empty())
        .map(|(label, list)| format!("{label}: {list}"))
        .collect()
}
