use std::collections::BTreeMap;

use crate::adapters::{torch, torchrun};
use crate::durations::RECOVERY;
use crate::model::{Advert, Group, JobRef, Model};
use crate::rules::{Evidence, Finding, Severity, by_job, words};
use crate::waits::On;

rule! {
    /// Two processes claim the same rank or node, or the ranks disagree about the world size.
    ///
    /// The usual causes are two nodes with the same node rank, and a launcher whose task count
    /// differs from the program's own idea of it. The group can never be complete.
    ///
    /// **You may see** a timeout on a store key that ends in some other rank's number, Gloo's
    /// `Connect timeout`, or NCCL's `has already checked in` and `mismatch in rank count`.
    ///
    /// **How it is found.** Each rank states its number and the world size in its Gloo address or
    /// NCCL check-in, and each of torchrun's agents states its node's number in the store. Processes
    /// of an earlier attempt, which had ended, are not compared.
    ///
    /// **Fix.** Give every node its own node rank, and every rank the same world size.
    RankMismatch
}

const SAME_SIZE: &str = "give every rank the same world size: compare WORLD_SIZE, or torchrun's --nnodes and --nproc-per-node, on these hosts";

fn check(model: &Model) -> Vec<Finding> {
    let groups = model.groups.iter().filter(|group| !model.succeeded(group.job));
    let of_groups = groups.filter_map(|group| {
        let finding = sizes(model, group)
            .or_else(|| duplicates(model, group))
            .or_else(|| waiting_host(model, group));
        Some((group.job, finding?))
    });
    let of_nodes = model.job_refs().filter_map(|job| Some((job, duplicate_nodes(model, job)?)));
    by_job(of_nodes.chain(of_groups)).filter_map(|(_, all)| all.into_iter().next()).collect()
}

fn sizes(model: &Model, group: &Group) -> Option<Finding> {
    let mut by_size: BTreeMap<u32, Vec<&Advert>> = BTreeMap::new();
    for advert in &group.arrivals {
        by_size.entry(advert.world_size?).or_default().push(advert);
    }
    let claim = |(size, adverts): (&u32, &Vec<&Advert>)| {
        format!("{size} for {}", words::ranks(adverts.iter().filter_map(|advert| advert.rank)))
    };
    let summary = format!("the world size is {}", words::list(by_size.iter().map(claim)));
    let witnesses: Vec<_> = by_size.values().map(|adverts| adverts[0]).collect();
    (by_size.len() > 1).then(|| finding(model, group, summary, &witnesses, SAME_SIZE))
}

/// The store's host announces nothing while it waits for ranks that only it believes in.
fn waiting_host(model: &Model, group: &Group) -> Option<Finding> {
    let wait = model.waits_of(group.job).find(|wait| wait.on == On::StoreClients)?;
    let (key, witness) = (*wait.waiters.first()?, group.arrivals.last()?);
    let host = model[key].member.as_ref()?;
    let (own, theirs) = (host.world_size?, witness.world_size?);
    // All that the others count on are there, so it would have gone on by now.
    let complete = group.arrivals.len() + 1 == theirs as usize && wait.lasted(model) >= RECOVERY;
    if !complete || own <= theirs || !torch::is_default_gloo_group(&witness.group) {
        return None;
    }
    let others = words::ranks(group.arrivals.iter().filter_map(|advert| advert.rank));
    let summary = format!("the world size is {own} for rank {}, {theirs} for {others}", host.rank);
    let mut finding = finding(model, group, summary, &[witness], SAME_SIZE);
    let action = format!("was started with WORLD_SIZE={own}, and hosts the store");
    finding.cite_process(model, model[key].started, key, action);
    finding.sort_evidence();
    finding.hosts.insert(0, model[model[key].host].name.clone());
    finding.hosts.dedup();
    Some(finding)
}

fn duplicates(model: &Model, group: &Group) -> Option<Finding> {
    let mut by_rank: BTreeMap<_, Vec<&Advert>> = BTreeMap::new();
    group.arrivals.iter().for_each(|advert| by_rank.entry(advert.rank).or_default().push(advert));
    // One process may create a group, destroy it and create it again.
    for adverts in by_rank.values_mut() {
        adverts.dedup_by_key(|advert| advert.publisher.ok_or(advert.seen_on));
    }
    by_rank.retain(|_, adverts| adverts.len() > 1);
    let witnesses = by_rank.values().next()?;
    let summary =
        format!("more than one process claims {}", words::ranks(by_rank.keys().flatten().copied()));
    let fix = "give every process a rank of its own: compare RANK, or torchrun's --node-rank, on these hosts";
    Some(finding(model, group, summary, witnesses, fix))
}

fn duplicate_nodes(model: &Model, job: JobRef) -> Option<Finding> {
    let agents = model[job].processes.iter().filter(|agent| model[**agent].is_agent);
    let mut claims = agents.flat_map(|head| torchrun::node_claims(model, *head));
    let (node, calls) = claims.find_map(|((_, node), mut calls)| {
        let latest = calls.iter().map(|call| call.opened).max()?;
        calls.retain(|call| call.end_of_input().is_none_or(|left| left > latest));
        (calls.len() > 1 && !model.started_up(job) && !model.succeeded(job))
            .then_some((node, calls))
    })?;
    let summary = format!("more than one torchrun claims to be node {node}");
    let mut finding = Finding::new(model, job, calls.last()?.opened, Severity::Error, summary);
    for call in calls {
        let host = words::place(model, model.far_place(call)?);
        finding.cite(
            model,
            call.opened,
            call,
            format!("heard an agent on {host} call itself node {node}"),
        );
        finding.hosts.push(host);
    }
    finding.hosts.sort();
    finding.hosts.dedup();
    finding.fix =
        "give torchrun another --node-rank on each host, counting from 0 on the master".into();
    Some(finding)
}

fn finding(
    model: &Model,
    group: &Group,
    summary: String,
    witnesses: &[&Advert],
    fix: &str,
) -> Finding {
    let at = witnesses.iter().map(|advert| advert.at).max().unwrap_or_default();
    let mut finding = Finding::new(model, group.job, at, Severity::Error, summary);
    finding.evidence =
        witnesses.iter().take(4).map(|advert| Evidence::of_arrival(model, advert)).collect();
    finding.sort_evidence();
    finding.hosts = witnesses.iter().map(|advert| words::origin(model, advert)).collect();
    finding.hosts.sort();
    finding.hosts.dedup();
    finding.fix = fix.into();
    finding
}
