use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;

use super::interface_advice::{self, AffectedHosts};
use super::{loopback_adverts, loopback_cause, loopback_listeners, loopback_refusals};
use crate::model::{Advert, HostRef, JobRef, Library, Model, Moment, Place, ProcessRef, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Confidence, Evidence, Finding, Severity};

rule! {
    /// A rank gave a loopback address to a rank on another host.
    ///
    /// Gloo listens on whatever the host's own name resolves to, and Debian and Ubuntu put that
    /// name on 127.0.1.1 in /etc/hosts. `MASTER_ADDR` and `NCCL_SOCKET_IFNAME` play no part, so a
    /// job can start well on NCCL and fail when it first creates a Gloo group. NCCL uses loopback
    /// when a setting says so, or when no other interface is up.
    ///
    /// **You may see** `Connection refused` with a 127.x address, `connectFullMesh failed`, or
    /// NCCL's `Software caused connection abort`. The host that crashes is often the healthy one,
    /// and the guilty one hangs. Gloo prints ports byte-swapped.
    ///
    /// **How it is found.** Published addresses are read from the store and from NCCL's check-in.
    /// Where those cannot be decoded, a refused connection to loopback is matched with a listener
    /// on the same port of another host. Loopback within one host is fine. Of two Gloo ranks the
    /// one with the greater address dials, so a loopback rank that only dials out does no harm and
    /// gets a note. After a late `attach` it is `likely`: a rank listens on loopback alone and lacks
    /// its peers, in a job that has other hosts.
    ///
    /// **Fix.** On the host that published it, set `GLOO_SOCKET_IFNAME` or `NCCL_SOCKET_IFNAME` to
    /// the interface that reaches the other hosts. Gloo takes plain names only, not `^lo`.
    LoopbackAdvertised
}

/// A loopback address that was meant for another host.
pub(super) struct Case<'a> {
    pub address: SocketAddr,
    pub at: Moment,
    pub origin: Option<Place>,
    pub publisher: Option<ProcessRef>,
    /// `None` where no message was decoded.
    pub advert: Option<&'a Advert>,
    pub seen_at: HostRef,
    /// Attempts to connect to it from other hosts.
    pub victims: Vec<&'a Socket>,
    /// How sure it is that it stops the job. `None` if it does not.
    pub harm: Option<Confidence>,
    /// For a snapshot: why its peers must be elsewhere.
    pub grounds: Option<String>,
}

fn check(model: &Model) -> Vec<Finding> {
    let mut groups: HashMap<_, Vec<&Advert>> = HashMap::new();
    for advert in model.adverts.iter().filter(|advert| advert.library == Library::Gloo) {
        groups.entry((advert.job, &advert.group)).or_default().push(advert);
    }
    let mut cases: BTreeMap<_, Vec<Case>> = BTreeMap::new();
    let mut decoded = HashSet::new();
    for advert in model.adverts.iter().filter(|advert| advert.address.ip().is_loopback()) {
        let group = groups.get(&(advert.job, &advert.group)).map_or(&[][..], Vec::as_slice);
        decoded.insert((advert.job, advert.address));
        if let Some(case) = loopback_adverts::case(model, advert, group) {
            cases.entry((advert.job, Some(advert.library))).or_default().push(case);
        }
    }
    let mut examined = HashSet::new();
    for dial in &model.sockets {
        if let Some((job, address)) = model.job_of_socket(dial).zip(dial.target())
            && address.ip().is_loopback()
            && dial.dial_error().is_some()
            && model.listeners_at(dial.host, address).next().is_none()
            && !decoded.contains(&(job, address))
            && examined.insert((job, address))
            && let Some((library, case)) = loopback_refusals::case(model, dial)
            && !case.victims.iter().any(|victim| {
                cases
                    .values()
                    .flatten()
                    .any(|known| known.victims.iter().any(|v| v.key == victim.key))
            })
        {
            cases.entry((job, library)).or_default().push(case);
        }
    }
    for loopback_listeners::Waiter { job, library, listener, grounds } in
        loopback_listeners::waiters(model)
    {
        if !cases.iter().any(|((known, _), cases)| {
            *known == job && cases.iter().any(|case| case.grounds.is_none())
        }) {
            cases.entry((job, Some(library))).or_default().push(Case {
                address: listener.local,
                at: listener.opened,
                origin: Some(Place::Host(listener.host)),
                publisher: listener.owner,
                advert: None,
                seen_at: listener.host,
                victims: Vec::new(),
                harm: Some(Confidence::Likely),
                grounds: Some(grounds),
            });
        }
    }
    cases
        .into_iter()
        .filter_map(|((job, library), cases)| finding(model, job, library, cases))
        .collect()
}

impl Case<'_> {
    fn host_name(&self, model: &Model) -> String {
        match (self.advert, self.origin) {
            (Some(advert), _) => words::origin(model, advert),
            (None, Some(place)) => words::place(model, place),
            (None, None) => "the NCCL root's host".into(),
        }
    }

    fn subject(&self, model: &Model) -> String {
        match (self.publisher, self.advert.and_then(|advert| advert.rank)) {
            (Some(_), _) => words::briefly(model, self.publisher),
            (None, Some(rank)) => format!("rank {rank}"),
            (None, None) => "a process".into(),
        }
    }
}

