use super::relay::{self, Loss, Middle};
use super::relay_advice;
use crate::model::{Model, Protocol, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Confidence, Evidence, Finding, Severity};
use ranksnoop_capture::{Direction, Message};

rule! {
    /// Bytes that were written before a close never arrived.
    ///
    /// TCP promises that they do, and start-up relies on it: an NCCL rank sends its check-in and
    /// closes at once, often before the root has accepted, and a store SET has no reply. A
    /// transparent proxy, such as an antivirus's web protection or a mesh sidecar, can break the
    /// promise while every system call succeeds.
    ///
    /// **You may see** a hang, NCCL's `Connection closed by remote peer` or `didn't receive a valid
    /// magic`, a store key that never appears, or Gloo's `Connection closed by peer` although the
    /// peer exited with status 0.
    ///
    /// **How it is found.** The kernel's byte counts are compared at the two ends of a connection
    /// that passes through another process. It is `likely`, not `proven`, while the relay still
    /// holds the connection open, where the job dialled the relay knowingly, where the sender or
    /// the relay has no capture, or after lost events. It is a warning if the job succeeded all
    /// the same.
    ///
    /// **Fix.** Have the job's program or the cluster's addresses excluded from that product's
    /// traffic filtering. The product need not be turned off.
    EarlyMessageLost
}

fn check(model: &Model) -> Vec<Finding> {
    relay::middles(model).iter().filter_map(|middle| finding(model, middle)).collect()
}

fn finding(model: &Model, middle: &Middle) -> Option<Finding> {
    let loss = middle.losses.first()?;
    let culprit = relay::culprit(model, loss.relay_path, Some(loss));
    // A sender that exits with 0 knows nothing of a receiver that waits on another host.
    let harmless =
        model.succeeded(middle.job) && loss.receiver.is_some_and(|receiver| !receiver.relays);
    let severity = if harmless { Severity::Warning } else { Severity::Error };
    let mut finding =
        Finding::new(model, middle.job, loss.closed, severity, summary(model, loss, culprit));
    finding.confidence = Confidence::proven_if(middle.losses.iter().any(|loss| loss.certain));
    finding.evidence = evidence(model, loss);
    finding.blame(model, middle.hosts(model));
    if let Some(inbound) = culprit {
        finding.cause = Some(relay_advice::mechanism(model, inbound));
        finding.fix = format!(
            "on {}, {}. `ranksnoop audit` confirms an exclusion by address",
            words::list(finding.hosts.clone()),
            relay_advice::exclusion(model, loss.relay_path, inbound)
        );
    } else {
        let ends = || loss.relay_path.ends().map(|end| model[model[end].host].name.clone());
        finding.hosts = ends().collect();
        finding.cause = Some("the two sockets are not ends of one TCP connection, and no process on either host joins them".into());
        finding.fix = format!(
            "have traffic between {} excluded from the proxy or inspecting firewall on its path",
            ends().collect::<Vec<_>>().join(" and ")
        );
    }
    if middle.losses.len() > 1 {
        let ranks: Vec<_> = middle
            .losses
            .iter()
            .filter_map(|loss| Some(model[loss.sender.owner?].member.as_ref()?.rank))
            .collect();
        let senders = if ranks.is_empty() {
            String::new()
        } else {
            format!(", sent by {}", words::ranks(ranks))
        };
        finding.consequences.push(format!(
            "{} lost bytes in the same way{senders}",
            count(middle.losses.len(), "connection")
        ));
    }
    if loss.sender.relays {
        finding.to_confirm =
            loss.sender.remote.map(|from| format!("add the capture of {}", from.ip()));
    }
    Some(finding)
}

fn summary(model: &Model, loss: &Loss, culprit: Option<&Socket>) -> String {
    let sender = match loss.sender.remote.filter(|_| loss.sender.relays) {
        Some(from) => from.ip().to_string(),
        None => words::briefly(model, loss.sender.owner),
    };
    let check_in = loss
        .sender
        .messages(Direction::Sent)
        .any(|(_, message)| matches!(message, Message::NcclCheckIn { .. }));
    let missing = loss.written - loss.delivered;
    let what = match &loss.sender.protocol {
        _ if check_in => format!("{sender}'s NCCL check-in never reached the root"),
        Protocol::Store if loss.from_client => format!(
            "the last {} that {sender} sent never reached the store",
            count(missing, "byte")
        ),
        _ if loss.delivered == 0 => {
            format!("{} that {sender} sent before closing never arrived", count(missing, "byte"))
        }
        _ => format!(
            "the last {} that {sender} sent before closing never arrived",
            count(missing, "byte")
        ),
    };
    match culprit.and_then(|socket| socket.owner) {
        Some(relay) => format!("{what}: {} is in between", words::program(&model[relay])),
        None => what,
    }
}

fn evidence(model: &Model, loss: &Loss) -> Vec<Evidence> {
    let mut lines = Vec::new();
    let mut say =
        |at, socket, action: String| lines.push(Evidence::by_owner(model, at, socket, action));
    let address = |socket: &Socket| {
        socket.target().or(socket.remote).map_or(String::new(), |address| address.to_string())
    };
    if !loss.sender.relays {
        say(
            loss.closed,
            loss.sender,
            format!("wrote {} to {} and closed", count(loss.written, "byte"), address(loss.sender)),
        );
    }
    let mut legs: Vec<_> = loss
        .relay_path
        .hops
        .iter()
        .map(|hop| (Some(&model[hop.inbound]), hop.outbound.map(|key| &model[key])))
        .collect();
    if !loss.from_client {
        legs = legs.into_iter().rev().map(|(inbound, outbound)| (outbound, inbound)).collect();
    }
    for (taken, given) in legs {
        let Some(taken) = taken else { continue };
        let held = match (taken.dialled, loss.sender.relays) {
            (None, true) => format!("accepted a connection from {}", address(taken)),
            (None, false) => "accepted that connection in place of its destination,".into(),
            (Some(_), _) => "was the other end of that connection,".into(),
        };
        let counts = format!(
            "{held} received {} and read {}",
            count(taken.bytes.arrived, "byte"),
            taken.bytes.read
        );
        say(taken.peer_closed.unwrap_or(loss.closed), taken, counts);
        match given {
            None => say(model[taken.host].watched_until, taken, "had not connected onwards".into()),
            Some(given) => {
                let ended = given.finished.or(given.closed);
                let action = format!(
                    "passed {} on to {}{}",
                    count(given.bytes.written, "byte"),
                    address(given),
                    if ended.is_some() { " and closed" } else { " so far" }
                );
                say(ended.unwrap_or(model[given.host].watched_until), given, action);
            }
        }
    }
    if let Some(receiver) = loss.receiver.filter(|receiver| !receiver.relays) {
        let then = match (receiver.peer_closed, receiver.reset_received) {
            (Some(_), _) => "then end-of-file",
            (_, Some(_)) => "then a reset",
            _ => "and is still waiting",
        };
        let at = receiver.end_of_input().unwrap_or(model[receiver.host].watched_until);
        say(
            at,
            receiver,
            format!("on {} received {}, {then}", receiver.local, count(loss.delivered, "byte")),
        );
    }
    lines
}
