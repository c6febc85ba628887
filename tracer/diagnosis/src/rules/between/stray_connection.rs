use std::collections::HashSet;

use crate::durations::{AT_ONCE, RECOVERY};
use crate::model::{JobRef, Model, Moment, Place, Protocol, Socket};
use crate::rules::words::{self, count};
use crate::rules::{Confidence, Finding, Severity, by_job};
use ranksnoop_capture::{Direction, Message, Status};

rule! {
    /// A scanner or a health check connected to one of the job's listeners.
    ///
    /// The store and recent NCCL shrug that off. Up to 2.26 an empty connection ends NCCL's root, and in
    /// any release a silent one holds it up, since it serves one caller at a time.
    ///
    /// **You may see** `Connection closed by remote peer`, `wrong magic`, or a hang.
    ///
    /// **How it is found.** A caller says nothing in the job's protocols, and is known not to be the
    /// job's: it speaks another protocol, its process is seen, or every rank is accounted for. It is an
    /// error if NCCL's listener then closed, crashed or left real callers waiting, and otherwise a note.
    ///
    /// **Fix.** Keep the scanner off the job's hosts while it starts, or off the ephemeral ports.
    StrayConnection
}

struct Stray<'a> {
    socket: &'a Socket,
    listener: &'a Socket,
    /// When it did harm, and what the listener's owner then did.
    harm: Option<(Moment, String)>,
}

fn check(model: &Model) -> Vec<Finding> {
    let speaks = |socket: &Socket| {
        socket.messages(Direction::Received).any(|(_, message)| {
            !matches!(message, Message::Foreign { .. } | Message::ProxyRequest { .. })
        })
    };
    let candidates: Vec<_> = model
        .sockets
        .iter()
        .filter(|socket| {
            socket.is_inbound() && !speaks(socket) && socket.peer == socket.counterpart
        })
        .collect();
    let candidates = candidates.into_iter().filter(|socket| {
        socket
            .peer
            .is_none_or(|peer| model.job_of_socket(&model[peer]).is_none() && !model[peer].relays)
    });
    let mut in_use: HashSet<_> = model
        .sockets
        .iter()
        .filter(|socket| socket.protocol.is_training())
        .filter_map(|socket| socket.listener)
        .collect();
    let published = model
        .adverts
        .iter()
        .filter_map(|advert| Some((model[advert.publisher?].host, advert.address)));
    in_use.extend(
        published
            .flat_map(|(host, address)| model.listeners_at(host, address))
            .map(|listener| listener.key),
    );
    let strays = candidates.filter_map(|socket| {
        let (listener, job) = (&model[socket.listener?], model.job_of_socket(socket)?);
        let owner = Some(&model[listener.owner?]).filter(|owner| !owner.undecoded)?;
        let of_nccl = listener.listens_like_nccl()
            && owner.nccl().is_some()
            && listener.local.port() != owner.ras_port();
        let for_training = in_use.contains(&listener.key) || of_nccl;
        (for_training && is_stranger(model, job, socket))
            .then(|| (job, Stray { socket, listener, harm: harm(model, job, socket, listener) }))
    });
    by_job(strays).filter_map(|(job, strays)| finding(model, job, &strays)).collect()
}

fn is_stranger(model: &Model, job: JobRef, socket: &Socket) -> bool {
    if matches!(socket.protocol, Protocol::Foreign(_)) {
        return true;
    }
    // A rank's first bytes may be on their way.
    if socket.end_of_input().is_none()
        && model[socket.host].watched_until.since(socket.opened) < RECOVERY
        || model[socket.host].retired_until >= Some(socket.opened)
        || model[socket.host].has_gap(Moment::LONG_AGO, socket.closed.unwrap_or(Moment::NEVER))
    {
        return false;
    }
    if let Some(caller) = socket.peer.and_then(|peer| model[peer].owner) {
        // An agent without a wrapper tries the store's port with an empty connection, and a relay may have been emptied.
        let is_server = model.sockets_of(caller).any(|other| other.is_inbound());
        return !is_server
            && !model[caller].is_agent
            && !model.sockets_of(caller).any(|other| {
                other.protocol.is_training()
                    && other.peer.is_some_and(|peer| !model[peer].messages.is_empty())
            });
    }
    let all_captured = model
        .world_size(job)
        .is_some_and(|size| model[job].ranks.len().max(model[job].launches.len()) >= size as usize);
    let of_job =
        |place| model[job].launches.iter().any(|launch| Place::Host(model[*launch].host) == place);
    all_captured && !model.far_place(socket).is_some_and(of_job)
}

