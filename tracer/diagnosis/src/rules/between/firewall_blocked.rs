use std::collections::HashSet;
use std::time::Duration;

use crate::durations::RECOVERY;
use crate::model::{Model, Place};
use crate::rules::dials::{self, Attempt};
use crate::rules::{Confidence, Finding, Severity, by_job, words};
use ranksnoop_capture::Errno;

rule! {
    /// A firewall lets some of the job's connections to a host through, and not the rest.
    ///
    /// Opening the master's port is not enough: Gloo and NCCL listen on ports that the kernel picks,
    /// on every host, and any rank may dial any other.
    ///
    /// **You may see** silence for minutes and then `Connect timeout`, or at once `No route to host`
    /// from a host that answers pings.
    ///
    /// **How it is found.** A connection to an address that the job was given gets no answer for 5 s,
    /// or is rejected, while another connection with the same address works: so the host is up.
    /// Without such a connection it takes the far host's capture, with a listener and a rule. It is
    /// `proven` when the listener was seen and a host at either end has a rule that drops or rejects.
    /// The rule named is the first whose protocol, ports, addresses and states fit; an earlier rule
    /// that accepts is not looked at.
    ///
    /// **Fix.** Allow TCP between the job's hosts on the whole ephemeral range and the master's port.
    FirewallBlocked
}

/// A host that has gone down gives EHOSTUNREACH too, but only after three seconds of ARP.
const PROMPT: Duration = Duration::from_secs(2);

fn check(model: &Model) -> Vec<Finding> {
    let advertised: HashSet<_> = model.adverts.iter().map(|advert| advert.address).collect();
    let is_the_jobs = |one: &Attempt| {
        let owner = &model[one.owner];
        let to_peer = owner.undecoded
            && owner.member.is_some()
            && model[one.socket.host].is_ephemeral(one.target.port());
        advertised.contains(&one.target)
            || owner.meets_at(one.target.port())
            || one.listener.is_some()
            || to_peer
    };
    let attempts = dials::in_vain(model)
        .into_iter()
        .filter(|one| is_the_jobs(one) && !model[one.socket.host].has(one.target.ip()));
    let first =
        |(_, attempts): (_, Vec<Attempt>)| attempts.iter().find_map(|one| finding(model, one));
    by_job(attempts.map(|one| (one.job, one))).filter_map(first).collect()
}

fn finding(model: &Model, attempt: &Attempt) -> Option<Finding> {
    let &Attempt { socket: dial, job, target, dialled, listener, working, .. } = attempt;
    let far = listener
        .map_or(model.place_of(target.ip(), dial.host), |listener| Place::Host(listener.host));
    let far_host = if let Place::Host(host) = far { Some(host) } else { None };
    let inbound = far_host.map_or(Vec::new(), |host| attempt.blocking_rules(model, host, "input"));
    let outbound = attempt.blocking_rules(model, dial.host, "output");
    let like_a_filter = match attempt.errno {
        Some(Errno::REFUSED) => listener.is_some() && !(inbound.is_empty() && outbound.is_empty()),
        Some(errno) => errno.0 == libc::EHOSTUNREACH && attempt.waited < PROMPT,
        None => true,
    };
    // A full accept queue drops SYNs too.
    let backed_up = listener
        .and_then(|listener| listener.queue)
        .is_some_and(|queue| queue.most_waiting >= queue.limit);
    // A host without a capture at that time cannot show its listener.
    let unheard =
        listener.is_none() && far_host.is_some_and(|host| model[host].watched_until > dialled);
    if !like_a_filter
        || backed_up
        || unheard
        || working.is_none() && !attempt.is_filtered_there(model)
    {
        return None;
    }

    let (near_name, far_name) = (model[dial.host].name.clone(), words::place(model, far));
    let is_up = attempt.errno.is_some()
        || far_host.is_some_and(|host| model[host].watched_until > dialled)
        || working.is_some_and(|socket| socket.last_alive() + RECOVERY >= dialled);
    let summary = format!(
        "{near_name} cannot connect to port {} on {far_name}, {}",
        target.port(),
        if is_up {
            "although that host is up"
        } else {
            "which it reached before: a firewall, or that host has gone down since"
        }
    );
    let mut finding = Finding::new(model, job, dialled, Severity::Error, summary);
    if let Some((socket, remote)) = working.and_then(|socket| Some((socket, socket.remote?))) {
        finding.cite(
            model,
            socket.opened,
            socket,
            format!("had a working connection with {remote}"),
        );
    }
    if let Some(socket) = listener {
        finding.cite(model, socket.opened, socket, format!("was listening on {}", socket.local));
    }
    finding.cite(model, dialled, dial, attempt);
    finding.sort_evidence();

    let sides = [(&far_name, &inbound), (&near_name, &outbound)]
        .into_iter()
        .filter(|(_, rules)| !rules.is_empty());
    let candidates: Vec<_> = sides
        .clone()
        .map(|(host, rules)| format!("on {host}, {}", words::firewall_rule(rules[0])))
        .collect();
    finding.hosts = sides.map(|(host, _)| host.clone()).collect();
    finding.confidence = Confidence::proven_if(
        listener.is_some() && !candidates.is_empty() && !model[dial.host].has_gap_since(dialled),
    );
    finding.cause = match far_host {
        _ if !candidates.is_empty() => Some(format!("this can block it: {}", candidates.join("; "))),
        Some(_) => Some("no rule that drops or rejects was seen on either host, so the filter is probably between them".into()),
        None => None,
    };
    if finding.hosts.is_empty() {
        finding.hosts.push(far_name.clone());
    }
    finding.to_confirm = far_host.is_none().then(|| format!("add the capture of {far_name}"));
    let range = model[far_host.unwrap_or(dial.host)]
        .facts
        .as_ref()
        .and_then(|facts| facts.ephemeral_ports.clone());
    let range = range.map_or("the whole ephemeral range".into(), |range| {
        format!("ports {}-{}", range.start(), range.end())
    });
    finding.fix = format!(
        "allow TCP between all of the job's hosts, in both directions, on {range} and on the master's port"
    );
    Some(finding)
}
