use std::net::IpAddr;
use std::time::Duration;

use super::resolver_advice;
use crate::durations::{LONG_LOOKUP, NOTICEABLE, SLOW_LOOKUP};
use crate::model::{DnsWait, JobRef, Model, Place, ProcessRef};
use crate::rules::{Finding, Severity, by_job, words};
use ranksnoop_capture::{Question, Resolution};

rule! {
    /// Start-up waited for a resolver that is slow or does not answer.
    ///
    /// PyTorch asks for the name of the master's address before it connects, even when it was given an
    /// address. A resolver that never answers costs 10 s each time, with no message.
    ///
    /// **You may see** a start that takes a multiple of 5 s longer than it should.
    ///
    /// **How it is found.** Each query to a name server, systemd-resolved, nscd or sssd is timed until its
    /// answer, or until the process gives up on it. It is reported from 2 s in all, and is an error
    /// only if the job was stopped or died while it waited.
    ///
    /// **Fix.** List the job's hosts in /etc/hosts, or correct the name servers in /etc/resolv.conf,
    /// or those that `resolvectl status` lists.
    /// PyTorch asks about an IPv4 address as `::ffff:ADDRESS`, so its line must be written that way.
    DnsStall
}

struct Case<'a> {
    process: ProcessRef,
    waits: Vec<DnsWait<'a>>,
    cost: Duration,
}

fn check(model: &Model) -> Vec<Finding> {
    let cases = model
        .process_refs()
        .filter_map(|process| Some((model.job_of(process)?, case(model, process)?)));
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn case(model: &Model, process: ProcessRef) -> Option<Case<'_>> {
    let connected = model[process].member.as_ref().and_then(|member| member.first_connected);
    let mut waits = model.dns_waits(process);
    // A name that is never found is `name-unresolved`.
    let led_on = |wait: &DnsWait| {
        wait.first.question == Question::Reverse
            || model
                .sockets_of(process)
                .any(|socket| socket.bound.or(socket.dialled) > Some(wait.from))
    };
    waits.retain(|wait| {
        wait.length() >= SLOW_LOOKUP
            && connected.is_none_or(|connected| wait.from < connected)
            && led_on(wait)
    });
    let cost = waits.iter().map(DnsWait::length).sum();
    (cost >= NOTICEABLE).then_some(Case { process, waits, cost })
}

fn finding(model: &Model, job: JobRef, cases: &[Case]) -> Option<Finding> {
    let Case { process, waits, cost } = cases.iter().max_by_key(|case| case.cost)?;
    let (own, first) = (&model[*process], waits.first()?);
    let stopped = own
        .launch
        .and_then(|launch| model[launch].timed_out)
        .or(own.exit.filter(|_| !own.succeeded()).map(|(at, _)| at));
    let cut_short = stopped.is_some_and(|at| {
        waits.iter().any(|wait| wait.from <= at && at <= wait.until + SLOW_LOOKUP)
    });
    let severity =
        if cut_short && !model.started_up(job) { Severity::Error } else { Severity::Note };
    let summary = format!(
        "waiting for DNS cost {} {} at start-up",
        words::briefly(model, Some(*process)),
        words::duration(*cost)
    );
    let mut finding = Finding::new(model, job, first.from, severity, summary);
    finding.passing =
        *cost >= LONG_LOOKUP || model.last_seen(*process).since(waits.last()?.until) >= NOTICEABLE;
    for wait in waits.iter().take(3) {
        let what =
            if wait.first.question == Question::Reverse { "the name of" } else { "the address of" };
        let action = format!(
            "asked for {what} {} and waited {} ({})",
            wait.first.name,
            words::duration(wait.length()),
            wait.first.outcome
        );
        finding.cite_process(model, wait.from, *process, action);
    }
    finding.blame(model, cases.iter().map(|case| model[case.process].host));
    let service = resolver_advice::service(&model[own.host], first.first);
    let trouble =
        if first.first.outcome == Resolution::Unanswered { "does not answer" } else { "is slow" };
    finding.cause = resolver_advice::culprit(&model[own.host], service)
        .map(|culprit| format!("{culprit} {trouble}"));
    let line = first.first.name.parse().ok().map(|ip: IpAddr| {
        let name = match model.place_of(ip, own.host) {
            Place::Host(host) if let Some(facts) = &model[host].facts => {
                words::shell_word(&facts.name)
            }
            _ => "NAME".into(),
        };
        // PyTorch asks in this form, which a plain IPv4 line does not answer.
        format!("`{}{ip} {name}`", if ip.is_ipv4() { "::ffff:" } else { "" })
    });
    finding.fix = format!(
        "on {}, add {} to /etc/hosts, and the job's other hosts too; or {}",
        words::list(finding.hosts.clone()),
        line.unwrap_or_else(|| format!("a line for {}", words::shell_word(&first.first.name))),
        resolver_advice::repair(service)
    );
    Some(finding)
}
