//! For `rank-stalled`: what captures that lack some ranks can say when their own ranks are level.

use std::collections::BTreeSet;

use super::evidence;
use crate::durations::LATE;
use crate::model::{JobRef, Model, Place, Posture, ProcessRef, Progress, Protocol};
use crate::rules::{Confidence, Finding, Severity, calls, words};
use crate::waits::On;

pub fn note(model: &Model, job: JobRef) -> Option<Finding> {
    let ranks = model.final_ranks(job);
    let lacks_ranks = model.world_size(job) > Some(ranks.len() as u32);
    if !lacks_ranks || model.succeeded(job) || !model.started_up(job) {
        return None;
    }
    let until = ranks.iter().map(|rank| model.last_seen(*rank)).min()?.min(model.ran_until(job));
    let silence = match model.progress(job, until) {
        Progress::Silent(silence) if silence >= LATE => silence,
        _ => return None,
    };
    let mut finding = Finding::new(model, job, until - silence, Severity::Note, String::new());
    (finding.passing, finding.confidence) = (true, Confidence::Likely);
    let hosts = other_hosts(model, job);
    finding.to_confirm = Some(format!("give `ranksnoop report` the captures of {hosts} too"));

    let is_away = |rank: &&ProcessRef| {
        model.is_idle(**rank)
            && !model[**rank].failed()
            && matches!(model.posture(**rank), Some(Posture::Elsewhere | Posture::OnLock))
    };
    let away: Vec<_> = ranks.iter().filter(is_away).copied().collect();
    if let [rank] = away[..] {
        finding.ranks.extend(model.rank_of(rank));
        finding.blame(model, [model[rank].host]);
        finding.summary = format!(
            "{} has made no call for {}, and the ranks on other hosts may wait for it",
            evidence::ranks_on_hosts(&finding),
            words::duration(silence)
        );
        finding.cite_process(
            model,
            until,
            rank,
            format!("is {}", calls::whereabouts(model, rank)?),
        );
        finding.fix = calls::advice(model, rank);
        return Some(finding);
    }
    let wait = model.waits_of(job).find(|wait| wait.on == On::OtherRanks && away.is_empty())?;
    finding.summary =
        format!("the captured ranks all wait, for a rank on {hosts} or for a link to it");
    for wait in
        model.waits_of(job).filter(|other| other.on.is_in_mid_run()).take(evidence::MOST_CITED)
    {
        evidence::cite_waiters(model, wait, &mut finding);
    }
    finding.at = wait.since;
    finding.fix = format!("look at what ranksnoop says on {hosts}");
    Some(finding)
}

/// The hosts without a capture that the ranks have been connected to.
fn other_hosts(model: &Model, job: JobRef) -> String {
    let named =
        model.adverts.iter().filter(|advert| advert.job == job && advert.hostname.is_some());
    let names: std::collections::BTreeMap<_, _> =
        named.map(|advert| (advert.origin, words::origin(model, advert))).collect();
    let of_ranks = model.sockets_of_job(job).filter(|socket| {
        socket.is_connection()
            && !matches!(socket.protocol, Protocol::Foreign(_))
            && (socket.protocol.is_training() || socket.found.is_some())
    });
    let places = of_ranks.filter_map(|socket| model.far_place(socket));
    let uncaptured = places.filter(|place| matches!(place, Place::Address(_)));
    let name =
        |place| names.get(&Some(place)).cloned().unwrap_or_else(|| words::place(model, place));
    let hosts: BTreeSet<_> = uncaptured.map(name).collect();
    if hosts.is_empty() { "the other hosts".into() } else { words::list(hosts) }
}
