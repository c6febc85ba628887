use crate::adapters::nccl::selects;
use crate::model::{Flow, JobRef, Library, Model, Protocol};
use crate::rules::words::{self, shell_word};
use crate::rules::{Finding, Severity, by_job};
use ranksnoop_capture::Interface;

rule! {
    /// The job's traffic leaves by another interface than the one that was chosen.
    ///
    /// `NCCL_SOCKET_IFNAME` and `GLOO_SOCKET_IFNAME` choose only the address to listen on. The routing
    /// table chooses the way out, so with two NICs on one subnet everything leaves by the first.
    ///
    /// **You may see** the speed of a slower NIC that no log mentions.
    ///
    /// **How it is found.** The kernel is asked for the route of each pair of addresses with bulk
    /// traffic, policy rules included. Its interface is compared with the one that the rank published
    /// an address of. An address on a dummy or loopback interface is meant to be routed, and is not reported.
    ///
    /// **Fix.** Add routes to the peers through the chosen interface, or give each NIC its own subnet.
    WrongEgress
}

struct Case<'a> {
    flow: &'a Flow,
    chosen: &'a Interface,
    used: &'a Interface,
    setting: Option<String>,
}

fn check(model: &Model) -> Vec<Finding> {
    let cases = model.training_flows().filter_map(|(job, flow)| Some((job, case(model, flow)?)));
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn case<'a>(model: &'a Model, flow: &'a Flow) -> Option<Case<'a>> {
    let (socket, used) = (&model[flow.socket], model.egress(flow)?);
    let (host, owner) = (&model[socket.host], socket.owner?);
    let library = if socket.protocol == Protocol::Gloo { Library::Gloo } else { Library::Nccl };
    let value = model[owner].setting(library.interface_variable());
    let own = match value {
        Some(value)
            if selects(value, &used.name)
                && host.interface_with(socket.local.ip()) == Some(used) =>
        {
            return None;
        }
        // The setting is from the launch, so the listeners must bear it out.
        Some(value) if !selects(value, &used.name) => {
            let listeners = model.peer_listeners(owner).map(|listener| listener.local.ip());
            listeners
                .filter(|ip| {
                    host.interface_with(*ip)
                        .is_some_and(|interface| selects(value, &interface.name))
                })
                .last()?
        }
        _ => socket.local.ip(),
    };
    let chosen = host
        .interface_with(own)
        .filter(|chosen| chosen.name.split(':').next() != Some(&used.name))?;
    let only_holds_addresses = chosen.name == "lo" || chosen.link.kind.as_deref() == Some("dummy");
    let setting = value.map(|value| format!("{}={value}", library.interface_variable()));
    (!only_holds_addresses).then_some(Case { flow, chosen, used, setting })
}

fn finding(model: &Model, job: JobRef, cases: &[Case]) -> Option<Finding> {
    let Case { flow, chosen, used, setting } = cases.first()?;
    let (socket, peer) = (&model[flow.socket], flow.totals.to);
    let (host, far) = (&model[socket.host].name, words::place(model, model.far_place(socket)?));
    let summary = format!(
        "{host} sends to {far} through {}, not through {}, which the job chose",
        used.name, chosen.name
    );
    let mut finding = Finding::new(model, job, flow.at, Severity::Warning, summary);
    let because = setting.as_ref().map_or(String::new(), |setting| format!(", with {setting}"));
    finding.cite(
        model,
        socket.opened,
        socket,
        format!("listened on an address of {}{because}", chosen.name),
    );
    finding.cite(
        model,
        flow.at,
        socket,
        format!(
            "sent {} from {} to {peer}, whose route is through {}",
            words::size(flow.totals.bytes),
            flow.totals.from,
            used.name
        ),
    );
    finding.blame(model, cases.iter().map(|case| model[case.flow.socket].host));
    let on_subnet = |interface: &Interface| {
        interface.addresses.iter().find(|own| own.contains(peer)).map(|own| own.address)
    };
    finding.cause = on_subnet(chosen).and(on_subnet(used)).map(|_| {
        format!("both are on the subnet of {peer}, and the routing table prefers {}", used.name)
    });
    let name = shell_word(&chosen.name);
    finding.fix = match on_subnet(chosen) {
        Some(own) => format!(
            "on {host}, run `sudo ip route replace {peer} dev {name} src {own}`, and likewise for each peer and host; or give each NIC a subnet of its own"
        ),
        None => format!(
            "on {host}, add a route to {peer} through {name}; or choose interfaces that are on one network on all hosts"
        ),
    };
    Some(finding)
}
