//! Who looks names up on a host, and so where a failure to find one is put right.

use std::net::Ipv4Addr;

use crate::model::Host;
use crate::rules::words;
use ranksnoop_capture::{Lookup, NameService};

const RESOLVED_STUB: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);

/// The daemon behind a look-up. systemd-resolved also answers as a name server.
pub fn service(host: &Host, lookup: &Lookup) -> Option<NameService> {
    let uses_stub = host.facts.as_ref().is_some_and(|facts| facts.resolvers == [RESOLVED_STUB]);
    lookup.through.or(uses_stub.then_some(NameService::Resolved))
}

/// `DNS`, or `sssd and DNS`, in the order in which they were first asked.
pub fn asked<'a>(host: &Host, lookups: impl Iterator<Item = &'a Lookup>) -> String {
    let mut names = Vec::new();
    for lookup in lookups {
        let name = service(host, lookup).map_or("DNS".into(), |service| service.to_string());
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names.join(" and ")
}

/// What is slow or silent: `the name server of node1 (10.0.0.9)`.
pub fn culprit(host: &Host, service: Option<NameService>) -> Option<String> {
    if let Some(service) = service {
        return Some(format!("{service} on {}, or a server that it asks,", host.name));
    }
    let servers = host.facts.iter().flat_map(|facts| &facts.resolvers);
    let servers = words::list(servers.map(|ip| ip.to_string()));
    (!servers.is_empty()).then(|| format!("the name server of {} ({servers})", host.name))
}

/// How to mend a resolver that is slow or silent.
pub fn repair(service: Option<NameService>) -> &'static str {
    match service {
        Some(NameService::Resolved) => "correct the name servers that `resolvectl status` lists",
        Some(NameService::Sssd) => {
            "correct sssd's servers, or take sss out of the hosts line of /etc/nsswitch.conf"
        }
        Some(NameService::Nscd) => {
            "correct the name servers in /etc/resolv.conf, and then restart nscd"
        }
        Some(NameService::Unknown) | None => "correct the name servers in /etc/resolv.conf",
    }
}

/// What may keep a name unknown although it has been added.
pub fn caveat(service: NameService, name: &str) -> Option<&'static str> {
    match service {
        NameService::Resolved if !name.contains('.') => Some(
            "systemd-resolved asks DNS for a name without a dot only under a search domain, which `resolvectl domain` lists",
        ),
        NameService::Nscd => {
            Some("nscd remembers a failure until it expires or `sudo nscd -i hosts` is run")
        }
        NameService::Sssd => Some("sssd remembers a failure until it expires or sssd is restarted"),
        NameService::Resolved | NameService::Unknown => None,
    }
}
