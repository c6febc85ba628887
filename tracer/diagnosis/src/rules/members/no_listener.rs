use std::net::SocketAddr;

use ranksnoop_capture::Errno;

use crate::adapters;
use crate::model::{Model, Place, ProcessRef, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Confidence, Finding, by_job, patience};
use crate::waits::{On, Wait};

rule! {
    /// Nobody hosts the store or the root that the ranks keep dialling.
    ///
    /// The master never started, or it listens elsewhere, or it does not know that it is the master.
    /// Ranks that each pick a free port, or are each told `localhost`, look in the wrong place. torchrun
    /// hosts the store only if the endpoint matches the node's own name or what that resolves to, so
    /// an endpoint given as an address fails on a head whose name is on 127.0.1.1. While the job
    /// still runs this is only a note, since the master may be late.
    ///
    /// **You may see** `The client socket has timed out`, or `RendezvousConnectionError`, on all nodes.
    ///
    /// **How it is found.** Every connection to the master's port is refused. Where no variable names
    /// that port, the dial is known by how PyTorch makes it. With the master's capture it is `proven`
    /// that nothing listened; without, a firewall that resets looks the same.
    ///
    /// **Fix.** Start rank 0 where the others expect it, give all ranks one address and port, or tell
    /// torchrun's head that it is the host.
    NoListener
}

fn check(model: &Model) -> Vec<Finding> {
    let is_refused = |wait: &&Wait| {
        let On::Dial(target) = wait.on else { return false };
        wait.waiters.iter().any(|waiter| model[*waiter].meets_at(target.port()))
            && refusals(model, wait).next().is_some()
            && !model.started_up(wait.job)
    };
    let waits = model.waits.iter().filter(is_refused).map(|wait| (wait.job, wait));
    // Of a name's several addresses, the one that leads to another host says the most.
    let finding = |(_, waits): (_, Vec<&Wait>)| {
        let is_local =
            |wait: &Wait| matches!(wait.on, On::Dial(target) if target.ip().is_loopback());
        finding(model, waits.into_iter().min_by_key(|wait| (is_local(wait), wait.since))?)
    };
    let mut findings: Vec<_> = by_job(waits).filter_map(finding).collect();
    // Launches that never met may count as several jobs.
    findings.dedup_by(|a, b| a.summary == b.summary && a.hosts == b.hosts);
    findings
}

fn refusals<'a>(model: &'a Model, wait: &'a Wait) -> impl Iterator<Item = &'a Socket> {
    let target = wait.socket.and_then(|socket| model[socket].target());
    let dials = target.into_iter().flat_map(|target| model.dials_to(target));
    dials.filter(|dial| {
        dial.dial_error().is_some_and(|(_, errno)| errno == Errno::REFUSED)
            && dial.owner.is_some_and(|owner| wait.waiters.contains(&owner))
    })
}

