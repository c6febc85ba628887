//! Facts about a host, read in the job's own namespaces.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;

use super::job_files::Root;
use super::links::Links;
use super::namespaces::View;
use super::{firewall, programs};
use ranksnoop_capture::{HostFacts, HostsLine, Interface, Link, Prefix, Route};

const MOST_ROUTES: usize = 512;

/// `names` are those that the job was told to connect to.
pub fn facts(view: &View, names: &BTreeSet<String>) -> std::io::Result<HostFacts> {
    view.inside(|| {
        let name = name();
        let wanted =
            |found: &str| names.iter().chain([&name]).any(|name| name.eq_ignore_ascii_case(found));
        let interfaces = with_links(interfaces());
        let (firewall, rule_set) = firewall::read(&interfaces).unzip();
        HostFacts {
            netns: view.netns,
            interfaces,
            routes: routes(),
            hosts_lines: hosts_lines(&view.root.read("/etc/hosts").unwrap_or_default(), wanted),
            ephemeral_ports: ephemeral_ports(),
            backlog_limit: sysctl("core/somaxconn").first().copied(),
            resolvers: resolver_setting(&view.root, "nameserver")
                .iter()
                .filter_map(|word| word.parse().ok())
                .collect(),
            rdma_ports: rdma_ports(&view.root),
            firewall,
            rule_set,
            socket_programs: programs::loaded(),
            name,
        }
    })
}

fn sysctl<T: std::str::FromStr>(name: &str) -> Vec<T> {
    let text = fs::read_to_string(format!("/proc/sys/net/{name}")).unwrap_or_default();
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

/// Of the calling thread's namespace.
pub fn ephemeral_ports() -> Option<std::ops::RangeInclusive<u16>> {
    sysctl("ipv4/ip_local_port_range").first_chunk().map(|&[low, high]| low..=high)
}

/// The words that follow `keyword` in /etc/resolv.conf.
pub fn resolver_setting(root: &Root, keyword: &str) -> Vec<String> {
    let file = root.read("/etc/resolv.conf").unwrap_or_default();
    file.lines()
        .filter_map(|line| line.strip_prefix(keyword))
        .flat_map(str::split_whitespace)
        .map(str::to_owned)
        .collect()
}

fn rdma_ports(root: &Root) -> Vec<String> {
    let mut active = Vec::new();
    for device in root.list("/sys/class/infiniband") {
        let folder = format!("/sys/class/infiniband/{device}/ports");
        let is_active = |port: &String| {
            root.read(&format!("{folder}/{port}/state"))
                .is_some_and(|state| state.trim() == "4: ACTIVE")
        };
        active.extend(
            root.list(&folder).into_iter().filter(is_active).map(|port| format!("{device}:{port}")),
        );
    }
    active
}

fn with_links(mut interfaces: Vec<Interface>) -> Vec<Interface> {
    let Ok(links) = Links::open() else { return interfaces };
    for mut entry in links.list().into_values() {
        if let Some(interface) =
            interfaces.iter_mut().find(|interface| interface.name == entry.name)
        {
            links.ask_driver(&mut entry);
            interface.link = entry.link;
        }
    }
    interfaces
}

pub fn name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into()
}

fn ip(address: Option<SockaddrStorage>) -> Option<IpAddr> {
    let address = address?;
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
}

/// In the order that NCCL and Gloo see them.
pub fn interfaces() -> Vec<Interface> {
    let mut interfaces: Vec<Interface> = Vec::new();
    for entry in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let length = match ip(entry.netmask) {
            Some(IpAddr::V4(mask)) => mask.to_bits().count_ones(),
            Some(IpAddr::V6(mask)) => mask.to_bits().count_ones(),
            None => 0,
        };
        let address = ip(entry.address).map(|address| Prefix { address, length: length as u8 });
        match interfaces.iter_mut().find(|known| known.name == entry.interface_name) {
            Some(known) => known.addresses.extend(address),
            None => interfaces.push(Interface {
                name: entry.interface_name,
                up: entry.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_RUNNING),
                addresses: address.into_iter().collect(),
                link: Link::default(),
            }),
        }
    }
    interfaces
}

fn routes() -> Vec<Route> {
    let read =
        |file| fs::read_to_string(format!("/proc/thread-self/net/{file}")).unwrap_or_default();
    let hex = |text: &str| u32::from_str_radix(text, 16).ok();
    let route = |address, length: u32, interface: &str, metric| Route {
        to: Prefix { address, length: length as u8 },
        interface: interface.into(),
        metric,
    };
    let parse = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [interface, to, _, _, _, _, metric, mask, _, _, _] => {
            let to = Ipv4Addr::from(hex(to)?.to_ne_bytes());
            Some(route(to.into(), hex(mask)?.count_ones(), interface, metric.parse().ok()?))
        }
        [to, length, _, _, _, metric, _, _, _, interface] if interface != "lo" => {
            let to = Ipv6Addr::from_bits(u128::from_str_radix(to, 16).ok()?);
            Some(route(to.into(), hex(length)?, interface, hex(metric)?))
        }
        _ => None,
    };
    (read("route") + &read("ipv6_route")).lines().filter_map(parse).take(MOST_ROUTES).collect()
}

fn hosts_lines(file: &str, wanted: impl Fn(&str) -> bool) -> Vec<HostsLine> {
    let parse = |(number, line): (u32, &str)| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?.parse().ok()?;
        let names: Vec<String> = words.map(str::to_owned).collect();
        names.iter().any(|name| wanted(name)).then_some(HostsLine { number, address, names })
    };
    (1..).zip(file.lines()).filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_jobs_lines_of_a_hosts_file_are_kept() {
        let file =
            "10.0.0.9 payroll\r\n# 10.0.0.1 node\r\n\r\n127.0.1.1\tnode.lan  node # added\r\n";
        let names = vec!["node.lan".into(), "node".into()];
        let line = HostsLine { number: 4, address: [127, 0, 1, 1].into(), names };
        assert_eq!(hosts_lines(file, |name| name == "node"), [line]);
    }
}
