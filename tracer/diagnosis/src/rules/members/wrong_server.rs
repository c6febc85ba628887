use std::collections::HashSet;

use crate::model::{Model, Protocol, Socket};
use crate::rules::{Confidence, Evidence, Finding, Severity, patience, words};
use ranksnoop_capture::{Direction, Message};

rule! {
    /// Something other than the job's store answers on the master's port, or nothing answers at all.
    ///
    /// A rank that reaches a silent stranger waits for ever: its timeout does not cover that wait.
    ///
    /// **You may see** a hang with no output, or `Ping failed, invalid value returned from server`.
    ///
    /// **How it is found.** A store client's first request is answered in another protocol, which is
    /// `proven`, or is received and never answered, which is `likely` and only a note while the job
    /// still runs, unless it was attached to. An earlier job's store answers correctly, and is
    /// `likely` when it has counted more clients than this job has ranks.
    ///
    /// **Fix.** Give the job another port, or correct the master's address.
    WrongServer
}

fn check(model: &Model) -> Vec<Finding> {
    let clients = || {
        model
            .sockets
            .iter()
            .filter(|socket| socket.protocol == Protocol::Store && socket.dialled.is_some())
    };
    let answered = |client: &&Socket| client.has_store_reply(Direction::Received);
    let mut settled: HashSet<_> = clients().filter(answered).filter_map(Socket::target).collect();
    let stale = clients()
        .filter_map(|client| Some((model.job_of_socket(client)?, old_store(model, client)?)));
    let mut findings: Vec<_> = crate::rules::by_job(stale)
        .filter_map(|(_, findings)| findings.into_iter().next())
        .collect();
    for (client, target) in clients().filter_map(|client| Some((client, client.target()?))) {
        if let Some(finding) =
            (!settled.contains(&target)).then(|| finding(model, client)).flatten()
        {
            settled.insert(target);
            findings.push(finding);
        }
    }
    findings
}

fn finding(model: &Model, client: &Socket) -> Option<Finding> {
    let (job, target) = (model.job_of_socket(client)?, client.target()?);
    let (asked, greeted_earlier) = client.greeted_store()?;
    let server = client.counterpart.map(|server| &model[server]);
    let foreign = client.messages(Direction::Received).find_map(|(_, message)| match message {
        Message::Foreign { protocol } => Some(protocol),
        _ => None,
    });
    let silent = client.bytes.arrived == 0
        && client.bytes.acked > 0
        && client.end_of_input().is_none()
        && client.peer == client.counterpart;
    let (severity, outcome) = match foreign {
        Some(protocol) => (Severity::Error, format!("answers in {}", protocol.to_uppercase())),
        None if silent && !server.is_some_and(|server| is_own_store(model, client, server)) => {
            let severity = patience::severity(model, client.owner?, asked)?;
            // Whoever attaches has already decided that the job hangs, and a store answers at once.
            (
                if greeted_earlier { Severity::Error } else { severity },
                "takes the store's greeting and does not answer".into(),
            )
        }
        None => return None,
    };
    let mut finding = Finding::new(
        model,
        job,
        asked,
        severity,
        format!("{} on {target} {outcome}", stranger(model, client)),
    );
    finding.confidence = Confidence::proven_if(foreign.is_some());
    finding.passing = true;
    finding.evidence.push(Evidence::by_owner(
        model,
        asked,
        client,
        format!("greeted {target} as a store, which {outcome}"),
    ));
    advise(model, client, finding)
}

/// Every client adds one to a counter, which a store that outlived its job still has.
fn old_store(model: &Model, client: &Socket) -> Option<Finding> {
    let (key, job, target) = (client.owner?, model.job_of_socket(client)?, client.target()?);
    let (at, count) = client.store_arrival()?;
    let world_size =
        model[key].member.as_ref()?.world_size.filter(|size| count > u64::from(*size))?;
    // torchrun's agent keeps its store across restarts, and a process may come to it again.
    // Only its variables show that a rank is not an agent's.
    let again = model[key].attempt().is_some()
        || model[key].facts.environment.is_none()
        || model.sockets_of(key).any(|other| {
            other.opened < client.opened && other.has_store_reply(Direction::Received)
        });
    let own = client.counterpart.is_some_and(|server| is_own_store(model, client, &model[server]));
    // The old job's Gloo listener may still take a call, and then never says anything.
    let peers = || {
        model
            .sockets_of(key)
            .filter(|socket| socket.protocol.is_training() && socket.protocol != Protocol::Store)
    };
    let ignored = peers().all(|socket| socket.bytes.arrived == 0)
        && peers().any(crate::adapters::gloo::has_sent_more_than_hello);
    if again || own || model[key].is_connected() && !ignored || model[key].succeeded() {
        return None;
    }
    let summary = format!("{} on {target} is the store of another job", stranger(model, client));
    let mut finding = Finding::new(model, job, at, patience::severity(model, key, at)?, summary);
    (finding.confidence, finding.passing) = (Confidence::Likely, true);
    finding.cite(
        model,
        at,
        client,
        format!("was counted as client number {count}, in a job of {world_size} ranks"),
    );
    finding.cause = Some("an earlier run still holds the port, or more processes were started than the world size says".into());
    advise(model, client, finding)
}

/// The job's own store may be slow. A whole cgroup, though, can hold any program.
fn is_own_store(model: &Model, client: &Socket, server: &Socket) -> bool {
    let libraries = server
        .owner
        .filter(|owner| model[*owner].undecoded)
        .and_then(|owner| model[owner].facts.libraries.as_ref());
    model.job_of_socket(server) == model.job_of_socket(client)
        && libraries.is_none_or(|libraries| libraries.torch)
}

fn stranger(model: &Model, client: &Socket) -> String {
    let owner = client.counterpart.and_then(|server| model[server].owner);
    owner.map_or("the server".into(), |owner| words::who(model, Some(owner)))
}

fn advise(model: &Model, client: &Socket, mut finding: Finding) -> Option<Finding> {
    let host = words::place(model, model.far_place(client)?);
    finding.fix = format!(
        "give the job another port, or correct the master's address. `sudo ss -ltnp 'sport = :{}'` on {host} shows what listens there",
        client.target()?.port()
    );
    finding.hosts = vec![host];
    Some(finding)
}
