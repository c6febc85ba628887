use std::collections::BTreeMap;

use crate::model::{Model, Place, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Confidence, Evidence, Finding, patience};
use ranksnoop_capture::Errno;

rule! {
    /// Nobody hosts the store or the root that the ranks keep dialling.
    ///
    /// Either the master never started, or it did and does not know that it is the master. torchrun
    /// hosts the store only if the endpoint matches the node's own name or what that resolves to, so
    /// an endpoint given as an address fails on a head whose name is on 127.0.1.1. While the job
    /// still runs this is only a note, since the master may be late.
    ///
    /// **You may see** `The client socket has timed out`, or `RendezvousConnectionError`, on all nodes.
    ///
    /// **How it is found.** Every connection to the master's port is refused. With the master's
    /// capture it is `proven` that nothing listened; without, a firewall that resets looks the same.
    ///
    /// **Fix.** Start rank 0 where the others expect it, or tell torchrun's head that it is the host.
    NoListener
}

fn check(model: &Model) -> Vec<Finding> {
    let served = model.reached_ports();
    let mut by_port: BTreeMap<u16, Vec<&Socket>> = BTreeMap::new();
    for dial in model
        .sockets
        .iter()
        .filter(|socket| socket.dial_error().is_some_and(|(_, errno)| errno == Errno::REFUSED))
    {
        if let Some((process, target)) = dial.owner.map(|owner| &model[owner]).zip(dial.target())
            && process.launch.is_some()
            && process.meets_at(target.port())
            && !process.succeeded()
            && !served.contains(&(dial.host, target.port()))
        {
            by_port.entry(target.port()).or_default().push(dial);
        }
    }
    by_port.into_values().filter_map(|dials| finding(model, &dials)).collect()
}

fn finding(model: &Model, dials: &[&Socket]) -> Option<Finding> {
    // Of a name's several addresses, the one that leads to another host says the most, and a rank
    // says more than a script's probe.
    let first = *dials.iter().min_by_key(|dial| {
        let gave_up = dial
            .owner
            .is_some_and(|owner| model[owner].exit.is_some() && !model[owner].has_torch());
        (dial.target().is_some_and(|target| target.ip().is_loopback()), gave_up, dial.opened)
    })?;
    let (target, job) = (first.target()?, model.job_of_socket(first)?);
    // Its earlier attempts were not seen, and the next may be a minute away.
    let waiter = &model[first.owner?];
    let since = if model.predates_recording(waiter) { waiter.started } else { first.opened };
    let severity =
        patience::severity(model, first.owner?, since).filter(|_| !model.started_up(job))?;
    let place = model.place_of(target.ip(), first.host);
    let master = words::place(model, place);
    let mut finding = Finding::new(
        model,
        job,
        first.opened,
        severity,
        format!("nothing listens on {target}, where the ranks are to meet"),
    );
    let own = dials.iter().filter(|dial| dial.owner == first.owner).count();
    finding.evidence.push(Evidence::by_owner(
        model,
        first.opened,
        first,
        format!("dialled {target} and was refused ({})", count(own, "attempt")),
    ));
    finding.passing = true;
    finding.hosts = vec![master.clone()];
    finding.fix = format!(
        "start rank 0 on {master} with port {}, or give every rank the address of the host that has it",
        target.port()
    );
    let backend = waiter.facts.flags.get("rdzv-backend");
    let by_etcd = backend.is_some_and(|backend| backend.starts_with("etcd"));
    if by_etcd {
        finding.fix = format!("start etcd on {target}, or correct --rdzv-endpoint");
    }
    let Place::Host(host) = place else {
        finding.confidence = Confidence::Likely;
        finding.to_confirm = Some(format!("add the capture of {master}"));
        return Some(finding);
    };
    if model.on_port(host, target.port()).any(|socket| socket.listening.is_some()) {
        return None;
    }
    finding.confidence = Confidence::proven_if(
        !model[host].has_gap_since(first.opened) && model[host].watched_until > first.opened,
    );
    let lost_head = dials.iter().find(|dial| {
        dial.host == host && dial.owner.is_some_and(|owner| model[owner].is_torchrun())
    });
    if let Some(head) = lost_head.filter(|_| !target.ip().is_loopback() && !by_etcd) {
        if head.key != first.key {
            finding.evidence.push(Evidence::by_owner(
                model,
                head.opened,
                head,
                "dialled it too, although it is its own host's address",
            ));
        }
        finding.cause = Some(format!(
            "torchrun on {master} did not take itself for the endpoint's host, and never tried to listen"
        ));
        finding.fix = format!(
            "on {master}, give torchrun --rdzv-conf is_host=1 with the c10d backend, or --node-rank 0 with the static one"
        );
    }
    finding.sort_evidence();
    Some(finding)
}
