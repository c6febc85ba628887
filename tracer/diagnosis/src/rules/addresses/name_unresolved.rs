use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::resolver_advice;
use crate::model::{JobRef, Model, Moment, ProcessRef, Socket};
use crate::rules::words::{self, count, shell_word};
use crate::rules::{Confidence, Finding, Severity, by_job, patience};
use ranksnoop_capture::{Lookup, Message, Question, Rendezvous, Resolution};

rule! {
    /// A rank cannot turn the master's name into an address, so it never even dials.
    ///
    /// torchrun's c10d rendezvous causes this even when its endpoint is an address: the head then hands
    /// out its own host name, which other hosts may not know. While the job still runs this is only a
    /// note, since a record may appear late, as a pod's does.
    ///
    /// **You may see** `The IPv6 network addresses of (NAME, PORT) cannot be retrieved`, `Name or
    /// service not known`, or `Temporary failure in name resolution`.
    ///
    /// **How it is found.** Every query for the name fails, whether to a name server, systemd-resolved,
    /// nscd or sssd, and the process makes no connection from then on. It is `likely` where the name
    /// was not among the settings at launch. A failure that a process reads from nscd's shared cache is
    /// not seen until that entry expires, which by default takes 20 s.
    ///
    /// **Fix.** Give the master as an address, with `--local-addr` on torchrun's head, or add the name
    /// to DNS or /etc/hosts.
    NameUnresolved
}

/// Queries for a name that nothing marks as the master's, before it counts. A store client goes on asking.
const INSISTENT: usize = 6;

struct Case<'a> {
    process: ProcessRef,
    name: &'a str,
    first: Moment,
    queries: Vec<&'a Lookup>,
    outcome: Resolution,
    was_told: bool,
    severity: Severity,
}

fn check(model: &Model) -> Vec<Finding> {
    let cases = model
        .process_refs()
        .filter_map(|process| Some((model.job_of(process)?, case(model, process)?)));
    let found: HashSet<_> = model
        .processes
        .iter()
        .flat_map(|process| {
            let found =
                process.lookups.iter().filter(|(_, lookup)| lookup.outcome == Resolution::Found);
            found.map(|(_, lookup)| (process.host, lookup.name.as_str()))
        })
        .collect();
    let cases = cases.filter(|(job, case)| {
        !model.started_up(*job)
            && !model.succeeded(*job)
            && !found.contains(&(model[case.process].host, case.name))
    });
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn case(model: &Model, key: ProcessRef) -> Option<Case<'_>> {
    let process = &model[key];
    let mut by_name: BTreeMap<&str, Vec<(Moment, &Lookup)>> = BTreeMap::new();
    for (at, lookup) in
        process.lookups.iter().filter(|(_, lookup)| lookup.question != Question::Reverse)
    {
        by_name.entry(&lookup.name).or_default().push((*at, lookup));
    }
    by_name.into_iter().filter(|_| !process.succeeded() && !process.is_connected()).find_map(
        |(name, queries)| {
            let first = queries.first()?.0;
            let queries = Vec::from_iter(queries.into_iter().map(|(_, lookup)| lookup));
            let outcome = outcome(&queries)?;
            let given = process
                .facts
                .meeting_place()
                .map(|(host, _)| host)
                .into_iter()
                .chain(process.facts.variable("MASTER_ADDR"));
            let was_told = given
                .map(|host| host.trim_end_matches('.'))
                .any(|host| host.eq_ignore_ascii_case(name))
                || handed_out(model, key, name).is_some();
            let own_name = model[process.host]
                .facts
                .as_ref()
                .is_some_and(|facts| facts.name.eq_ignore_ascii_case(name));
            let needed = was_told
                || !own_name
                    && queries.len() >= INSISTENT
                    && process.facts.launcher_rank().is_some();
            let went_on = model.sockets_of(key).any(|socket| socket.dialled > Some(first));
            (needed && outcome != Resolution::Found && !went_on).then_some(())?;
            Some(Case {
                process: key,
                name,
                first,
                queries,
                outcome,
                was_told,
                severity: patience::severity(model, key, first)?,
            })
        },
    )
}

/// The best that came of them. A daemon that lacks a name leaves the last word to DNS.
fn outcome(queries: &[&Lookup]) -> Option<Resolution> {
    let rank = |lookup: &Lookup| {
        (lookup.outcome != Resolution::Found, lookup.through.is_some(), lookup.outcome)
    };
    queries.iter().min_by_key(|lookup| rank(lookup)).map(|lookup| lookup.outcome)
}

/// The store connection on which the process, or its agent, got this name for the master.
fn handed_out<'a>(model: &'a Model, process: ProcessRef, name: &str) -> Option<&'a Socket> {
    let names_it = |(_, _, message): &(_, _, Message)| matches!(message, Message::StoreValue { value: Rendezvous::Name { text }, .. } if text.eq_ignore_ascii_case(name));
    model
        .lineage(process)
        .flat_map(|one| model.sockets_of(one))
        .find(|socket| socket.dialled.is_some() && socket.messages.iter().any(names_it))
}

fn finding(model: &Model, job: JobRef, cases: &[Case]) -> Option<Finding> {
    let case = cases.iter().min_by_key(|case| (case.severity, !case.was_told, case.first))?;
    let (name, host) = (case.name, model[case.process].host);
    let mut finding = Finding::new(model, job, case.first, case.severity, String::new());
    finding.blame(model, cases.iter().map(|case| model[case.process].host));
    finding.summary = format!(
        "the master's name {name} does not resolve on {}",
        words::list(finding.hosts.clone())
    );
    (finding.confidence, finding.passing) =
        (Confidence::proven_if(case.was_told && !model[host].has_gap_since(case.first)), true);
    let action = format!(
        "asked {} for {name} ({}; {}), and has made no connection since",
        resolver_advice::asked(&model[host], case.queries.iter().copied()),
        count(case.queries.len(), "time"),
        case.outcome
    );
    finding.cite_process(model, case.first, case.process, action);

    let named = |name: &str| {
        model.hosts.iter().find(|host| {
            host.facts.as_ref().is_some_and(|facts| facts.name.eq_ignore_ascii_case(name))
        })
    };
    let address = named(name).and_then(|master| {
        master.addresses().find(|ip| !ip.is_loopback() && model[host].route_to(*ip).is_some())
    });
    finding.fix = match address {
        Some(ip) => format!(
            "set {} in place of the name, or add `{ip} {}` to /etc/hosts on these hosts",
            model.address_setting(case.process, ip, None),
            shell_word(name)
        ),
        None => format!(
            "give the master as an address, or add {} to DNS or to /etc/hosts on these hosts",
            shell_word(name)
        ),
    };
    if let Some((socket, head)) = handed_out(model, case.process, name)
        .and_then(|socket| Some((socket, socket.target()?.ip())))
    {
        finding.cite(
            model,
            socket.opened,
            socket,
            format!("reached the rendezvous at {head}, and was given the name {name} there"),
        );
        finding.sort_evidence();
        finding.cause = Some("torchrun hands out the host name of the node that has rank 0, whatever the endpoint is".into());
        let ip = address.unwrap_or(head);
        finding.fix = format!(
            "give torchrun each node's own address, such as --local-addr {ip} on the one at {ip}; or add {} to DNS or to /etc/hosts on these hosts",
            shell_word(name)
        );
    }
    let services =
        case.queries.iter().filter_map(|query| resolver_advice::service(&model[host], query));
    for service in BTreeSet::from_iter(services) {
        if let Some(caveat) = resolver_advice::caveat(service, name) {
            finding.fix += &format!("; {caveat}");
        }
    }
    Some(finding)
}
