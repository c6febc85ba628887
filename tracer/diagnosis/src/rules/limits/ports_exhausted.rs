use std::collections::HashSet;

use crate::durations::RECOVERY;
use crate::model::{JobRef, Model, Moment, Refusal, Socket};
use crate::rules::patience;
use crate::rules::{Finding, Severity, by_job, words};
use ranksnoop_capture::Errno;

rule! {
    /// The kernel had no ephemeral port left to give.
    ///
    /// Each listener of Gloo and NCCL and each outgoing connection takes one, and a closed connection
    /// keeps its port for a minute. The error reads like a taken port or a bad address.
    ///
    /// **You may see** `Address already in use` with no port named, `Cannot assign requested address`,
    /// or Gloo's warning that it cannot resolve the host's name and falls back to loopback.
    ///
    /// **How it is found.** A `bind` to port 0 fails with EADDRINUSE, or a `connect` with EADDRNOTAVAIL
    /// while nine tenths of the range are taken. It is a note if the process gets a port later.
    ///
    /// **Fix.** Widen `net.ipv4.ip_local_port_range`, or find what holds the ports.
    PortsExhausted
}

struct Case<'a> {
    socket: &'a Socket,
    at: Moment,
    errno: Errno,
    range: (u16, u16),
    taken: u32,
    time_wait: Option<u32>,
}

fn check(model: &Model) -> Vec<Finding> {
    let mut examined = HashSet::new();
    let refused = model.sockets.iter().filter_map(|socket| {
        let bind = socket.refusal.filter(|refusal| {
            refusal.address.port() == 0 && refusal.errno == Errno::ADDRESS_IN_USE
        });
        let connect = socket.dial_error().filter(|(_, errno)| *errno == Errno::NO_ADDRESS);
        Some((socket, bind.map(|refusal| (refusal.at, refusal.errno)).or(connect)?))
    });
    let first_of_each = refused.filter(|(socket, (_, errno))| {
        examined.insert((socket.owner, *errno, socket.target().map(|target| target.ip())))
    });
    let cases = first_of_each.filter_map(|(socket, (at, errno))| {
        Some((model.job_of_socket(socket)?, case(model, socket, at, errno)?))
    });
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn case<'a>(model: &Model, socket: &'a Socket, at: Moment, errno: Errno) -> Option<Case<'a>> {
    let host = &model[socket.host];
    let range = host.facts.as_ref()?.ephemeral_ports.clone()?;
    let counted = host.port_uses.iter().find(|counted| counted.at.distance(at) < RECOVERY);
    // A process that dies of it frees its own ports before they can be counted.
    let holds =
        |other: &Socket| other.holds_port().is_some_and(|(from, until)| from <= at && at <= until);
    let known =
        range.clone().filter(|port| model.on_port(socket.host, *port).any(holds)).count() as u32;
    let taken = known.max(counted.map_or(0, |counted| counted.taken));
    let time_wait = counted.map(|counted| counted.time_wait);
    (errno == Errno::ADDRESS_IN_USE || taken as usize * 10 >= range.len() * 9).then_some(Case {
        socket,
        at,
        errno,
        range: range.into_inner(),
        taken,
        time_wait,
    })
}

/// Whether it dialled an address of its own host at which nothing ever listened.
fn is_futile(model: &Model, dial: &Socket) -> bool {
    dial.target().is_some_and(|target| {
        model[dial.host].has(target.ip()) && model.listeners_at(dial.host, target).next().is_none()
    })
}

/// Whether Gloo put this listener on loopback because its real address had no port left.
pub fn is_last_resort(model: &Model, listener: &Socket) -> bool {
    let just_refused = |other: &Socket| {
        other.refusal.is_some_and(|Refusal { at, address, errno, .. }| {
            errno == Errno::ADDRESS_IN_USE
                && address.port() == 0
                && !address.ip().is_loopback()
                && at <= listener.opened
                && listener.opened.since(at) < RECOVERY
        })
    };
    listener.local.ip().is_loopback()
        && listener.owner.is_some_and(|owner| model.sockets_of(owner).any(just_refused))
}

fn finding(model: &Model, job: JobRef, cases: &[Case]) -> Option<Finding> {
    let is_harmful = |case: &&Case| {
        case.socket.owner.is_some_and(|owner| {
            let got_one = |other: &Socket| {
                other.opened > case.at
                    && if case.socket.dialled.is_some() {
                        other.dialled.is_some() && other.local.port() != 0
                    } else {
                        other.any_port && other.listening.is_some() && !is_last_resort(model, other)
                    }
            };
            let last = model
                .sockets_of(owner)
                .filter_map(|other| {
                    other.refusal.map(|refusal| refusal.at).or(other.dial_error().map(|(at, _)| at))
                })
                .max();
            !model.sockets_of(owner).any(got_one)
                && !is_futile(model, case.socket)
                && patience::did_harm(model, owner, case.at, last.unwrap_or(case.at))
        })
    };
    let (severity, case) = cases
        .iter()
        .find(is_harmful)
        .map_or((Severity::Note, cases.first()?), |case| (Severity::Error, case));
    let ((low, high), host) = (case.range, &model[case.socket.host].name);
    let size = u32::from(high.saturating_sub(low)) + 1;
    let mut finding = Finding::new(
        model,
        job,
        case.at,
        severity,
        format!("{host} has run out of ephemeral ports"),
    );
    let call = case
        .socket
        .target()
        .map_or("asked for any free port".into(), |target| format!("dialled {target}"));
    finding.cite(model, case.at, case.socket, format!("{call} and got {}", case.errno));
    let fallback = model
        .sockets_of(case.socket.owner?)
        .find(|other| other.listening.is_some() && is_last_resort(model, other));
    finding.consequences.extend(fallback.map(|listener| {
        format!("it fell back to listening on {}, which other hosts cannot reach", listener.local)
    }));
    let lingering = case
        .time_wait
        .filter(|count| *count > 0)
        .map_or(String::new(), |count| format!(", {count} of them in TIME_WAIT"));
    finding.cause = Some(format!(
        "net.ipv4.ip_local_port_range is {low}-{high}, and {} of its {size} ports were seen taken{lingering}",
        case.taken
    ));
    finding.blame(model, cases.iter().map(|case| case.socket.host));
    let hosts = words::list(finding.hosts.clone());
    // The usual master ports must stay outside the range.
    finding.fix = match (low, high) {
        (..=30000, 65000..) => format!(
            "on {hosts}, find what holds the ports with `sudo ss -tanp`, or run fewer ranks there"
        ),
        _ => format!(
            "on {hosts}, run `sudo sysctl -w net.ipv4.ip_local_port_range='{} 65535'`; `sudo ss -tanp` shows what holds the ports",
            low.min(30000)
        ),
    };
    Some(finding)
}
