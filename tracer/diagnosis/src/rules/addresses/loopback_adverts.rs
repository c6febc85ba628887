//! For `loopback-advertised`: the fault as the published addresses show it.

use std::net::SocketAddr;

use super::interface_advice;
use super::loopback_advertised::Case;
use crate::adapters::gloo::dialling_order;
use crate::durations::RECOVERY;
use crate::model::{Advert, Library, Model, Place, Socket};
use crate::rules::Confidence;
use crate::rules::limits::ports_exhausted;

pub(super) fn case<'a>(
    model: &'a Model,
    advert: &'a Advert,
    group: &[&Advert],
) -> Option<Case<'a>> {
    let Advert { address, origin, job, .. } = *advert;
    let seen_at = model[advert.seen_on].host;
    if let Some(Place::Host(host)) = origin
        && model
            .listeners_at(host, address)
            .any(|listener| ports_exhausted::is_last_resort(model, listener))
    {
        return None;
    }
    let same_name =
        advert.hostname.as_ref() == model[seen_at].facts.as_ref().map(|facts| &facts.name);
    if origin.is_none() && (same_name || advert.hostname.is_none()) {
        interface_advice::working_connection(model, job, seen_at)?;
    }
    let others = || group.iter().filter(|other| other.origin != origin);
    let handed_over = advert.readers.iter().any(|reader| Some(*reader) != origin);
    if !handed_over && others().next().is_none() {
        return None;
    }
    let victims = victims(model, address, origin, |dial| model.job_of_socket(dial) == Some(job));
    let got_through = advert.publisher.is_some_and(|publisher| model[publisher].is_connected());
    let harm = match advert.library {
        // A group that connects lazily counts as connected from the start.
        _ if got_through && (advert.world_size.is_some() || victims.is_empty()) => None,
        _ if !victims.is_empty() => Some(Confidence::Proven),
        _ if model.succeeded(job) => None,
        // NCCL dials every address that it is given.
        Library::Nccl | Library::Mpi => Some(Confidence::proven_if(origin.is_some())),
        Library::Gloo => match others()
            .filter(|other| dialling_order(other.address) > dialling_order(address))
            .map(|other| other.at)
            .min()
        {
            Some(met) if model[seen_at].watched_until.since(met.max(advert.at)) < RECOVERY => {
                return None;
            }
            met => met.map(|_| Confidence::Likely),
        },
    };
    Some(Case {
        address,
        at: advert.at,
        origin,
        publisher: advert.publisher,
        advert: Some(advert),
        seen_at,
        victims,
        harm,
        grounds: None,
    })
}

/// The attempts to reach `address` from hosts other than its own.
pub(super) fn victims(
    model: &Model,
    address: SocketAddr,
    origin: Option<Place>,
    wanted: impl Fn(&Socket) -> bool,
) -> Vec<&Socket> {
    let astray = |dial: &&Socket| {
        let answered = model
            .listeners_at(dial.host, address)
            .any(|listener| model.job_of_socket(listener).is_some());
        Some(Place::Host(dial.host)) != origin
            && (!answered || dial.is_misdirected)
            && (dial.dial_error().is_some() || dial.established.is_some())
    };
    model.dials_to(address).filter(|dial| wanted(dial)).filter(astray).collect()
}
