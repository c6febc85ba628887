use std::collections::BTreeSet;

use ranksnoop_capture::{Collective, Rank};

use crate::adapters::Terms;
use crate::model::{JobRef, Library, Model, Moment, ProcessRef, Socket};
use crate::rules::{Confidence, Evidence, Finding, Severity, calls, patience, words};
use crate::waits::{Holder, On, Root, Suspects, Wait};

rule! {
    /// Some ranks or nodes never came to a set-up, and the others waited for them.
    ///
    /// That may be the start of the job, or any later group: PyTorch makes an NCCL communicator at a
    /// group's first collective. Its own message names the wrong rank, since a rank that waits is
    /// waited for in turn. While the job still runs this is only a note, and it goes away when the
    /// ranks arrive.
    ///
    /// **You may see** `2/3 clients joined`, a timeout on a store key, or NCCL waiting in silence.
    ///
    /// **How it is found.** Each wait for a store's clients, for torchrun's nodes, for an NCCL id or
    /// for the rest of a group is followed to the ranks that wait for nobody. The host of the store
    /// or of NCCL's root hears from every rank, so its capture is often enough. Nothing lists the
    /// members of a subgroup, so one that is absent is named only if its neighbours in the group leave
    /// a single candidate. Otherwise the candidates are listed.
    ///
    /// **Fix.** If the rank is running, look at the line that the finding names. If it is not, look at the
    /// launcher's log. Correct the world size only if the rank was never meant to start.
    RankMissing
}

/// So many of the absent ranks' processes, and of the other waits, are cited.
const MOST_CITED: usize = 3;

fn check(model: &Model) -> Vec<Finding> {
    model.job_refs().filter_map(|job| finding(model, job, &model.root(job)?)).collect()
}

fn finding(model: &Model, job: JobRef, root: &Root) -> Option<Finding> {
    let Root { wait, suspects, victims } = root;
    let is_split = wait.call(model).is_some_and(|call| call.signature.kind == Collective::Split);
    if wait.on.is_in_mid_run() && !is_split {
        return None;
    }
    let named = suspects.named().into_iter().flatten();
    let processes: Vec<_> = named.filter_map(|rank| model.process_of_rank(job, *rank)).collect();
    // One that came and went is `peer-died`.
    if processes.iter().any(|rank| model[*rank].member.is_some() && has_failed(model, *rank)) {
        return None;
    }
    let is_absent = processes.iter().all(|rank| model.is_idle(*rank))
        && !matches!(suspects, Suspects::Candidates(_));
    let (severity, confidence) = patience::of_wait(model, wait, is_absent)?;
    let mut finding = Finding::new(model, job, wait.since, severity, String::new());
    (finding.passing, finding.ranks) = (true, suspects.named().cloned().unwrap_or_default());
    finding.confidence = confidence.max(Confidence::proven_if(is_certain(model, root, &processes)));
    finding.blame(model, processes.iter().map(|rank| model[*rank].host));
    let terms = model.terms_of_job(job);
    let verb = if severity == Severity::Error { "never came" } else { "not here yet" };
    (finding.summary, finding.fix) = match (suspects, &wait.holder) {
        (Suspects::Ranks(ranks) | Suspects::ByElimination(ranks), _) => {
            of_ranks(model, wait, ranks, &processes, verb)
        }
        (Suspects::Candidates(ranks), holder) => of_candidates(model, wait, ranks, holder, verb),
        (Suspects::Unnumbered, Holder::Nodes { came, needed, absent }) => {
            of_nodes(terms, *came, *needed, absent, verb)
        }
        (Suspects::Unnumbered, _) => (
            format!(
                "the {} on {} waits for more clients, which {}",
                terms.meeting,
                model[wait.host(model)].name,
                verb.replace("not", "are not")
            ),
            format!(
                "look at the launcher's log on the other nodes, and compare their addresses and ports for the master; if they were never meant to start, correct {}",
                terms.size
            ),
        ),
    };
    if finding.confidence == Confidence::Likely && processes.len() < finding.ranks.len() {
        finding.to_confirm =
            Some("add the captures of the other hosts, where a rank may itself be waiting".into());
    }
    cite_wait(model, wait, &mut finding);
    for rank in processes.iter().take(MOST_CITED) {
        finding.cite_process(model, model[*rank].started, *rank, state_of(model, *rank));
    }
    finding.sort_evidence();
    let held_up =
        victims.iter().filter(|other| other.waiters.iter().any(|one| !wait.waiters.contains(one)));
    finding.consequences.extend(held_up.take(MOST_CITED).map(|other| other.describe(model)));
    Some(finding)
}

