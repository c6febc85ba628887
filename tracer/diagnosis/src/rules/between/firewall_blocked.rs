use std::collections::HashSet;

use super::firewall_fix;
use super::firewall_path::{Path, Side};
use crate::durations::RECOVERY;
use crate::model::{Model, Place};
use crate::rules::dials::{self, Attempt};
use crate::rules::{Confidence, Finding, Severity, by_job, words};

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
    /// Without such a connection it takes a rule that stops it. The SYN is followed through the
    /// dialler's and the listener's rules. It is `proven` when it reaches and matches a rule or policy
    /// for certain, and the dialler saw what that gives: silence for a drop, an error for a reject. It
    /// is `likely` when a rule on the way cannot be evaluated, or both hosts let the SYN pass. Within
    /// one host it takes the job's listener and a rule that is proven.
    ///
    /// **Fix.** Allow TCP between the job's hosts on the whole ephemeral range and the master's port.
    /// Within one host, allow the loopback interface. The finding gives the command for firewalld,
    /// ufw, nft or iptables.
    FirewallBlocked
}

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
    let attempts = dials::in_vain(model).into_iter().filter_map(|one| {
        let is_within_host = model[one.socket.host].has(one.target.ip());
        let one = if is_within_host { stopped_within_host(model, one)? } else { one };
        (is_the_jobs(&one) && one.looks_filtered()).then_some(one)
    });
    let first =
        |(_, attempts): (_, Vec<Attempt>)| attempts.iter().find_map(|one| finding(model, one));
    by_job(attempts.map(|one| (one.job, one))).filter_map(first).collect()
}

/// The attempt with its listener, if that is the job's own and a rule keeps the two apart.
fn stopped_within_host<'a>(model: &'a Model, attempt: Attempt<'a>) -> Option<Attempt<'a>> {
    let is_masters = model[attempt.owner].is_told_to_meet_at(attempt.target.port());
    let listener = model.listeners_at(attempt.socket.host, attempt.target).find(|listener| {
        (is_masters || model.job_of_socket(listener) == Some(attempt.job))
            && attempt.could_reach(listener)
    })?;
    let attempt = Attempt { listener: Some(listener), ..attempt };
    let is_proven = Path::of(model, &attempt).sides().any(Side::is_proven);
    is_proven.then_some(attempt)
}

fn finding(model: &Model, attempt: &Attempt) -> Option<Finding> {
    let &Attempt { socket: dial, job, target, dialled, listener, working, .. } = attempt;
    let far = attempt.far_place(model);
    let far_host = if let Place::Host(host) = far { Some(host) } else { None };
    let path = Path::of(model, attempt);
    let suspects: Vec<_> =
        path.sides().filter_map(|side| Some((side, side.suspect.as_ref()?))).collect();
    // A closed port and a router give the other errors too.
    let like_a_filter = attempt.errno.is_none_or(|errno| errno.0 == libc::EHOSTUNREACH)
        || listener.is_some() && !suspects.is_empty()
        || path.near.is_proven();
    // A full accept queue drops SYNs too.
    let backed_up = listener
        .and_then(|listener| listener.queue)
        .is_some_and(|queue| queue.most_waiting >= queue.limit);
    // A host without a capture at that time cannot show its listener.
    let unheard =
        listener.is_none() && far_host.is_some_and(|host| model[host].watched_until > dialled);
    if !like_a_filter || backed_up || unheard || working.is_none() && !attempt.is_filtered(model) {
        return None;
    }

    let (near_name, far_name) = (model[dial.host].name.clone(), words::place(model, far));
    let is_up = attempt.errno.is_some()
        || far_host.is_some_and(|host| model[host].watched_until > dialled)
        || working.is_some_and(|socket| socket.last_alive() + RECOVERY >= dialled);
    let is_within_host = far_host == Some(dial.host);
    let although = if path.near.is_proven() || is_within_host {
        "because its own firewall forbids it"
    } else if is_up {
        "although that host is up"
    } else {
        "which it reached before: a firewall, or that host has gone down since"
    };
    let port = match is_within_host {
        true => format!("its own port {}", target.port()),
        false => format!("port {} on {far_name}", target.port()),
    };
    let summary = format!("{near_name} cannot connect to {port}, {although}");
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

    let is_proven = path.near.is_proven()
        || listener.is_some() && suspects.len() == 1 && path.sides().any(Side::is_proven);
    finding.confidence =
        Confidence::proven_if(is_proven && !model[dial.host].has_gap_since(dialled));
    finding.hosts = suspects.iter().map(|(side, _)| model[side.host].name.clone()).collect();
    let quotes: Vec<_> = (finding.hosts.iter().zip(&suspects))
        .map(|(host, (_, suspect))| format!("on {host}, {}", suspect.quote()))
        .collect();
    let doubt = path.sides().find_map(|side| side.doubt(model));
    finding.cause = match &quotes[..] {
        [] if far_host.is_none() => None,
        [] if doubt.is_some() => {
            Some("no rule that stops it was found, but not all could be evaluated".into())
        }
        [] => {
            Some("no rule on either host stops it, so the filter is probably between them".into())
        }
        [quote] if is_proven => Some(format!("this blocks it: {quote}")),
        _ => Some(format!("this can block it: {}", quotes.join("; "))),
    };
    if finding.hosts.is_empty() {
        finding.hosts.push(far_name.clone());
    }
    if !is_proven {
        finding.to_confirm =
            if far_host.is_none() { Some(format!("add the capture of {far_name}")) } else { doubt };
    }
    finding.fix = firewall_fix::fix(model, attempt, &path);
    Some(finding)
}
