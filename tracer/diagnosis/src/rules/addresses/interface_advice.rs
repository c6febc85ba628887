//! Which interface a library should have used, and how to tell it so.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use crate::model::{HostRef, JobRef, Library, Model, Place, Socket};
use crate::rules::words::{self, shell_word};
use ranksnoop_capture::Interface;

/// The hosts that need the setting, by name.
pub type AffectedHosts = BTreeMap<String, Option<Place>>;

/// The job's first connection between `host` and another host.
pub fn working_connection(model: &Model, job: JobRef, host: HostRef) -> Option<&Socket> {
    let sockets = model.sockets_of_job(job).filter(|socket| socket.host == host);
    let leaves_host = |socket: &&Socket| {
        socket.is_connection()
            && !socket.local.ip().is_loopback()
            && model.far_place(socket) != Some(Place::Host(host))
    };
    sockets.filter(leaves_host).min_by_key(|socket| (!socket.protocol.is_training(), socket.opened))
}

/// The interface for `host`, and the reason to believe in it.
fn choose(model: &Model, job: JobRef, key: HostRef) -> Option<(&Interface, String)> {
    let host = &model[key];
    if let Some(socket) = working_connection(model, job, key)
        && let Some(interface) = host.interface_with(socket.local.ip())
    {
        let peer = words::place(model, model.far_place(socket)?);
        return Some((
            interface,
            format!(
                "{} ({}) carried the job's working connection with {peer}",
                interface.name,
                socket.local.ip()
            ),
        ));
    }
    let named = |name: &str| host.interface(name);
    let others = model
        .host_refs()
        .filter(|other| *other != key)
        .flat_map(|other| model[other].addresses().map(move |ip| (other, ip)));
    let mut others = others.filter(|(_, ip)| ip.is_ipv4() && !host.has(*ip));
    let routed = others.find_map(|(other, ip)| {
        Some((named(host.route_to(ip)?)?, format!("has the route to {}", model[other].name)))
    });
    let default = || {
        Some((
            named(host.route_to(IpAddr::V4(Ipv4Addr::UNSPECIFIED))?)?,
            "has the default route".into(),
        ))
    };
    let usable = |interface: &&Interface| {
        interface.up && interface.addresses.first().is_some_and(|own| !own.address.is_loopback())
    };
    let only = || match host.interfaces().iter().filter(usable).collect::<Vec<_>>()[..] {
        [only] => Some((only, "is the only other interface".into())),
        _ => None,
    };
    let (interface, why): (_, String) = routed.or_else(default).or_else(only)?;
    Some((interface, format!("no connection between hosts worked; {} {why}", interface.name)))
}

/// What to set on each host. `seen_from` is a captured host, to which the others have a route.
pub fn fix(
    model: &Model,
    job: JobRef,
    libraries: &[Library],
    affected: &AffectedHosts,
    seen_from: HostRef,
) -> String {
    let mut hosts_by_advice: BTreeMap<String, (Vec<String>, Option<String>)> = BTreeMap::new();
    let in_own_words = |interface: &str, host: &str, ip: &str| {
        model.interface_setting(job, libraries.first().copied(), interface, host, ip)
    };
    for (name, place) in affected {
        let (advice, why) = match *place {
            Some(Place::Host(host)) if let Some((interface, why)) = choose(model, job, host) => {
                let (name, ip) = (
                    shell_word(&interface.name),
                    interface.addresses.first().map(|own| own.address.to_string()),
                );
                let own = in_own_words(&name, &model[host].name, &ip.unwrap_or_default());
                (own.unwrap_or_else(|| set(model, host, interface, libraries)), Some(why))
            }
            place => {
                let own = in_own_words("NAME", name, "ADDRESS");
                (own.unwrap_or_else(|| look_up(model, job, libraries, place, seen_from)), None)
            }
        };
        hosts_by_advice.entry(advice).or_insert((Vec::new(), why)).0.push(name.clone());
    }
    let sentence = |(advice, (hosts, why)): (String, (Vec<String>, Option<String>))| {
        let why = why.map_or(String::new(), |why| format!(" ({why})"));
        format!("on {}, {advice}{why}", words::list(hosts))
    };
    hosts_by_advice.into_iter().take(4).map(sentence).collect::<Vec<_>>().join("; ")
}

fn assignments(libraries: &[Library], value: impl Fn(Library) -> String) -> String {
    let assign =
        |library: &Library| format!("{}={}", library.interface_variable(), value(*library));
    libraries.iter().map(assign).collect::<Vec<_>>().join(" ")
}

fn set(model: &Model, host: HostRef, interface: &Interface, libraries: &[Library]) -> String {
    let name = &interface.name;
    if interface.addresses.first().is_some_and(|first| first.address.is_loopback()) {
        let variables = assignments(libraries, |_| "NAME".into());
        return format!(
            "move the routable address from {name} to a dummy interface and set {variables} to it, since only an interface's first address is used"
        );
    }
    // NCCL reads a name as a prefix unless it starts with `=`.
    let ambiguous = model[host]
        .interfaces()
        .iter()
        .any(|other| other.name != *name && other.name.starts_with(name));
    let value = |library| {
        shell_word(&format!(
            "{}{name}",
            if library == Library::Nccl && ambiguous { "=" } else { "" }
        ))
    };
    format!("set {}", assignments(libraries, value))
}

/// Without the host's capture its interface names are unknown, so the advice finds them there.
fn look_up(
    model: &Model,
    job: JobRef,
    libraries: &[Library],
    place: Option<Place>,
    seen_from: HostRef,
) -> String {
    let own = working_connection(model, job, seen_from).map(|socket| socket.local.ip());
    let own = own.or_else(|| model[seen_from].addresses().find(|ip| !ip.is_loopback()));
    let command = match (place, own) {
        (Some(Place::Address(ip)), _) => format!("$(ip -o addr show to {ip} | awk '{{print $2}}')"),
        (Some(Place::Host(_)), _) | (_, None) => "NAME".into(),
        (None, Some(ip)) => format!("$(ip -o route get {ip} | sed 's/.* dev //; s/ .*//')"),
    };
    let which =
        if command == "NAME" { ", with the interface that reaches the other hosts" } else { "" };
    format!("set {}{which}", assignments(libraries, |_| command.clone()))
}
