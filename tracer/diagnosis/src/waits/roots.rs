//! Where a job's waits for its own members end. Everyone upstream is a victim, and is never blamed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use ranksnoop_capture::Rank;

use super::{Holder, On, Wait};
use crate::model::{JobRef, LARGEST_WORLD, Model};

pub struct Root<'a> {
    /// The wait that ends at the suspects.
    pub wait: &'a Wait,
    pub suspects: Suspects,
    /// The job's other waits for its members.
    pub victims: Vec<&'a Wait>,
}

pub enum Suspects {
    /// Each of these ranks is waited for, and waits for no other.
    Ranks(BTreeSet<Rank>),
    /// These are all that are left once the ranks that wait are ruled out. The others could still be
    /// waiting for each other.
    ByElimination(BTreeSet<Rank>),
    /// At least one of these.
    Candidates(BTreeSet<Rank>),
    /// Nodes, or clients of a store that does not say how many it expects.
    Unnumbered,
}

impl Suspects {
    pub fn named(&self) -> Option<&BTreeSet<Rank>> {
        match self {
            Self::Ranks(ranks) | Self::ByElimination(ranks) => Some(ranks),
            Self::Candidates(_) | Self::Unnumbered => None,
        }
    }
}

impl Wait {
    fn is_for_members(&self) -> bool {
        matches!(
            self.on,
            On::StoreClients | On::Nodes | On::SetUp(_) | On::Group(_) | On::Address(..)
        ) || self.on.is_in_mid_run()
    }

    /// Whether it cannot end without this rank.
    pub fn is_for(&self, rank: Rank) -> bool {
        matches!(&self.holder, Holder::Ranks(ranks) if ranks.contains(&rank))
    }

    /// The ranks that it may be for, and how many of them it is for.
    fn candidates(&self) -> (BTreeSet<Rank>, usize) {
        match &self.holder {
            Holder::Ranks(ranks) => (ranks.clone(), ranks.len()),
            Holder::Among { count, ranges, except, .. } => {
                let mut ranges: Vec<_> = ranges.iter().collect();
                ranges.dedup();
                let each = |range: &RangeInclusive<Rank>| {
                    (range.start().0..=range.end().0.min(LARGEST_WORLD)).map(Rank)
                };
                (
                    ranges
                        .into_iter()
                        .flat_map(each)
                        .filter(|rank| !except.contains(rank))
                        .collect(),
                    *count,
                )
            }
            Holder::Nodes { .. } | Holder::Unknown => (BTreeSet::new(), 0),
        }
    }

    /// How many ranks it leaves in doubt, at the most. It is cheap, unlike [`Self::candidates`].
    fn doubt(&self) -> u32 {
        let Holder::Among { ranges, .. } = &self.holder else { return 0 };
        ranges.iter().map(|range| range.end().0.saturating_sub(range.start().0)).max().unwrap_or(0)
    }
}

/// The ranks that any of `from` waits for, directly or through others.
pub fn downstream<'a>(
    model: &Model,
    waits: impl Iterator<Item = &'a Wait>,
    from: &BTreeSet<Rank>,
) -> BTreeSet<Rank> {
    let mut by_waiter: HashMap<_, Vec<_>> = HashMap::new();
    let mut followed = HashSet::new();
    for (index, wait) in waits.enumerate() {
        let Holder::Ranks(holders) = &wait.holder else { continue };
        for waiter in wait.waiters.iter().filter_map(|waiter| model.rank_of(*waiter)) {
            by_waiter.entry(waiter).or_default().push((index, holders));
        }
    }
    let (mut reached, mut next) = (BTreeSet::new(), Vec::from_iter(from.iter().copied()));
    while let Some(rank) = next.pop() {
        let own = by_waiter.remove(&rank).into_iter().flatten();
        let holders = own.filter(|(index, _)| followed.insert(*index)).flat_map(|(_, ranks)| ranks);
        next.extend(holders.filter(|holder| reached.insert(**holder)));
    }
    reached
}

/// Only so many waits are searched for the one with the fewest candidates.
const MOST_SEARCHED: usize = 64;

impl Model {
    pub fn waits_of(&self, job: JobRef) -> impl Iterator<Item = &Wait> {
        self.waits.iter().filter(move |wait| wait.job == job)
    }

