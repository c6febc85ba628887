use std::collections::HashMap;

use super::interface_advice::{self, AffectedHosts, working_connection};
use crate::model::{
    Advert, HostRef, JobRef, Library, Model, Place, Protocol, Socket, is_link_local,
};
use crate::rules::between::firewall_path::Path;
use crate::rules::dials::{self, Attempt, is_translated};
use crate::rules::{Confidence, Finding, Severity, by_job, words};
use ranksnoop_capture::{Errno, Rank};

rule! {
    /// A rank gave out an address that exists only on its own host, or that others have no way to.
    ///
    /// NCCL takes the first interface that is not `lo` or `docker*`, and Gloo whatever the host's name
    /// resolves to. Neither looks at routes, so a bridge, a veth, a VPN, a link-local address or a
    /// container's private address can be handed to other hosts.
    ///
    /// **You may see** `No route to host`, `Network is unreachable`, `Connection refused` or a
    /// timeout, with an address that you never configured.
    ///
    /// **How it is found.** Connections to a published address fail, none with that address works,
    /// and its host is reached by another address. Without a working connection, the address must be
    /// on an interface that cannot lead to the caller. It is `proven` when the listener was seen and
    /// the hosts' firewalls are ruled out.
    ///
    /// **Fix.** Set `NCCL_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME` to the interface that did work. Give
    /// a container the host's network.
    UnreachableAddress
}

struct Case<'a> {
    attempt: Attempt<'a>,
    advert: Option<&'a Advert>,
    /// `None` for a stack that has no adapter.
    library: Option<Library>,
    /// The name of the host that gave out the address, and where it is.
    host_name: String,
    place: Option<Place>,
    /// The publisher's connection with another host.
    working: Option<&'a Socket>,
}

fn check(model: &Model) -> Vec<Finding> {
    let attempts = dials::in_vain(model);
    let adverts: HashMap<_, _> = model
        .adverts
        .iter()
        .filter(|_| !attempts.is_empty())
        .map(|advert| ((advert.job, advert.address), advert))
        .collect();
    let mut connections = HashMap::new();
    let mut working = |job, host| {
        *connections.entry((job, host)).or_insert_with(|| working_connection(model, job, host))
    };
    let cases = attempts.into_iter().filter_map(|attempt| {
        let advert = adverts.get(&(attempt.job, attempt.target)).copied();
        Some((attempt.job, case(model, attempt, advert, &mut working)?))
    });
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn case<'a>(
    model: &'a Model,
    attempt: Attempt<'a>,
    advert: Option<&'a Advert>,
    working: &mut impl FnMut(JobRef, HostRef) -> Option<&'a Socket>,
) -> Option<Case<'a>> {
    let (here, ip) = (attempt.socket.host, attempt.target.ip());
    let stays_here = model[here].has(ip);
    let was_here =
        !attempt.socket.is_misdirected && model.listeners_at(here, attempt.target).next().is_some();
    // Only the listener's own host would refuse on its behalf, and then the address is good.
    let refused_there =
        attempt.errno == Some(Errno::REFUSED) && !stays_here && attempt.listener.is_none();
    let local_trouble =
        attempt.errno == Some(Errno::NO_ADDRESS) && model[here].neighbour_of(ip).is_some();
    let elsewhere_explained = ip.is_loopback()
        || model[attempt.owner].is_told_to_meet_at(attempt.target.port())
        || attempt.is_filtered(model);
    if elsewhere_explained
        || was_here
        || refused_there
        || local_trouble
        || attempt.working.is_some() && !stays_here
    {
        return None;
    }
    let gave_it_out = |listener: &&Socket| listener.local.ip() == ip || listener.serves.is_some();
    if let Some(listener) = attempt.listener.filter(gave_it_out) {
        let theirs = working(model.job_of_socket(listener)?, listener.host);
        let by_another =
            theirs.filter(|socket| socket.local.ip() != ip || is_translated(model, socket));
        let nccl = listener.listens_like_nccl()
            || model[listener.owner?].nccl().is_some() && !model[listener.owner?].has_gloo_thread();
        let is_unknown = model.is_of_unknown_stack(attempt.owner) && !nccl;
        let guessed = (!is_unknown).then_some(if nccl { Library::Nccl } else { Library::Gloo });
        let library = advert.map(|advert| advert.library).or(guessed);
        // Ports coincide, so a listener of another job must at least be on a dead end.
        let related = model.job_of_socket(listener) == Some(attempt.job)
            && (advert.is_some() || nccl || is_unknown || model[attempt.owner].undecoded);
        let (host_name, place) =
            (model[listener.host].name.clone(), Some(Place::Host(listener.host)));
        let shown = related && by_another.is_some()
            || (related || nccl) && attempt.dead_end(model).is_some();
        return shown.then_some(Case {
            attempt,
            advert,
            library,
            host_name,
            place,
            working: by_another,
        });
    }

    // The publisher has no capture. Its host is known by the address that it called from, or is the master's.
    let advert = advert.filter(|advert| advert.publisher.is_none())?;
    let seen_on = &model[advert.seen_on];
    let from_master =
        seen_on.protocol == Protocol::Store && advert.rank.is_none_or(|rank| rank == Rank(0));
    let far = seen_on
        .remote
        .map(|remote| remote.ip())
        .filter(|far| *far != ip && !model[seen_on.host].has(*far));
    let place = far.filter(|_| seen_on.dialled.is_none() || from_master).map(Place::Address);
    let other_name = advert
        .hostname
        .as_ref()
        .is_some_and(|name| model[here].facts.as_ref().is_some_and(|facts| facts.name != *name));
    let name = advert.hostname.clone().or(place.map(|place| words::place(model, place)))?;
    (place.is_some() || other_name && (stays_here || is_link_local(ip))).then(|| Case {
        attempt,
        advert: Some(advert),
        library: Some(advert.library),
        host_name: name,
        place,
        working: far.and(Some(seen_on)).filter(|_| place.is_some()),
    })
}