fn finding(
    model: &Model,
    job: JobRef,
    library: Option<Library>,
    mut cases: Vec<Case>,
) -> Option<Finding> {
    cases.sort_by_key(|case| (case.harm.is_none(), case.harm, case.victims.is_empty(), case.at));
    let first = cases.first()?;
    let affected: AffectedHosts =
        cases.iter().map(|case| (case.host_name(model), case.origin)).collect();
    let of_library = library.map_or(String::new(), |library| format!("{library} "));
    let ranks: Vec<_> = cases
        .iter()
        .filter_map(|case| {
            case.publisher
                .and_then(|process| Some(model[process].member.as_ref()?.rank))
                .or(case.advert?.rank)
        })
        .collect();
    let subject = if ranks.is_empty() { first.subject(model) } else { words::ranks(ranks) };
    let summary = format!(
        "{subject} on {} gave out the loopback {of_library}address {}, which other hosts cannot reach{}",
        words::list(affected.keys().cloned()),
        first.address.ip(),
        if first.harm.is_some() { "" } else { "; none has needed to so far" },
    );
    let severity = if first.harm.is_some() { Severity::Error } else { Severity::Note };
    let mut finding = Finding::new(model, job, first.at, severity, summary);
    finding.confidence = first.harm.unwrap_or(Confidence::Proven);
    finding.evidence = evidence(model, first, &of_library);
    let unnamed = |case: &&Case| {
        case.origin.is_none() && case.advert.is_none_or(|advert| advert.hostname.is_none())
    };
    let named: HashSet<_> =
        cases.iter().filter(|case| !unnamed(case)).map(|case| case.host_name(model)).collect();
    finding.hosts = affected.keys().filter(|name| named.contains(*name)).cloned().collect();
    let publisher = cases.iter().find_map(|case| Some((case, &model[case.publisher?])));
    finding.cause = publisher
        .and_then(|(case, process)| loopback_cause::of(model, library, process, case.address.ip()));

    let libraries = match library {
        Some(library) => vec![library],
        None if first.publisher.is_some_and(|process| model.is_of_unknown_stack(process)) => {
            Vec::new()
        }
        None => vec![Library::Gloo, Library::Nccl],
    };
    finding.cause.take_if(|_| libraries.is_empty());
    finding.fix = interface_advice::fix(model, job, &libraries, &affected, first.seen_at);
    if let Some((case, process)) = publisher
        && library == Some(Library::Nccl)
        && let Some(port) = process.port_in("NCCL_COMM_ID")
        && port == case.address.port()
    {
        let ip = model[process.host].addresses().find(|ip| !ip.is_loopback());
        let root = ip.map_or(format!("ADDRESS:{port}"), |ip| SocketAddr::new(ip, port).to_string());
        finding.fix = format!(
            "on every host, set NCCL_COMM_ID to an address of {} that the others reach, such as NCCL_COMM_ID={root}",
            case.host_name(model)
        );
    }
    if first.publisher.is_none() {
        finding.to_confirm = Some(format!(
            "add the capture of {}, which shows why it chose that address",
            first.host_name(model)
        ));
    } else if finding.confidence == Confidence::Likely
        && first.victims.is_empty()
        && first.grounds.is_none()
    {
        finding.to_confirm =
            Some("add the captures of the other hosts, which show the refused connections".into());
    }
    Some(finding)
}

fn evidence(model: &Model, case: &Case, of_library: &str) -> Vec<Evidence> {
    let address = case.address;
    let mut lines = Vec::new();
    match (case.publisher, case.advert) {
        (Some(process), advert) => {
            let action = if advert.is_some() {
                format!("published {address} as its {of_library}address")
            } else {
                format!("listened on {address}")
            };
            let text = format!("{} {action}", words::who(model, case.publisher));
            lines.push(Evidence::new(model, case.at, model[process].host, case.publisher, text));
        }
        (None, Some(advert)) => {
            let action = format!(
                "received {address} as the {of_library}address of {} on {}",
                case.subject(model),
                case.host_name(model)
            );
            lines.push(Evidence::by_owner(model, case.at, &model[advert.seen_on], action));
        }
        (None, None) => {}
    }
    if let Some((grounds, process)) = case.grounds.as_ref().zip(case.publisher) {
        let text = format!(
            "{} is not connected to its peers, and {grounds}",
            words::briefly(model, Some(process))
        );
        lines.push(Evidence::new(model, case.at, case.seen_at, Some(process), text));
    }
    let mut by_process: BTreeMap<_, Vec<&Socket>> = BTreeMap::new();
    case.victims.iter().for_each(|dial| by_process.entry(dial.owner).or_default().push(dial));
    for dials in by_process.values().take(3) {
        let outcome = match dials[0].dial_error() {
            Some((_, errno)) => format!("failed with {errno} ({})", count(dials.len(), "attempt")),
            None => "reached a stranger".into(),
        };
        lines.push(Evidence::by_owner(
            model,
            dials[0].opened,
            dials[0],
            format!("dialled {address} on its own host and {outcome}"),
        ));
    }
    if let (None, Some(advert)) = (case.victims.first(), case.advert) {
        let elsewhere = advert
            .readers
            .iter()
            .filter(|reader| Some(**reader) != case.origin)
            .map(|reader| words::place(model, *reader));
        let members = model.adverts.iter().filter(|other| {
            other.job == advert.job && other.group == advert.group && other.origin != case.origin
        });
        let members = members.filter_map(|other| {
            other.hostname.clone().or(Some(words::place(model, other.origin?)))
        });
        let places: std::collections::BTreeSet<_> =
            if advert.library == Library::Gloo { members.collect() } else { elsewhere.collect() };
        let text = format!("its group has members on {}", words::list(places));
        lines.push(Evidence::new(model, case.at, case.seen_at, None, text));
    }
    lines
}