    /// `None` if no member is waited for, or all that are wait themselves.
    pub fn root(&self, job: JobRef) -> Option<Root<'_>> {
        let mut waits: Vec<_> = self.waits_of(job).filter(|wait| wait.is_for_members()).collect();
        waits.sort_by_key(|wait| (wait.doubt(), !matches!(wait.on, On::Group(_)), wait.since));
        let waiting = self.waiting_ranks(&waits);
        let (mut left_over, mut first) = (BTreeSet::new(), None);
        let mut best: Option<(usize, Suspects, usize)> = None;
        let known = waits
            .iter()
            .enumerate()
            .filter(|(_, wait)| matches!(wait.holder, Holder::Ranks(_) | Holder::Among { .. }));
        for (searched, (index, wait)) in known.enumerate() {
            if best.is_some() && searched >= MOST_SEARCHED {
                break;
            }
            let (candidates, count) = wait.candidates();
            let free: BTreeSet<_> =
                candidates.iter().copied().filter(|rank| !waiting.contains(rank)).collect();
            let is_exact = candidates.len() <= count;
            let doubt = if is_exact { 0 } else { free.len() };
            if free.is_empty() {
                continue;
            } else if !is_exact && free.len() < candidates.len() {
                // It may be for a rank that waits, and so end somewhere else.
                left_over.extend(free);
                first.get_or_insert(index);
            } else if best.as_ref().is_none_or(|(.., least)| doubt < *least) {
                let suspects =
                    if is_exact { Suspects::Ranks(free) } else { Suspects::Candidates(free) };
                best = Some((index, suspects, doubt));
            }
        }
        let unnumbered = |wait: &&Wait| {
            matches!((&wait.on, &wait.holder), (On::Nodes, _) | (On::StoreClients, Holder::Unknown))
        };
        let (index, suspects) = match (best, first) {
            (Some((index, suspects, _)), _) => (index, suspects),
            (None, Some(index)) if left_over.len() == 1 => {
                (index, Suspects::ByElimination(left_over))
            }
            (None, Some(index)) => (index, Suspects::Candidates(left_over)),
            (None, None) => (waits.iter().position(unnumbered)?, Suspects::Unnumbered),
        };
        let index = match &suspects {
            Suspects::Ranks(ranks) if waits[index].on.is_in_mid_run() => {
                self.set_up_that_lacks(ranks, &waits).unwrap_or(index)
            }
            _ => index,
        };
        Some(Root { wait: waits.remove(index), suspects, victims: waits })
    }

    /// The one of `waits` that is a set-up for just these running ranks. Whoever has gone on to wait
    /// for a group's members is not what that group lacks.
    fn set_up_that_lacks(&self, ranks: &BTreeSet<Rank>, waits: &[&Wait]) -> Option<usize> {
        let ranks_in = |wait: &Wait| {
            Vec::from_iter(wait.waiters.iter().filter_map(|waiter| self.rank_of(*waiter)))
        };
        let lacks_them = |set_up: &Wait| {
            let ((mut candidates, count), members) = (set_up.candidates(), ranks_in(set_up));
            let gone_on = waits.iter().filter(|wait| members.iter().any(|rank| wait.is_for(*rank)));
            gone_on.flat_map(|wait| ranks_in(wait)).for_each(|rank| _ = candidates.remove(&rank));
            let has_left = |rank: &Rank| {
                let process = self.process_of_rank(set_up.job, *rank);
                process.is_some_and(|process| self.own_ending_of(process).is_some())
            };
            candidates == *ranks && count == ranks.len() && !ranks.iter().any(has_left)
        };
        let set_ups = waits.iter().enumerate().filter(|(_, wait)| !wait.on.is_in_mid_run());
        set_ups.take(MOST_SEARCHED).find(|(_, wait)| lacks_them(wait)).map(|(index, _)| index)
    }

    /// Ranks that all wait for each other, if the job's waits end in such a circle and in no root.
    pub fn cycle(&self, job: JobRef) -> Option<BTreeSet<Rank>> {
        if self.root(job).is_some() {
            return None;
        }
        let after = |rank: Rank| downstream(self, self.waits_of(job), &[rank].into());
        let waiters = self.waits_of(job).filter_map(|wait| self.rank_of(*wait.waiters.first()?));
        let mut ranks = waiters.take(MOST_SEARCHED).map(after).find(|ranks| !ranks.is_empty())?;
        // Each step leaves out the ranks that only lead to the circle.
        for _ in 0..MOST_SEARCHED {
            let mut later = ranks.iter().take(MOST_SEARCHED).map(|rank| after(*rank));
            match later.find(|later| *later != ranks) {
                Some(fewer) if !fewer.is_empty() => ranks = fewer,
                Some(_) => return None,
                None => return Some(ranks),
            }
        }
        None
    }

    /// With those that have no capture, where a group of the whole job has heard from them.
    fn waiting_ranks(&self, waits: &[&Wait]) -> HashSet<Rank> {
        let mut ranks = HashSet::new();
        for wait in waits {
            let members = wait.waiters.iter().filter_map(|rank| self[*rank].member.as_ref());
            ranks.extend(members.map(|member| member.rank));
            if let On::Group(index) = wait.on
                && self.groups[index].is_world(self)
            {
                ranks.extend(self.groups[index].arrivals.iter().filter_map(|advert| advert.rank));
            }
        }
        ranks
    }
}