fn finding(model: &Model, job: JobRef, cases: &[Case]) -> Option<Finding> {
    let Case { attempt, advert, library, host_name, working, .. } =
        cases.iter().min_by_key(|case| case.attempt.listener.is_none())?;
    let (ip, near) = (attempt.target.ip(), &model[attempt.socket.host]);
    let interface = attempt.listener.and_then(|listener| model[listener.host].interface_with(ip));
    let of = interface.map_or(String::new(), |interface| format!(" of {}", interface.name));
    let summary = format!(
        "{host_name} gave out the {}address {ip}{of}, which {} cannot reach",
        library.map_or(String::new(), |library| format!("{library} ")),
        near.name
    );
    let mut finding = Finding::new(model, job, attempt.dialled, Severity::Error, summary);
    match (attempt.listener, advert) {
        (Some(listener), _) => finding.cite(
            model,
            listener.opened,
            listener,
            format!("listened on {}", listener.local),
        ),
        (None, Some(advert)) => {
            finding.cite(
                model,
                advert.at,
                &model[advert.seen_on],
                format!("received {} as an address on {}", advert.address, host_name),
            );
            (finding.confidence, finding.to_confirm) =
                (Confidence::Likely, Some(format!("add the capture of {}", host_name)));
        }
        (None, None) => {}
    }
    if let Some((socket, remote)) = working.and_then(|socket| Some((socket, socket.remote?))) {
        finding.cite(
            model,
            socket.opened,
            socket,
            format!("had a working connection between {} and {}", socket.local.ip(), remote.ip()),
        );
    }
    finding.cite(model, attempt.dialled, attempt.socket, attempt);
    finding.sort_evidence();

    let contained =
        working.is_some_and(|socket| socket.local.ip() == ip && is_translated(model, socket));
    if attempt.listener.is_some()
        && attempt.looks_filtered()
        && attempt.dead_end(model).is_none()
        && !contained
        && let Some(doubt) = Path::of(model, attempt).sides().find_map(|side| side.doubt(model))
    {
        (finding.confidence, finding.to_confirm) = (Confidence::Likely, Some(doubt));
    }
    finding.cause = match interface
        .and_then(|interface| Some((&interface.name, interface.link.kind.as_ref()?)))
    {
        _ if contained => Some(format!(
            "{} is behind NAT, as a container on a bridge is, and {ip} exists only there",
            host_name
        )),
        _ if near.has(ip) => Some(format!(
            "{} has the address {ip} too, so the connection never leaves it",
            near.name
        )),
        _ if is_link_local(ip) => Some(format!("{ip} is link-local")),
        Some((name, kind)) => Some(format!("{name} is a {kind} interface")),
        None => None,
    };
    let affected: AffectedHosts =
        cases.iter().map(|case| (case.host_name.clone(), case.place)).collect();
    finding.hosts = affected.keys().cloned().collect();

    finding.fix = match contained {
        true => "give the containers the host's network (docker run --network host, or hostNetwork: true), or one that is routed between the hosts. Publishing ports is not enough".into(),
        false => interface_advice::fix(model, job, library.as_slice(), &affected, attempt.socket.host),
    };
    Some(finding)
}
