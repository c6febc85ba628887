use std::collections::{BTreeMap, HashSet};

use crate::model::{Advert, Gathering, Library, Model};
use crate::rules::patience::RECOVERY;
use crate::rules::{Evidence, Finding, Severity, words};

rule! {
    /// Two processes claim the same rank, or the ranks disagree about the world size.
    ///
    /// The usual causes are two nodes with the same node rank, and a launcher whose task count
    /// differs from the program's own idea of it. The group can never be complete.
    ///
    /// **You may see** a timeout on a store key that ends in some other rank's number, Gloo's
    /// `Connect timeout`, or NCCL's `has already checked in` and `mismatch in rank count`.
    ///
    /// **How it is found.** Each rank states its number and the world size in its Gloo address or
    /// NCCL check-in. Processes of an earlier attempt, which had ended, are not compared.
    ///
    /// **Fix.** Give every node its own node rank, and every rank the same world size.
    RankMismatch
}

const SAME_SIZE: &str = "give every rank the same world size: compare WORLD_SIZE, or torchrun's --nnodes and --nproc-per-node, on these hosts";

fn check(model: &Model) -> Vec<Finding> {
    let mut reported = HashSet::new();
    let gatherings = model
        .unfinished_gatherings()
        .into_iter()
        .filter(|gathering| !model.succeeded(gathering.job));
    let findings = gatherings.filter_map(|gathering| {
        sizes(model, &gathering)
            .or_else(|| duplicates(model, &gathering))
            .or_else(|| waiting_host(model, &gathering))
    });
    findings.filter(|finding| reported.insert(finding.job.clone())).collect()
}

fn sizes(model: &Model, gathering: &Gathering) -> Option<Finding> {
    let mut by_size: BTreeMap<u32, Vec<&Advert>> = BTreeMap::new();
    for advert in &gathering.arrivals {
        advert
            .world_size
            .into_iter()
            .for_each(|size| by_size.entry(size).or_default().push(advert));
    }
    let claim = |(size, adverts): (&u32, &Vec<&Advert>)| {
        format!("{size} for {}", words::ranks(adverts.iter().filter_map(|advert| advert.rank)))
    };
    let summary = format!("the world size is {}", words::list(by_size.iter().map(claim)));
    let witnesses: Vec<_> = by_size.values().map(|adverts| adverts[0]).collect();
    (by_size.len() > 1).then(|| finding(model, gathering, summary, &witnesses, SAME_SIZE))
}

/// The store's host announces nothing while it waits for ranks that only it believes in.
fn waiting_host(model: &Model, gathering: &Gathering) -> Option<Finding> {
    let (key, witness) = (gathering.meeting_point?.owner?, *gathering.arrivals.last()?);
    let host = model[key]
        .member
        .as_ref()
        .filter(|member| member.joinings.is_empty() && gathering.library == Library::Gloo)?;
    let (own, theirs) = (host.world_size?, witness.world_size?);
    // All that the others count on are there, so it would have gone on by now.
    let complete = gathering.arrivals.len() + 1 == theirs as usize
        && model.last_seen(key).since(witness.at) >= RECOVERY;
    // With a smaller number it could be a group within the job, except that none is made before the job's own.
    let first_group = witness.group.ends_with("default_pg/0//cpu//0") && own > theirs;
    if !(complete && first_group) {
        return None;
    }
    let others = words::ranks(gathering.arrivals.iter().filter_map(|advert| advert.rank));
    let summary = format!("the world size is {own} for rank {}, {theirs} for {others}", host.rank);
    let mut finding = finding(model, gathering, summary, &[witness], SAME_SIZE);
    finding.cite_process(
        model,
        model[key].started,
        key,
        format!("was started with WORLD_SIZE={own}, and hosts the store"),
    );
    finding.sort_evidence();
    finding.hosts.insert(0, model[model[key].host].name.clone());
    finding.hosts.dedup();
    Some(finding)
}

fn duplicates(model: &Model, gathering: &Gathering) -> Option<Finding> {
    let mut by_rank: BTreeMap<_, Vec<&Advert>> = BTreeMap::new();
    gathering
        .arrivals
        .iter()
        .for_each(|advert| by_rank.entry(advert.rank).or_default().push(advert));
    // One process may create a group, destroy it and create it again.
    by_rank
        .values_mut()
        .for_each(|adverts| adverts.dedup_by_key(|advert| advert.publisher.ok_or(advert.seen_on)));
    by_rank.retain(|_, adverts| adverts.len() > 1);
    let witnesses = by_rank.values().next()?;
    let summary =
        format!("more than one process claims {}", words::ranks(by_rank.keys().flatten().copied()));
    let fix = "give every process a rank of its own: compare RANK, or torchrun's --node-rank, on these hosts";
    Some(finding(model, gathering, summary, witnesses, fix))
}

fn finding(
    model: &Model,
    gathering: &Gathering,
    summary: String,
    witnesses: &[&Advert],
    fix: &str,
) -> Finding {
    let at = witnesses.iter().map(|advert| advert.at).max().unwrap_or_default();
    let mut finding = Finding::new(model, gathering.job, at, Severity::Error, summary);
    finding.evidence =
        witnesses.iter().take(4).map(|advert| Evidence::of_arrival(model, advert)).collect();
    finding.sort_evidence();
    finding.hosts = witnesses.iter().map(|advert| words::origin(model, advert)).collect();
    finding.hosts.sort();
    finding.hosts.dedup();
    finding.fix = fix.into();
    finding
}
