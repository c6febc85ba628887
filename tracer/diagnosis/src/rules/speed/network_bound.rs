use crate::model::{Flow, JobRef, Limit, Model};
use crate::rules::words::{self, percent, rate};
use crate::rules::{Finding, Severity, by_job};

rule! {
    /// The job spends most of its time waiting for a path that is full.
    ///
    /// This is why two nodes can train slower than one: every step sends the gradients, and on slow
    /// Ethernet that takes longer than computing them.
    ///
    /// **You may see** no message, and GPUs that are mostly idle.
    ///
    /// **How it is found.** The kernel's counters show data waiting or in flight for over half of the
    /// time, and not for want of window or buffer. The path must show that it is full: by queueing
    /// delay, by loss, or by a rate near that of a physical link. A virtual link's claimed speed is
    /// not believed. It is always a note.
    ///
    /// **Fix.** Use a faster link, or send less: accumulate gradients, compress them, or enlarge the batch.
    NetworkBound
}

const SHORTEST_MS: u64 = 2000;
const QUEUEING_US: u32 = 1000;
const LOSSY: f64 = 0.002;
/// Of a link's speed. Headers take about a twentieth.
const NEARLY_FULL: f64 = 0.7;

fn check(model: &Model) -> Vec<Finding> {
    let bound = model.training_flows().filter(|(_, flow)| is_saturated(model, flow));
    by_job(bound).filter_map(|(job, flows)| finding(model, job, &flows)).collect()
}

fn link_speed(model: &Model, flow: &Flow) -> Option<f64> {
    model[model[flow.socket].host].trusted_speed(model.egress(flow)?)
}

pub(super) fn is_saturated(model: &Model, flow: &Flow) -> bool {
    let totals = &flow.totals;
    let queues = totals.rtt_us
        >= totals
            .least_rtt_us
            .saturating_mul(2)
            .max(totals.least_rtt_us.saturating_add(QUEUEING_US));
    let fills_link =
        link_speed(model, flow).is_some_and(|speed| flow.rate() >= speed * NEARLY_FULL);
    flow.limit() == Limit::Path
        && totals.span_ms >= SHORTEST_MS
        && (queues || fills_link || flow.share_retransmitted() >= LOSSY)
}

fn finding(model: &Model, job: JobRef, flows: &[&Flow]) -> Option<Finding> {
    let flow = flows.iter().min_by(|a, b| a.rate().total_cmp(&b.rate()))?;
    let (socket, totals) = (&model[flow.socket], &flow.totals);
    let (near, far) = (&model[socket.host].name, words::place(model, model.far_place(socket)?));
    let summary = format!(
        "{near} spends {} of the time sending to {far}, over a path that gives {}",
        percent(flow.share_sending()),
        rate(flow.rate())
    );
    let mut finding = Finding::new(model, job, flow.at, Severity::Note, summary);
    let action = format!(
        "sent {} in {}; the round trip grew from {:.2} ms to {:.2} ms, and {} of the segments were sent again",
        words::size(totals.bytes),
        words::duration(std::time::Duration::from_millis(totals.span_ms)),
        f64::from(totals.least_rtt_us) / 1e3,
        f64::from(totals.rtt_us) / 1e3,
        percent(flow.share_retransmitted())
    );
    finding.cite(model, flow.at, socket, action);
    finding.consequences.extend(
        (flows.len() > 2)
            .then(|| format!("{} are in the same state", words::count(flows.len(), "direction"))),
    );
    finding.blame(model, flows.iter().map(|flow| model[flow.socket].host));
    let (interface, speed) = (model.egress(flow), link_speed(model, flow));
    // A host's link is shared by all of its flows.
    let neighbours = model.flows.iter().filter(|other| {
        model[other.socket].host == socket.host && other.totals.interface == totals.interface
    });
    let load: f64 =
        neighbours.map(|other| other.rate() * other.share_sending()).sum::<f64>().max(flow.rate());
    finding.cause = interface.map(|interface| match (speed, interface.link.speed) {
        (Some(speed), _) if load >= speed * NEARLY_FULL => format!("{} is a link of {}, and the job fills {} of it", interface.name, rate(speed), percent((load / speed).min(1.0))),
        (Some(speed), _) => format!("{} is a link of {}, of which the job gets {}, so something else on the path is slower or shared", interface.name, rate(speed), percent(load / speed)),
        (None, Some(claimed)) => format!("{} claims {}, but it is a virtual link, whose speed means nothing", interface.name, rate(f64::from(claimed) * 1e6)),
        (None, None) => format!("{} does not tell its speed", interface.name),
    });
    finding.fix = "use a faster path, or send less for each step: accumulate gradients under no_sync(), compress them with a communication hook, or enlarge the batch".into();
    Some(finding)
}
