use super::relay::{self, Middle};
use super::relay_advice;
use crate::model::Model;
use crate::rules::words::{self, count};
use crate::rules::{Evidence, Finding, Severity};

rule! {
    /// Another process relays the job's connections, and no loss was seen.
    ///
    /// A transparent proxy accepts each connection itself and makes a second one to the real
    /// destination. That adds delay and a copy of every byte, and a connection to a closed port
    /// succeeds and is then reset, which fills logs with resets while the master is not up yet.
    /// A proxy that has lost nothing so far may still lose a short message under load: see
    /// `early-message-lost`.
    ///
    /// **How it is found.** The other end of a job's socket belongs to a process that dials the
    /// same destination. NAT alone has no such process and is not reported.
    ///
    /// **Fix.** None is needed if the job works. To take the proxy out of the path, have the job's
    /// program or the cluster's addresses excluded from its traffic filtering.
    ConnectionIntercepted
}

fn check(model: &Model) -> Vec<Finding> {
    let harmless = relay::middles(model).into_iter().filter(|middle| middle.losses.is_empty());
    harmless.filter_map(|middle| finding(model, &middle)).collect()
}

fn finding(model: &Model, middle: &Middle) -> Option<Finding> {
    let relay_path =
        middle.relay_paths.iter().min_by_key(|relay_path| relay_path.server.is_none())?;
    let inbound = relay::culprit(model, relay_path, None)?;
    let summary = format!(
        "{} stands in the path of {} of the job; no loss was seen",
        words::briefly(model, inbound.owner),
        count(middle.relay_paths.len(), "connection")
    );
    let mut finding = Finding::new(model, middle.job, inbound.opened, Severity::Note, summary);
    let client = relay_path.client.map(|client| &model[client]);
    let outbound = relay_path.hops.first().and_then(|hop| hop.outbound).map(|key| &model[key]);
    let dial = |socket: &crate::model::Socket| {
        Some(Evidence::by_owner(
            model,
            socket.dialled?,
            socket,
            format!("connected to {}", socket.target()?),
        ))
    };
    finding.evidence.extend(client.and_then(dial));
    let accepted = format!("accepted the connection from {}", inbound.remote?);
    finding.evidence.push(Evidence::by_owner(
        model,
        inbound.accepted.unwrap_or(inbound.opened),
        inbound,
        accepted,
    ));
    finding.evidence.extend(outbound.and_then(dial));
    finding.blame(model, middle.hosts(model));
    finding.cause = Some(relay_advice::mechanism(model, inbound));
    finding.fix = format!(
        "none is needed if the job works. Otherwise {}",
        relay_advice::exclusion(model, relay_path, inbound)
    );
    Some(finding)
}
