//! Why Gloo or NCCL chose a loopback address, from the process's own settings and host.

use std::net::IpAddr;

use crate::adapters::nccl::selects;
use crate::model::{Host, Library, Model, Process};
use ranksnoop_capture::HostsLine;

/// `library` is `None` when no message told which it is.
pub fn of(
    model: &Model,
    library: Option<Library>,
    process: &Process,
    ip: IpAddr,
) -> Option<String> {
    let host = &model[process.host];
    let variable = library.unwrap_or(Library::Gloo).interface_variable();
    let is_set = |name: &str, value: &str| {
        let file = process
            .facts
            .nccl_conf
            .get(name)
            .map_or(String::new(), |setting| format!(" in {}", setting.file));
        Some(format!("{name}={value} is set{file} on {}", host.name))
    };
    if let (Some(Library::Nccl), Some(id)) = (library, process.setting("NCCL_COMM_ID")) {
        let root = id.rsplit_once(':').map_or(id, |(root, _)| root).trim_matches(['[', ']']);
        if root == "localhost"
            || root.parse().is_ok_and(|root: IpAddr| root.is_loopback())
            || hosts_line(host, root, ip).is_some()
        {
            return is_set("NCCL_COMM_ID", id);
        }
    }
    let setting = match (process.setting(variable), &process.facts.environment) {
        (Some(value), _) if selects(value, "lo") => return is_set(variable, value),
        (Some(value), _) => {
            format!("{variable} was {value} at launch, so the program has changed it since")
        }
        (None, Some(_)) => format!("{variable} was not set at launch"),
        (None, None) => "its environment could not be read".into(),
    };
    let name = &host.facts.as_ref()?.name;
    Some(match (library, hosts_line(host, name, ip)) {
        (Some(Library::Nccl), _) if host.addresses().all(|ip| ip.is_loopback()) => {
            format!("{} has no other address", host.name)
        }
        (Some(Library::Nccl | Library::Mpi), _) => setting,
        (_, Some(line)) => {
            format!(
                "line {} of /etc/hosts on {} maps its name {name} to {ip}, and {setting}",
                line.number, host.name
            )
        }
        (Some(Library::Gloo), None) => format!(
            "{setting}, and /etc/hosts on {} does not map its name {name} to {ip}. Gloo falls back to loopback \
             when that name gives no address of the host",
            host.name
        ),
        (None, None) => return None,
    })
}

fn hosts_line<'a>(host: &'a Host, name: &str, ip: IpAddr) -> Option<&'a HostsLine> {
    let maps = |line: &&HostsLine| {
        line.address == ip && line.names.iter().any(|known| known.eq_ignore_ascii_case(name))
    };
    host.facts.as_ref()?.hosts_lines.iter().find(maps)
}
