//! PaddlePaddle's launcher. Its nodes meet at a web server on the master before any rank starts.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use ranksnoop_capture::Framework;

use crate::model::{JobRef, Model, ProcessRef, Refusal, Socket};
use crate::waits::{Holder, On, Wait};

/// The master's launcher serves its port only if a call to it is refused. It takes any other server
/// there for a launcher that is not ready, and calls again for ever.
pub(super) fn recognise_taken_port(model: &mut Model) {
    let has_started_ranks = HashSet::<_>::from_iter(
        model
            .processes
            .iter()
            .filter(|one| one.facts.variable("PADDLE_TRAINER_ID").is_some())
            .map(|one| one.launch),
    );
    for key in model.process_refs() {
        let process = &model[key];
        let is_launcher = |key: ProcessRef| model[key].facts.launcher() == Some(Framework::Paddle);
        let meets_stranger = |dial: &&Socket| {
            let reached = dial.counterpart.map(|other| &model[other]);
            dial.target().is_some_and(|target| process.is_told_to_meet_at(target.port()))
                && reached.is_some_and(|other| {
                    other.host == dial.host && !other.owner.is_some_and(is_launcher)
                })
        };
        let is_idle = is_launcher(key)
            && !has_started_ranks.contains(&process.launch)
            && !model.sockets_of(key).any(|socket| socket.listening.is_some());
        let check = model.sockets_of(key).find(|dial| is_idle && meets_stranger(dial));
        if let Some((socket, at, Some(address))) =
            check.map(|one| (one.key, one.opened, one.target()))
        {
            model[socket].refusal = Some(Refusal::by_calling(at, address));
        }
    }
}

pub(super) fn wait_for_nodes(model: &Model, job: JobRef, key: ProcessRef) -> Option<Wait> {
    let head = Some(&model[key]).filter(|head| head.facts.launcher() == Some(Framework::Paddle))?;
    let (_, port) = head.facts.meeting_place()?;
    let needed = head.facts.flags.get("nnodes")?.split(':').next()?.parse().ok()?;
    // Each poll is a connection of its own, so nodes are told apart by their addresses.
    let mut firsts = BTreeMap::new();
    for call in model.sockets_of(key).filter(|call| call.is_inbound() && call.local.port() == port)
    {
        firsts.entry(call.remote?.ip()).or_insert(call);
    }
    let (last, came) = (firsts.values().max_by_key(|call| call.opened)?, firsts.len() as u32);
    let has_started = model[job]
        .processes
        .iter()
        .any(|one| model[*one].facts.launcher_rank().is_some() && !model[*one].is_agent);
    (came < needed && !has_started && !model[head.host].has_gap_since(head.started)).then(|| Wait {
        job,
        on: On::Nodes,
        waiters: vec![key],
        socket: Some(last.key),
        since: last.opened,
        holder: Holder::Nodes { came, needed: Some(needed), absent: BTreeSet::new() },
    })
}
