use std::net::IpAddr;

use super::interface_advice::{self, AffectedHosts};
use crate::model::{Advert, Group, Library, Model, Place, is_link_local};
use crate::rules::dials::{self, Attempt};
use crate::rules::{Evidence, Finding, Severity, by_job, patience, words};
use ranksnoop_capture::Errno;

rule! {
    /// One side uses IPv4 and the other IPv6.
    ///
    /// Gloo refuses a group whose addresses are of both families. A master that listens on one family
    /// refuses calls on the other, and a name with only an IPv6 address is of no use to a host without one.
    ///
    /// **You may see** Gloo's `ss1.ss_family == ss2.ss_family`, `Address family not supported`, or a
    /// connect timeout although the master is up.
    ///
    /// **How it is found.** The addresses of one Gloo group are compared. Or no connection to the
    /// master's port works, and all were of a family that its listener or the caller's host lacks.
    /// Useless addresses beside one that works are not reported.
    ///
    /// **Fix.** Name the interface for Gloo, or give the master's address in the family that works.
    AddressFamilyMismatch
}

fn check(model: &Model) -> Vec<Finding> {
    let groups =
        model.groups.iter().filter_map(|group| Some((group.job, mixed_group(model, group)?)));
    let mut attempts = dials::in_vain(model);
    attempts.retain(|one| model[one.owner].meets_at(one.target.port()));
    let served = model.reached_ports();
    attempts.retain(|one| !served.contains(&(one.socket.host, one.target.port())));
    let dials =
        attempts.iter().filter_map(|attempt| Some((attempt.job, wrong_family(model, attempt)?)));
    by_job(groups.chain(dials)).filter_map(|(_, findings)| findings.into_iter().next()).collect()
}

fn family(ip: IpAddr) -> &'static str {
    if ip.is_ipv4() { "IPv4" } else { "IPv6" }
}

fn mixed_group(model: &Model, group: &Group) -> Option<Finding> {
    // A loopback address is a fault of its own, whatever its family.
    let routable = group
        .arrivals
        .iter()
        .filter(|advert| advert.library == Library::Gloo && !advert.address.ip().is_loopback());
    let (four, six): (Vec<&Advert>, Vec<_>) = routable.partition(|advert| advert.address.is_ipv4());
    let witnesses = [*four.first()?, *six.first().filter(|_| !model.succeeded(group.job))?];
    let ranks = |adverts: &[&Advert]| words::ranks(adverts.iter().filter_map(|advert| advert.rank));
    let summary = format!(
        "one Gloo group has IPv4 addresses for {} and IPv6 addresses for {}",
        ranks(&four),
        ranks(&six)
    );
    let mut finding = Finding::new(
        model,
        group.job,
        witnesses[0].at.max(witnesses[1].at),
        Severity::Error,
        summary,
    );
    for advert in witnesses {
        let Evidence { text, time, host, pid } = Evidence::of_arrival(model, advert);
        finding.evidence.push(Evidence {
            text: format!("{text}, at {}", advert.address),
            time,
            host,
            pid,
        });
    }
    finding.sort_evidence();

    // The store's connection shows which family works.
    let seen_on = &model[witnesses[0].seen_on];
    let odd = if seen_on.local.is_ipv4() { &six } else { &four };
    let affected: AffectedHosts =
        odd.iter().map(|advert| (words::origin(model, advert), advert.origin)).collect();
    finding.hosts = affected.keys().cloned().collect();
    finding.cause = Some(
        "Gloo listens on the first address of GLOO_SOCKET_IFNAME, or else of the host's own name"
            .into(),
    );

    finding.fix = match seen_on.local.is_ipv4() {
        true => interface_advice::fix(model, group.job, &[Library::Gloo], &affected, seen_on.host),
        false => format!(
            "on {}, leave GLOO_SOCKET_IFNAME unset and map the host's own name to its IPv6 address in /etc/hosts",
            words::list(finding.hosts.clone())
        ),
    };
    Some(finding)
}

fn wrong_family(model: &Model, attempt: &Attempt) -> Option<Finding> {
    let (dial, ip, port) = (attempt.socket, attempt.target.ip(), attempt.target.port());
    let near = &model[dial.host];
    let far = match model.place_of(ip, dial.host) {
        Place::Host(host) => Some(host),
        Place::Address(_) => None,
    };
    let listeners = || {
        far.into_iter()
            .flat_map(|host| model.on_port(host, port))
            .filter(|socket| socket.listens_at(attempt.dialled))
    };
    let lacks_family = |own: IpAddr, v6_only| {
        own.is_ipv4() != ip.is_ipv4() && (own.is_ipv4() || v6_only || !own.is_unspecified())
    };
    let (listener, summary) = match attempt.errno? {
        Errno::REFUSED => {
            let all_lack =
                listeners().all(|socket| lacks_family(socket.local.ip(), socket.options.ipv6_only));
            let listener =
                listeners().find(|socket| all_lack && model.job_of_socket(socket).is_some())?;
            let master = &model[listener.host].name;
            (
                Some(listener),
                format!(
                    "{} calls port {port} over {}, and {master} listens there over {} only",
                    near.name,
                    family(ip),
                    family(listener.local.ip())
                ),
            )
        }
        _ if !ip.is_loopback()
            && near.routable_addresses().next().is_some()
            && near.routable_addresses().all(|own| own.is_ipv4() != ip.is_ipv4()) =>
        {
            (
                None,
                format!(
                    "the master's address {ip} is {0}, and {1} has no {0} address",
                    family(ip),
                    near.name
                ),
            )
        }
        _ => return None,
    };
    // With an address of each family, it is the other one's failure that matters.
    let tried_other = model
        .sockets_of(attempt.owner)
        .filter_map(|socket| socket.target())
        .any(|other| other.port() == port && other.is_ipv4() != ip.is_ipv4());
    if tried_other || !patience::did_harm(model, attempt.owner, attempt.dialled, attempt.dialled) {
        return None;
    }
    let mut finding = Finding::new(model, attempt.job, attempt.dialled, Severity::Error, summary);
    listener.into_iter().for_each(|socket| {
        finding.cite(model, socket.opened, socket, format!("listened on {}", socket.local))
    });
    finding.cite(model, attempt.dialled, dial, attempt);
    finding.blame(model, [dial.host]);
    let of_other_family = |own: &IpAddr| {
        own.is_ipv4() != ip.is_ipv4()
            && own.is_loopback() == ip.is_loopback()
            && !is_link_local(*own)
    };
    let bound = listener.map(|socket| socket.local.ip()).filter(|own| !own.is_unspecified());
    let other = bound.or_else(|| model[far?].addresses().find(of_other_family));
    let variable = if model[attempt.owner].port_in("NCCL_COMM_ID") == Some(port) {
        "NCCL_COMM_ID"
    } else {
        "MASTER_ADDR"
    };
    finding.fix = match other {
        Some(other) if variable == "MASTER_ADDR" => {
            format!(
                "give the master's {} address: {}",
                family(other),
                model.address_setting(attempt.owner, other, None)
            )
        }
        Some(other) => format!(
            "give the root's {} address: {variable}={}",
            family(other),
            std::net::SocketAddr::new(other, port)
        ),
        None => format!("give {variable} an address of the master that is not {}", family(ip)),
    };
    Some(finding)
}
