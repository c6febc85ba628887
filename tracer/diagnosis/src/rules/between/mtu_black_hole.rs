use super::stalls::{self, Stalled};
use crate::durations::UNANSWERED;
use crate::model::{JobRef, Model};
use crate::rules::words::{self, count, shell_word};
use crate::rules::{Confidence, Finding, Severity, by_job};

rule! {
    /// Small packets get through and large ones vanish.
    ///
    /// The hosts send frames that something on the path is too small for, and nothing tells them. The
    /// start-up and small collectives work, and the first real tensor hangs.
    ///
    /// **You may see** a timeout in the first large collective, or `Connection timed out` after 15 minutes.
    ///
    /// **How it is found.** A connection that has carried only small segments stops for 5 s as soon as it
    /// has a large one to send, although the receiver has room. Where the packet is dropped before it
    /// leaves the host there are no retransmissions, only probes. It is `proven` if small packets have
    /// arrived since or the drop is local; otherwise a path that failed at that instant looks the same.
    ///
    /// **Fix.** Lower the MTU on all hosts, or raise it on the whole path.
    MtuBlackHole
}

const ETHERNET: u32 = 1500;
/// The least that IPv6 allows, and enough room for any tunnel's headers.
const SAFE: u32 = 1280;

fn check(model: &Model) -> Vec<Finding> {
    let stalled = stalls::all(model)
        .filter(|(_, one)| one.lasted >= UNANSWERED && one.began_with_large_packets());
    by_job(stalled).filter_map(|(job, stalled)| finding(model, job, &stalled)).collect()
}

fn finding(model: &Model, job: JobRef, stalled: &[Stalled]) -> Option<Finding> {
    let first = stalled.iter().min_by_key(|one| one.since)?;
    let (socket, stall) = (first.socket, first.stall);
    let (host, far) = (&model[socket.host], words::place(model, model.far_place(socket)?));
    let summary =
        format!("large packets from {} do not reach {far}, although small ones do", host.name);
    let mut finding = Finding::new(model, job, first.since, Severity::Error, summary);
    let small = format!(
        "had {} acknowledged by {far}, all in small segments",
        count(socket.bytes.acked, "byte")
    );
    finding.cite(model, first.since, socket, small);
    finding.cite(
        model,
        first.since + first.lasted,
        socket,
        format!("{}; its segments hold {} bytes", first.action(), stall.segment_size),
    );
    let heard_since = |one: &Stalled| {
        one.stall.retransmissions == 0
            || one.stall.silent_ms.saturating_add(2000) < one.stall.lasted_ms
    };
    finding.confidence = Confidence::proven_if(stalled.iter().any(heard_since));

    let interface = host
        .route_to(socket.remote?.ip())
        .and_then(|name| host.interface(name))
        .or(host.interface_with(socket.local.ip()));
    let (name, mtu) = (
        interface.map_or("INTERFACE", |own| &own.name),
        interface.and_then(|own| own.link.mtu).unwrap_or(stall.segment_size + 52),
    );
    let place = if stall.retransmissions == 0 {
        "the first hop, such as a veth's other end, refuses them"
    } else {
        "something on the path drops frames of that size in silence"
    };
    finding.cause = Some(format!("the MTU of {name} on {} is {mtu}, and {place}", host.name));
    let ends = stalled.iter().flat_map(|one| {
        [Some(one.socket.host), one.socket.counterpart.map(|other| model[other].host)]
    });
    finding.blame(model, ends.flatten());
    let lower = if mtu > ETHERNET { ETHERNET } else { SAFE };
    finding.fix = format!(
        "on every host of the job, run `sudo ip link set dev {} mtu {lower}`; or have the whole path carry {mtu} bytes",
        shell_word(name)
    );
    if finding.confidence == Confidence::Likely {
        finding.to_confirm = Some(format!(
            "on {}, `ping -M do -s {} {}` should fail while a plain ping works",
            host.name,
            mtu.saturating_sub(48),
            socket.remote?.ip()
        ));
    }
    Some(finding)
}
