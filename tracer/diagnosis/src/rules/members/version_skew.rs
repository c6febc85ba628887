use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::adapters::torch;
use crate::model::{JobRef, Model, Moment, ProcessRef, Protocol, Socket};
use crate::rules::{Finding, Severity, by_job, patience, words};
use ranksnoop_capture::NcclLibrary;

rule! {
    /// The processes of one job have loaded different releases of NCCL, RCCL or PyTorch.
    ///
    /// Releases differ in what they send, and none checks. A package list is no guide: what counts is
    /// the library that the loader found, which `LD_LIBRARY_PATH` or a second copy can change.
    ///
    /// **You may see** a hang, `Message truncated`, `wrong type`, or an address of family 0.
    ///
    /// **How it is found.** The version is read from the library that each process has mapped. It takes
    /// the captures of hosts with both. It is a warning if the ranks connected all the same, and a
    /// note if the job succeeded. Releases of PyTorch are named only when one's store cannot
    /// understand the other, as across 2.2 and 2.5.
    ///
    /// **Fix.** Install one release on every host, or point `LD_LIBRARY_PATH` at the same one.
    VersionSkew
}

struct User<'a> {
    process: ProcessRef,
    library: &'a NcclLibrary,
    began: Moment,
}

fn check(model: &Model) -> Vec<Finding> {
    let user = |process: ProcessRef| {
        // PyTorch maps NCCL whether or not it is used.
        let undecoded = model[process].undecoded && model[process].member.is_some();
        let listener = model
            .sockets_of(process)
            .find(|socket| socket.listens_like_nccl() || undecoded && socket.listening.is_some())?;
        let library = model[process].nccl().filter(|library| library.version.is_some())?;
        Some((model.job_of(process)?, User { process, library, began: listener.opened }))
    };
    by_job(model.process_refs().filter_map(user))
        .filter_map(|(job, users)| finding(model, job, &users))
        .chain(model.job_refs().filter_map(|job| of_stores(model, job)))
        .collect()
}

fn of_stores(model: &Model, job: JobRef) -> Option<Finding> {
    let ends @ [client, _] = torch::misunderstanding(model, job)?;
    if !patience::did_harm(model, client.owner?, client.opened, client.opened) {
        return None;
    }
    let release = |end: &Socket| model[end.owner?].torch_version();
    let [(own, here), (other, there)] =
        ends.map(|end| (release(end).unwrap_or_default(), &model[end.host].name));
    let summary = format!("the job mixes PyTorch {own} on {here} with {other} on {there}");
    let mut finding = Finding::new(model, job, client.opened, Severity::Error, summary);
    finding.cite(
        model,
        client.opened,
        client,
        format!("was not understood by the store on {there}"),
    );
    finding.cause = Some("the stores of these releases number their requests differently".into());
    finding.blame(model, [client.host]);
    finding.fix = format!("use one PyTorch everywhere: on {here}, install torch=={other}");
    Some(finding)
}

fn finding(model: &Model, job: JobRef, users: &[User]) -> Option<Finding> {
    let mut by_version: BTreeMap<&str, Vec<&User>> = BTreeMap::new();
    for user in users {
        by_version.entry(user.library.version.as_deref()?).or_default().push(user);
    }
    if are_separate_programs(model, &by_version) {
        return None;
    }
    let mut groups: Vec<_> = by_version.into_iter().collect();
    groups.sort_by_key(|(_, users)| (std::cmp::Reverse(users.len()), users[0].began));
    let ((usual, _), odd) = groups.split_first().filter(|(_, odd)| !odd.is_empty())?;
    let at = groups.iter().map(|(_, users)| users[0].began).max()?;
    let severity = match users.iter().any(|user| patience::did_harm(model, user.process, at, at)) {
        true => Severity::Error,
        false if model.succeeded(job) => Severity::Note,
        false => model.started_up(job).then_some(Severity::Warning)?,
    };
    let hosts = |users: &[&User]| {
        let names: BTreeSet<_> =
            users.iter().map(|user| model[model[user.process].host].name.clone()).collect();
        words::list(names)
    };
    let name = users.first()?.library.vendor.library();
    let versions = groups.iter().map(|(version, users)| format!("{version} on {}", hosts(users)));
    let mut finding = Finding::new(
        model,
        job,
        at,
        severity,
        format!("the job mixes {name} {}", versions.collect::<Vec<_>>().join(" with ")),
    );
    for (version, users) in groups.iter().take(4) {
        finding.cite_process(
            model,
            users[0].began,
            users[0].process,
            format!(
                "had loaded {} {version} from {}",
                users[0].library.vendor.library(),
                users[0].library.path
            ),
        );
    }
    finding.sort_evidence();
    finding
        .blame(model, odd.iter().flat_map(|(_, users)| users).map(|user| model[user.process].host));
    finding.fix = format!(
        "load the same {name} everywhere: on {}, install {usual} or put its folder first in LD_LIBRARY_PATH",
        words::list(finding.hosts.clone())
    );
    Some(finding)
}

/// Every host has every release, and no two releases call the same address, as a trainer and an
/// inference server that one script starts would have it.
fn are_separate_programs(model: &Model, by_version: &BTreeMap<&str, Vec<&User>>) -> bool {
    let hosts =
        |users: &Vec<&User>| BTreeSet::from_iter(users.iter().map(|user| model[user.process].host));
    let mut called = HashSet::new();
    let calls_others = |users: &Vec<&User>| {
        let sockets = users.iter().flat_map(|user| model.sockets_of(user.process));
        let own: HashSet<_> = sockets
            .filter(|socket| socket.protocol == Protocol::BOOTSTRAP)
            .filter_map(Socket::target)
            .collect();
        own.into_iter().all(|target| called.insert(target))
    };
    BTreeSet::from_iter(by_version.values().map(hosts)).len() == 1
        && by_version.values().all(calls_others)
}
