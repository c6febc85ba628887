use crate::durations::AT_ONCE;
use crate::model::{JobRef, Model, ProcessRef, Shortage, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Finding, Severity, by_job, patience};

rule! {
    /// A process ran out of file descriptors.
    ///
    /// A store needs one for each rank, Gloo one for each peer in each group, and NCCL several for each
    /// peer. The usual soft limit is 1,024. A listener that cannot accept leaves its callers believing
    /// that they are connected.
    ///
    /// **You may see** `Too many open files`, or resets and timeouts on the other ranks.
    ///
    /// **How it is found.** A call fails with EMFILE or ENFILE, and the limit is read at that moment. It
    /// is an error if the process then dies or the start-up goes no further, and otherwise a note.
    ///
    /// **Fix.** Raise the limit with `ulimit -n` where the job is launched.
    DescriptorLimit
}

fn check(model: &Model) -> Vec<Finding> {
    let short = model.process_refs().filter(|process| !model[*process].shortages.is_empty());
    let cases = short
        .filter_map(|process| Some((model.job_of(process)?, (process, severity(model, process)?))));
    by_job(cases).filter_map(|(job, cases)| finding(model, job, &cases)).collect()
}

fn severity(model: &Model, process: ProcessRef) -> Option<Severity> {
    let (first, last) = (model[process].shortages.first()?.at, model[process].shortages.last()?.at);
    let kept = |socket: &Socket| {
        let got = socket.accepted.or(socket.bound).or(socket.dialled).filter(|got| *got > last);
        got.is_some_and(|got| {
            socket.finished.or(socket.closed).unwrap_or(model.last_seen(process)).since(got)
                >= AT_ONCE
        })
    };
    let harmful =
        !model.sockets_of(process).any(kept) && patience::did_harm(model, process, first, last);
    Some(if harmful { Severity::Error } else { Severity::Note })
}

fn finding(model: &Model, job: JobRef, cases: &[(ProcessRef, Severity)]) -> Option<Finding> {
    let &(process, severity) = cases.iter().min_by_key(|(process, severity)| {
        (*severity, model[*process].shortages.first().map(|first| first.at))
    })?;
    let &Shortage { at, errno, soft_limit, hard_limit } = model[process].shortages.first()?;
    let (who, of_host) = (words::briefly(model, Some(process)), errno.0 == libc::ENFILE);
    let summary = match of_host {
        true => format!("{who} could not open a file, because its host has too many open"),
        false => format!("{who} ran out of file descriptors at its limit of {soft_limit}"),
    };
    let mut finding = Finding::new(model, job, at, severity, summary);
    let held = |socket: &&Socket| {
        socket.opened <= at
            && (socket.accepted.is_some() || !socket.is_inbound())
            && socket.finished.or(socket.gone).is_none_or(|closed| closed >= at)
    };
    let sockets = count(model.sockets_of(process).filter(held).count(), "TCP socket");
    let used =
        if of_host { sockets } else { format!("all {soft_limit} in use, {sockets} among them") };
    finding.cite_process(model, at, process, format!("got {errno}, with {used}"));
    finding.blame(model, cases.iter().map(|(process, _)| model[*process].host));
    let (hosts, enough) =
        (words::list(finding.hosts.clone()), soft_limit.saturating_mul(4).max(65_536));
    finding.fix = match hard_limit > soft_limit {
        _ if of_host => format!("on {hosts}, raise the sysctl fs.file-max"),
        true => format!(
            "on {hosts}, run `ulimit -n {}` in the shell or batch script that launches the job",
            enough.min(hard_limit)
        ),
        false => format!(
            "on {hosts}, have the hard limit raised to {enough}: nofile in /etc/security/limits.conf, LimitNOFILE for a service such as slurmd, or docker's --ulimit nofile={enough}"
        ),
    };
    Some(finding)
}
