use std::net::IpAddr;

use crate::model::{HostRef, JobRef, Model, Moment, Socket};
use crate::rules::words::{self, shell_word};
use crate::rules::{Finding, Severity, by_job, patience};
use ranksnoop_capture::{Direction, Message, host_and_port};

rule! {
    /// A variable such as `http_proxy` sends the job's own traffic to a web proxy.
    ///
    /// NCCL, Gloo and the store ignore these variables. gRPC and HTTP clients obey them, so they catch
    /// Ray, JAX's coordinator, Paddle and etcd rendezvous, whose hosts the proxy usually cannot reach.
    ///
    /// **You may see** a hang, `failed to connect to all addresses`, or HTTP 403, 502 or 503.
    ///
    /// **How it is found.** A process dials the port in one of its proxy variables and asks there for
    /// the master or another of the job's hosts. It is an error if the proxy refuses and the job then
    /// dies or waits, and otherwise a note. Downloads through the proxy are not reported. A proxy that
    /// cannot be reached is not detected, since the request is never sent.
    ///
    /// **Fix.** Add the job's hosts to `no_proxy`, or unset the variable for the job.
    ProxyVariable
}

/// What a proxy answers by itself, as opposed to passing on a server's answer.
const REFUSALS: [u16; 5] = [403, 407, 502, 503, 504];

struct Case<'a> {
    socket: &'a Socket,
    at: Moment,
    wanted: (&'a str, u16),
    variable: (&'a String, &'a String),
    refusal: Option<(Moment, u16)>,
}

fn check(model: &Model) -> Vec<Finding> {
    let cases = model
        .sockets
        .iter()
        .filter_map(|socket| Some((model.job_of_socket(socket)?, case(model, socket)?)));
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn case<'a>(model: &'a Model, socket: &'a Socket) -> Option<Case<'a>> {
    let (at, wanted) =
        socket.messages(Direction::Sent).find_map(|(at, message)| match message {
            Message::ProxyRequest { host, port } => Some((at, (host.as_str(), *port))),
            _ => None,
        })?;
    let (facts, proxy) = (&model[socket.owner?].facts, socket.target()?);
    let leads_here = |(name, value): &(&String, &String)| {
        name.to_ascii_lowercase().ends_with("_proxy")
            && host_and_port(value)
                .is_some_and(|(_, port)| port.is_none_or(|port| port == proxy.port()))
    };
    let variable = facts.environment.as_ref()?.iter().rev().find(leads_here)?;
    let is_master = facts
        .variable("MASTER_ADDR")
        .into_iter()
        .chain(facts.meeting_place().map(|(host, _)| host))
        .any(|master| master.eq_ignore_ascii_case(wanted.0));
    let serves_it = |host: HostRef| {
        let is_named = match wanted.0.parse::<IpAddr>() {
            Ok(ip) if !ip.is_loopback() => model[host].has(ip),
            Err(_) if wanted.0 != "localhost" => model[host]
                .facts
                .as_ref()
                .is_some_and(|facts| facts.name.eq_ignore_ascii_case(wanted.0)),
            _ => host == socket.host,
        };
        is_named
            && model.on_port(host, wanted.1).any(|listener| {
                listener.listening.is_some() && model.job_of_socket(listener).is_some()
            })
    };
    let refusal = socket.messages(Direction::Received).find_map(|(at, message)| match message {
        Message::ProxyStatus { status } if REFUSALS.contains(status) => Some((at, *status)),
        _ => None,
    });
    (is_master || model.host_refs().any(serves_it)).then_some(Case {
        socket,
        at,
        wanted,
        variable,
        refusal,
    })
}

fn finding(model: &Model, job: JobRef, cases: &[Case]) -> Option<Finding> {
    let last = cases.iter().max_by_key(|case| case.at)?;
    let Case { socket, at, wanted: (host, port), variable: (name, value), refusal } =
        cases.iter().find(|case| case.refusal.is_some()).unwrap_or(last);
    let harmful = last.refusal.is_some() && patience::did_harm(model, socket.owner?, *at, last.at);
    let summary =
        format!("{name} sends the job's connection to {host}:{port} through the proxy at {value}");
    let mut finding = Finding::new(
        model,
        job,
        *at,
        if harmful { Severity::Error } else { Severity::Note },
        summary,
    );
    finding.cite(
        model,
        *at,
        socket,
        format!("dialled {} and asked it for {host}:{port}", socket.target()?),
    );
    if let Some((at, status)) = refusal {
        finding.cite(model, *at, socket, format!("was refused by the proxy with status {status}"));
    }
    finding.blame(model, cases.iter().map(|case| case.socket.host));
    finding.cause = Some(format!("{name}={value} was set at launch"));
    let hosts: std::collections::BTreeSet<_> = cases.iter().map(|case| case.wanted.0).collect();
    finding.fix = format!(
        "on {}, set no_proxy={} (beside what it holds already, with the job's other hosts), or unset {name} for the job",
        words::list(finding.hosts.clone()),
        shell_word(&Vec::from_iter(hosts).join(","))
    );
    Some(finding)
}
