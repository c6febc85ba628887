use super::bind_conflict::{self, Claim, Conflict};
use crate::model::Model;
use crate::rules::{Evidence, Finding, words};

rule! {
    /// The job could not bind a port, because the kernel had handed it to another socket.
    ///
    /// A port in the ephemeral range can go at any moment to a `bind` to port 0, or become the
    /// source port of an outgoing connection. A rank that waits for a local master can even be
    /// given the master's port and connect to itself. A closed connection keeps its port for 60 s
    /// more, in TIME_WAIT, with no owner. Finding a free port, closing it and binding it later
    /// invites all of these, and by the time anyone runs `ss` the thief is gone.
    ///
    /// **You may see** `Address already in use` now and then, with nothing listening on the port.
    ///
    /// **How it is found.** The recorder keeps the recent history of every port in the namespace,
    /// and looks up who had this one at the instant of the failure.
    ///
    /// **Fix.** Use a port outside `net.ipv4.ip_local_port_range`, or add it to
    /// `net.ipv4.ip_local_reserved_ports`. Code that picks a free port should keep the socket.
    PortRace
}

fn check(model: &Model) -> Vec<Finding> {
    bind_conflict::conflicts(model).iter().filter_map(|conflict| finding(model, conflict)).collect()
}

fn finding(model: &Model, conflict: &Conflict) -> Option<Finding> {
    let (holder, port) = (conflict.holder?, conflict.refusal.address.port());
    let thief = if holder.owner == Some(conflict.process) {
        "the same process".into()
    } else {
        words::briefly(model, holder.owner)
    };
    let remote = holder.remote.map_or(String::new(), |remote| remote.to_string());
    let (reason, action) = match conflict.claim(model) {
        Claim::Deliberate => return None,
        Claim::AnyPort => (
            format!("bind(:0) had handed it to {thief}"),
            format!("asked for any port with bind(:0) and was given {}", holder.local),
        ),
        Claim::Outgoing => (
            format!("an outgoing connection of {thief} had it as its source port"),
            format!("connected to {remote} and was given {} as its source", holder.local),
        ),
        Claim::SelfConnect => (
            format!("{thief} had connected to itself on it"),
            format!(
                "dialled {remote} before anything listened, was given the same port as its source, and so connected to itself"
            ),
        ),
        Claim::Leftover => (
            "a closed connection still held it in TIME_WAIT".into(),
            format!("had a connection from {} to {remote}", holder.local),
        ),
    };
    let at = holder.opened.min(conflict.refusal.at);
    let mut history = vec![match holder.owner {
        None if holder.found.is_some() => {
            let text = format!(
                "a connection from {} to {remote} was in TIME_WAIT, with no owner",
                holder.local
            );
            if conflict.claim(model) == Claim::Leftover {
                Evidence::new(model, at, holder.host, None, text)
            } else {
                Evidence::by_owner(model, at, holder, action)
            }
        }
        _ => Evidence::by_owner(model, at, holder, action),
    }];
    let lingering = conflict.lingering_since();
    history.extend(lingering.map(|closed| {
        Evidence::by_owner(
            model,
            closed,
            holder,
            "closed it, which keeps the port in TIME_WAIT for 60 s",
        )
    }));
    let still = if lingering.is_some() && conflict.claim(model) != Claim::Leftover {
        ", and it was still in TIME_WAIT"
    } else {
        ""
    };
    let mut finding = conflict.finding(model, &format!("{reason}{still}"), history);

    let host = &model[holder.host];
    let range = host
        .facts
        .as_ref()
        .and_then(|facts| facts.ephemeral_ports.clone())
        .filter(|range| range.contains(&port));
    let another = conflict.move_to_another_port(model);
    finding.cause = range.as_ref().map(|range| {
        format!("port {port} is in {}'s ephemeral range, {}-{}, from which the kernel serves any socket", host.name, range.start(), range.end())
    });
    finding.fix = match (conflict.picker(model), range) {
        (Some(_), _) => {
            format!("keep the socket that found the port open until it is used, or {another}")
        }
        (None, Some(_)) => format!(
            "{another}, which is outside that range; or add {port} to net.ipv4.ip_local_reserved_ports on {}",
            host.name
        ),
        (None, None) => {
            format!("wait 60 s, or {another}. A server that sets SO_REUSEADDR can restart at once")
        }
    };
    Some(finding)
}