fn harm(
    model: &Model,
    job: JobRef,
    socket: &Socket,
    listener: &Socket,
) -> Option<(Moment, String)> {
    let (owner, accepted) = (
        &model[listener.owner?],
        socket.accepted.filter(|_| listener.listens_like_nccl() && !model.succeeded(job))?,
    );
    let felt = socket
        .messages
        .first()
        .map(|(at, ..)| *at)
        .or(socket.end_of_input())
        .map(|at| at.max(accepted));
    let follows = |at: &Moment| felt.is_some_and(|felt| *at >= felt && at.since(felt) < AT_ONCE);
    if let Some((at, status)) = owner
        .exit
        .filter(|(at, status)| *status == Status::Signal(libc::SIGSEGV as u8) && follows(at))
    {
        return Some((at, status.to_string()));
    }
    let callers = || {
        model
            .on_port(listener.host, listener.local.port())
            .filter(|other| other.listener == Some(listener.key) && other.key != socket.key)
    };
    let check_ins: Vec<_> = callers()
        .flat_map(|other| other.messages(Direction::Received))
        .filter_map(|(_, message)| match message {
            Message::NcclCheckIn { world_size, .. } => Some(*world_size),
            _ => None,
        })
        .collect();
    if model.started_up(job)
        || check_ins.first().is_some_and(|size| check_ins.len() >= *size as usize)
    {
        return None;
    }
    let served_since = callers().any(|other| other.accepted > Some(accepted));
    match listener.closed.filter(follows) {
        _ if served_since => None,
        Some(at) => (model.last_seen(listener.owner?).since(at) >= AT_ONCE).then(|| {
            (at, format!("closed its listener on {}, with ranks still to come", listener.local))
        }),
        None => {
            let waiting = callers()
                .filter(|other| other.accepted.is_none())
                .map(|other| other.opened)
                .min()?;
            let until = socket.end_of_input().unwrap_or(model.last_seen(listener.owner?));
            (until.since(waiting) >= RECOVERY).then(|| {
                (
                    until,
                    format!(
                        "has waited for it to speak, and left other callers waiting for {}",
                        words::duration(until.since(waiting))
                    ),
                )
            })
        }
    }
}

fn finding(model: &Model, job: JobRef, strays: &[Stray]) -> Option<Finding> {
    let Stray { socket, listener, harm } =
        strays.iter().min_by_key(|stray| (stray.harm.is_none(), stray.socket.opened))?;
    let process = socket.peer.and_then(|peer| model[peer].owner);
    let (from, whose) =
        (socket.remote?.ip(), if listener.listens_like_nccl() { "NCCL's" } else { "the job's" });
    let caller = process.map_or(from.to_string(), |process| words::who(model, Some(process)));
    let (severity, result) = if harm.is_some() {
        (Severity::Error, "and stopped the start-up")
    } else {
        (Severity::Note, "and no harm was seen")
    };
    let mut finding = Finding::new(
        model,
        job,
        socket.opened,
        severity,
        format!(
            "{caller}, which is no rank, connected to {whose} port {} {result}",
            listener.local.port()
        ),
    );
    let said = match (&socket.protocol, socket.bytes.arrived) {
        (Protocol::Foreign(protocol), _) => format!("that spoke {}", protocol.to_uppercase()),
        (_, 0) if socket.end_of_input().is_some() => "that closed without a byte".into(),
        (_, 0) => "that stayed silent".into(),
        (_, bytes) => format!("with {} in no known protocol", count(bytes, "byte")),
    };
    finding.cite(
        model,
        socket.opened,
        socket,
        format!("got a connection from {} {said}", socket.remote?),
    );
    harm.iter().for_each(|(at, action)| finding.cite(model, *at, listener, action));
    finding.confidence =
        Confidence::proven_if(process.is_some() || matches!(socket.protocol, Protocol::Foreign(_)));
    finding.consequences.extend(
        (strays.len() > 1)
            .then(|| format!("{} came in all", count(strays.len(), "such connection"))),
    );
    finding.hosts = vec![words::place(model, model.far_place(socket)?)];
    finding.fix = match harm {
        Some(_) => format!("keep {caller} from connecting to the ephemeral ports of {}. NCCL survives an empty connection from 2.27 on, though not a silent one", model[listener.host].name),
        None => "none is needed if the job works. NCCL up to 2.26 would not survive the same on its root's port".into(),
    };
    Some(finding)
}