fn has_failed(model: &Model, rank: ProcessRef) -> bool {
    model.ending_of(rank).is_some_and(|ending| ending.is_failure())
}

/// A rank on a host without a capture, or in a wait of another kind, may be a victim itself.
fn is_certain(model: &Model, Root { wait, suspects, .. }: &Root, processes: &[ProcessRef]) -> bool {
    let socket = wait.socket.map(|socket| &model[socket]);
    let is_whole = |process: &ProcessRef| {
        !model[model[*process].host].has_gap_since(model[*process].started)
            && !model.waits_of(wait.job).any(|other| other.waiters.contains(process))
    };
    // A rank that waits in an earlier collective, or for its GPU, may be held up by another.
    let is_held = |rank: &ProcessRef| model.last_call(*rank).is_some() && model.is_held(*rank);
    match (suspects, &wait.on) {
        _ if processes.iter().any(is_held) => false,
        (Suspects::Ranks(ranks), _) if ranks.len() == processes.len() => {
            // With all ranks there the group would have formed, so a single absence is certain.
            processes.iter().all(is_whole)
                || ranks.len() == 1
                    && socket.is_some_and(Socket::is_inbound)
                    && !model.waits_of(wait.job).any(|other| other.waiters == processes)
        }
        (Suspects::Ranks(ranks), On::StoreClients | On::Group(_)) => {
            let of_nccl =
                matches!(wait.on, On::Group(index) if model.groups[index].library == Library::Nccl);
            let listener = socket.and_then(|socket| socket.listener);
            let since = listener.map_or(Moment::LONG_AGO, |listener| model[listener].opened);
            !of_nccl && (ranks.len() == 1 || !model[wait.host(model)].has_gap_since(since))
        }
        (Suspects::Unnumbered, On::Nodes) => {
            matches!(wait.holder, Holder::Nodes { needed: Some(_), .. })
                && wait.waiters.iter().all(|head| !model[*head].undecoded)
        }
        _ => false,
    }
}

fn of_ranks(
    model: &Model,
    wait: &Wait,
    ranks: &BTreeSet<Rank>,
    processes: &[ProcessRef],
    verb: &str,
) -> (String, String) {
    let who = words::ranks(ranks.iter().copied());
    let size = size_of_job(model, wait).map_or(String::new(), |size| format!(" of {size}"));
    let ran_on = |rank: &&ProcessRef| model.own_ending_of(**rank).is_none();
    let are_all_running = processes.iter().filter(ran_on).count() == ranks.len();
    let (state, advice) = match processes.first().filter(|_| are_all_running) {
        Some(rank) => ("although running", calls::advice(model, *rank)),
        None if model.has_met(wait.job) => ("after joining the job", find(model, wait.job, ranks)),
        None => {
            let fix = format!(
                "look at the launcher's log for {who}; if that many ranks were never meant to start, correct {}",
                model.terms_of_job(wait.job).size
            );
            return (format!("{who}{size} {verb}"), fix);
        }
    };
    (
        format!("{who}{size} {verb}, {state}, for {}", set_up(model, wait)),
        format!(
            "{advice}. Every rank of a group must reach that group's set-up, in the same order"
        ),
    )
}

/// For ranks that have ended, or have no capture.
fn find(model: &Model, job: JobRef, ranks: &BTreeSet<Rank>) -> String {
    let heard = model[job].uncaptured.iter().filter(|one| ranks.contains(&one.rank));
    let hosts = BTreeSet::from_iter(heard.map(|one| words::origin(model, &one.advert)));
    let on = if hosts.is_empty() { String::new() } else { format!(" on {}", words::list(hosts)) };
    format!(
        "find out what became of {}{on}: `ranksnoop attach --all` on a rank's host shows where it is, and the launcher's log shows one that ended",
        words::ranks(ranks.iter().copied())
    )
}

fn size_of_job(model: &Model, wait: &Wait) -> Option<u32> {
    let of_group = if let On::Group(index) = wait.on { model.groups[index].size() } else { None };
    model.world_size(wait.job).max(of_group)
}

fn set_up(model: &Model, wait: &Wait) -> String {
    match &wait.on {
        On::Group(index) => format!("the set-up of {}", model.groups[*index].library.group_name()),
        On::Address(library, _) => format!("the set-up of {}", library.group_name()),
        On::Collective { communicator, .. } => {
            format!("a split of {}", calls::communicator(model, *communicator))
        }
        On::SetUp(name) => (*name).into(),
        _ => format!("the meeting at the {}", model.terms_of_job(wait.job).meeting),
    }
}