fn finding(model: &Model, wait: &Wait) -> Option<Finding> {
    // A rank says more than a script's probe, and a script's latest probe more than its first.
    let weight = |dial: &&Socket| {
        let owner = dial.owner.map(|owner| &model[owner]);
        owner.map(|owner| {
            (
                owner.exit.is_none() || owner.member.is_some() || owner.is_agent,
                std::cmp::Reverse(dial.opened),
            )
        })
    };
    let first = refusals(model, wait).max_by_key(weight)?;
    let (target, waiter) = (first.target()?, first.owner?);
    // Its earlier attempts were not seen, and the next may be a minute away.
    let was_there = model.predates_recording(&model[waiter]);
    let since = if was_there { model[waiter].started } else { wait.since };
    let severity = patience::severity(model, waiter, since)?;
    let place = model.place_of(target.ip(), first.host);
    let (master, terms) = (words::place(model, place), model.terms(waiter));
    let summary = format!("nothing listens on {target}, where the ranks are to meet");
    let mut finding = Finding::new(model, wait.job, first.opened, severity, summary);
    let attempts = refusals(model, wait).filter(|dial| dial.owner == first.owner).count();
    let action = format!("dialled {target} and was refused ({})", count(attempts, "attempt"));
    finding.cite(model, first.opened, first, action);
    (finding.passing, finding.hosts) = (true, vec![master.clone()]);
    finding.fix = match model[waiter].uses_etcd() {
        true => format!("start etcd on {target}, or correct --rdzv-endpoint"),
        false => format!(
            "start {} on {master} with port {}, or give every {} the address of the host that has it",
            terms.head,
            target.port(),
            terms.caller
        ),
    };
    let Place::Host(host) = place else {
        finding.confidence = Confidence::Likely;
        finding.to_confirm = Some(format!("add the capture of {master}"));
        return Some(finding);
    };
    // Whoever looks for a free port may listen on it for a moment.
    let came_up = |socket: &Socket| {
        socket.listening.is_some() && socket.closed.is_none_or(|closed| closed > first.opened)
    };
    if model.listeners_at(host, target).any(came_up) {
        return None;
    }
    if let Some(listener) = model.on_port(host, target.port()).find(|socket| came_up(socket)) {
        finding.cite(model, listener.opened, listener, format!("listened on {}", listener.local));
        finding.sort_evidence();
        finding.cause =
            Some(format!("on {master} that port is open on {} alone", listener.local.ip()));
        finding.fix = format!(
            "have {} listen on {} or on every address",
            words::briefly(model, listener.owner),
            target.ip()
        );
        return model.job_of_socket(listener).map(|_| finding);
    }
    let elsewhere =
        model.waits_of(wait.job).find(|other| matches!(other.on, On::StoreClients | On::Nodes));
    let hosted = || {
        let mut open = model[wait.job]
            .processes
            .iter()
            .filter_map(|host| adapters::open_meeting(model, *host));
        open.find(|meeting| adapters::is_meeting_for(model, meeting, &model[waiter]))
    };
    let elsewhere = elsewhere.and_then(|other| Some(&model[other.socket?])).or_else(hosted);
    let was_watched =
        !model[host].has_gap_since(first.opened) && model[host].watched_until > first.opened;
    let is_inferred =
        model[waiter].store_port.is_some() && model[waiter].facts.meeting_place().is_none();
    finding.confidence =
        Confidence::proven_if(was_watched && (!is_inferred || elsewhere.is_some()));
    let is_head =
        |dial: &&Socket| dial.host == host && dial.owner.is_some_and(|owner| model[owner].is_agent);
    if let Some(store) = elsewhere {
        point_to(model, store, waiter, target, &mut finding);
    } else if let Some(head) = refusals(model, wait).find(is_head)
        && !target.ip().is_loopback()
        && !model[waiter].uses_etcd()
    {
        if head.owner != first.owner {
            finding.cite(
                model,
                head.opened,
                head,
                "dialled it too, although it is its own host's address",
            );
        }
        finding.cause = Some(format!(
            "{} on {master} did not take itself for the endpoint's host, and never tried to listen",
            terms.launcher
        ));
        finding.fix = format!("on {master}, give {} {}", terms.launcher, terms.first_node);
    }
    finding.sort_evidence();
    Some(finding)
}

/// The job's store waits for clients on another port or host than the one that was dialled.
fn point_to(
    model: &Model,
    store: &Socket,
    waiter: ProcessRef,
    target: SocketAddr,
    finding: &mut Finding,
) {
    let (port, host) = (store.target().unwrap_or(store.local).port(), &model[store.host]);
    let meeting = model.terms(waiter).meeting;
    finding.cite(
        model,
        store.opened,
        store,
        format!("hosted the {meeting} on port {port}, and waited for its clients"),
    );
    finding.blame(model, [model[waiter].host]);
    let near = &model[model[waiter].host];
    let address = host.routable_addresses().find(|ip| near.route_to(*ip).is_some());
    if port != target.port() {
        finding.summary += &format!("; the {meeting} is on port {port}");
        let was_chosen = !host.is_ephemeral(port);
        let as_when = if was_chosen { "" } else { ", as when each picks a free one" };
        finding.cause = Some(format!("the ranks have different ports for the master{as_when}"));
        let setting = match address.filter(|_| model.terms(waiter).has_one_setting()) {
            Some(ip) if was_chosen => model.address_setting(waiter, ip, Some(port)),
            _ => model.port_setting(waiter, if was_chosen { port } else { 29500 }),
        };
        finding.fix = format!(
            "choose the port once, before any rank starts, and give it to all of them: {setting}"
        );
        return;
    }
    finding.summary += &format!("; the {meeting} is on {}", host.name);
    finding.cause =
        target.ip().is_loopback().then(|| format!("{} leads each host to itself", target.ip()));
    let has_setting =
        model[waiter].facts.meeting_place().is_some() || model[waiter].framework.is_some();
    finding.fix = match (address, has_setting) {
        (Some(ip), true) => {
            format!("on every host, set {}", model.address_setting(waiter, ip, None))
        }
        (Some(ip), false) => format!(
            "give every rank the address of {} in place of localhost: tcp://{}",
            host.name,
            SocketAddr::new(ip, port)
        ),
        (None, _) => format!(
            "give every rank an address of {} that the others reach, in place of localhost",
            host.name
        ),
    };
}
