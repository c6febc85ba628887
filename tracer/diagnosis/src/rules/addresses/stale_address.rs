use std::collections::HashMap;

use crate::model::{Advert, Model, Moment, Place, Socket};
use crate::rules::{Confidence, Finding, Severity, by_job, words};
use crate::waits::On;

rule! {
    /// A rank dials an address or an NCCL id that an earlier attempt left in the store.
    ///
    /// torchrun's store outlives a restart, and each attempt uses the same keys. A rank that is
    /// quicker than the one that is to replace a value reads the old one.
    ///
    /// **You may see** `Connection refused` or `Software caused connection abort` after a restart,
    /// while another rank waits in silence.
    ///
    /// **How it is found.** A rank dials in vain an address that it read from the store. It is `proven`
    /// when the key has since been given another address, or the listener's process had ended and was
    /// none of the present ranks. It is `likely` when only the reader's host shows that the job has restarted.
    ///
    /// **Fix.** Give each attempt keys of its own, or restart the whole job with its store.
    StaleAddress
}

fn check(model: &Model) -> Vec<Finding> {
    let dials: Vec<_> = model.waits.iter().filter(|wait| matches!(wait.on, On::Dial(_))).collect();
    let stored = || model.adverts.iter().filter(|advert| !dials.is_empty() && advert.key.is_some());
    let by_address: HashMap<_, _> = stored().map(|one| ((one.job, one.address), one)).collect();
    let findings = dials.iter().filter_map(|wait| {
        let dial = &model[wait.socket?];
        let old = *by_address.get(&(wait.job, dial.target()?))?;
        let port_of_store = |advert: &Advert| {
            model[advert.seen_on].target().unwrap_or(model[advert.seen_on].local).port()
        };
        let replaces_it = |new: &&Advert| {
            (new.job, &new.key, port_of_store(new)) == (old.job, &old.key, port_of_store(old))
                && new.at > old.at
        };
        Some((wait.job, finding(model, dial, old, stored().find(replaces_it), wait.who(model))?))
    });
    by_job(findings)
        .filter_map(|(_, all)| all.into_iter().min_by_key(|one| one.confidence))
        .collect()
}

fn finding(
    model: &Model,
    dial: &Socket,
    old: &Advert,
    new: Option<&Advert>,
    who: String,
) -> Option<Finding> {
    let (dialled, reader) = (dial.dialled?, &model[dial.owner?]);
    let (_, errno) = dial.dial_error()?;
    let listener = match old.origin {
        Some(Place::Host(host)) => model.listeners_at(host, old.address).last(),
        _ => None,
    };
    // A present rank that has just died leaves an address behind too, and a live one may be filtered.
    let left: Option<Moment> = listener.and_then(|listener| {
        let owner = listener.owner?;
        let is_present = model[owner].member.is_some()
            && !model.is_superseded(owner)
            && model.last_seen(owner) > reader.started;
        model[owner].exit.map(|(at, _)| at).filter(|at| *at < dialled && !is_present)
    });
    let was_closed = listener.is_none_or(|listener| listener.closed.is_some_and(|at| at < dialled));
    let is_proven = left.is_some() || new.is_some() && was_closed;
    let has_restarted = listener.is_none()
        && errno == ranksnoop_capture::Errno::REFUSED
        && reader.attempt() > Some(0);
    if !is_proven && !has_restarted {
        return None;
    }
    let (key, host) = (old.key.as_ref()?, words::origin(model, old));
    let summary = format!(
        "{who} dialled {}, the {} address of an earlier attempt on {host}",
        old.address, old.library
    );
    let mut finding = Finding::new(model, old.job, dialled, Severity::Error, summary);
    finding.confidence = Confidence::proven_if(is_proven);
    finding.cite(
        model,
        old.at,
        &model[old.seen_on],
        format!("had {} under the store key {key}", old.address),
    );
    if let Some((at, listener)) = left.zip(listener) {
        finding.cite(model, at, listener, "had listened there, and ended");
    }
    finding.cite(model, dialled, dial, format!("dialled it and got {errno}"));
    if let Some(new) = new {
        finding.cite(
            model,
            new.at,
            &model[new.seen_on],
            format!("had {} under the same key", new.address),
        );
    }
    finding.sort_evidence();
    finding.to_confirm = (!is_proven).then(|| format!("add the capture of {host}"));
    finding.hosts = vec![host];
    finding.cause = Some(
        "the store outlived that attempt, and the key was read before its new value was set".into(),
    );
    finding.fix = "give each attempt keys of its own, by passing init_process_group a PrefixStore named after TORCHELASTIC_RESTART_COUNT; or restart the whole job, with torchrun's --max-restarts 0".into();
    Some(finding)
}