fn of_candidates(
    model: &Model,
    wait: &Wait,
    ranks: &BTreeSet<Rank>,
    holder: &Holder,
    verb: &str,
) -> (String, String) {
    let who = match holder {
        Holder::Among { in_group, .. } if !in_group.is_empty() => {
            format!("a subgroup's {}", words::ranks(in_group.iter().copied()))
        }
        Holder::Among { count, .. } => words::count(*count, "rank"),
        _ => "a rank".into(),
    };
    let candidates = words::ranks(ranks.iter().copied());
    (
        format!(
            "{who} {verb} for {}; the candidates are the job's {candidates}",
            set_up(model, wait)
        ),
        format!(
            "find which of {candidates} is not where the others are: `py-spy dump --pid PID` shows that while the job hangs, and the launcher's log shows one that never started"
        ),
    )
}

fn of_nodes(
    Terms { launcher, node, size, .. }: &Terms,
    came: u32,
    needed: Option<u32>,
    absent: &BTreeSet<u32>,
    verb: &str,
) -> (String, String) {
    let summary = match needed {
        Some(needed) => {
            let numbers = words::ranges(absent.iter().copied().map(Rank));
            let which = match absent.len() {
                0 => String::new(),
                1 => format!(": {node} {numbers}"),
                _ => format!(": {node}s {numbers}"),
            };
            format!(
                "{} of {launcher}'s {needed} {node}s {verb}{which}",
                needed.saturating_sub(came)
            )
        }
        None => format!(
            "{launcher} has {}, and the rest {}",
            words::count(came, node),
            verb.replace("not", "are not")
        ),
    };
    let fix = format!(
        "look at {launcher}'s log on the other {node}s, and compare their endpoints; if they were never meant to start, correct {size}"
    );
    (summary, fix)
}

fn cite_wait(model: &Model, wait: &Wait, finding: &mut Finding) {
    let lasted = words::duration(wait.lasted(model));
    let until = wait.since + wait.lasted(model);
    let described = Evidence::new(model, until, wait.host(model), None, wait.describe(model));
    let Some(socket) = wait.socket.map(|socket| &model[socket]) else {
        return finding.evidence.push(described);
    };
    let callers =
        || model.on_port(socket.host, socket.local.port()).filter(|call| call.is_inbound());
    let heard = match wait.on {
        On::Group(index) if socket.is_inbound() => {
            let group = &model.groups[index];
            finding
                .evidence
                .extend(group.arrivals.last().map(|last| Evidence::of_arrival(model, last)));
            let is_empty = |call: &&Socket| {
                call.counterpart.is_none()
                    && call.end_of_input().is_some()
                    && call.bytes.arrived == 0
            };
            if let Some(call) = callers().find(is_empty).filter(|_| group.library == Library::Nccl)
                && let Some(from) = call.remote.map(|remote| remote.ip())
            {
                finding.cite(
                    model,
                    call.opened,
                    call,
                    format!("got a connection from {from} that was empty"),
                );
                finding.confidence = Confidence::Likely;
                finding.to_confirm = Some(format!(
                    "add the capture of {from}: a proxy there may have lost the check-in"
                ));
            }
            let whose = if group.is_world(model) { "" } else { "the group's " };
            format!(
                "{whose}{}",
                words::ranks(group.arrivals.iter().filter_map(|advert| advert.rank))
            )
        }
        On::Nodes | On::StoreClients if socket.is_inbound() => {
            let places =
                callers().filter_map(|call| Some(words::place(model, model.far_place(call)?)));
            words::list(BTreeSet::from_iter(places))
        }
        _ => return finding.evidence.push(described),
    };
    finding.cite(
        model,
        until,
        socket,
        format!("had heard from {heard}, and from nobody new for {lasted}"),
    );
}

fn state_of(model: &Model, rank: ProcessRef) -> String {
    let reached_store = model[rank]
        .member
        .as_ref()
        .is_some_and(|member| member.reached != crate::model::Stage::Started);
    match model.own_ending_of(rank) {
        None if let Some(place) = calls::whereabouts(model, rank) => {
            format!("had started, and is {place}")
        }
        Some(ending) => format!("had started, and {ending}"),
        None if reached_store => "had started, and did not join this group".into(),
        None => "had started, and did not try to meet the others".into(),
    }
}
