//! For `loopback-advertised`: the fault as refused connections alone show it.

use super::loopback_advertised::Case;
use super::loopback_adverts::victims;
use crate::durations::{LONGEST_APART, RECOVERY};
use crate::model::{Library, Model, Moment, Place, Socket};
use crate::rules::Confidence;
use ranksnoop_capture::{Direction, Errno, Message};

/// For an unknown version, or an NCCL id passed by file or MPI.
pub(super) fn case<'a>(model: &'a Model, dial: &'a Socket) -> Option<(Option<Library>, Case<'a>)> {
    let (address, owner) = (dial.target()?, dial.owner?);
    let (at, _) = dial.dial_error().filter(|(_, errno)| *errno == Errno::REFUSED)?;

    if model.on_port(dial.host, address.port()).any(|socket| socket.bound.is_some()) {
        return None;
    }
    let awaits_check_ins = |listener: &Socket| {
        let mut check_ins = model
            .on_port(listener.host, address.port())
            .flat_map(|socket| socket.messages(Direction::Received));
        check_ins
            .any(|(_, message)| matches!(message, Message::NcclCheckIn { world_size: 2.., .. }))
            && listener.owner.is_some_and(|owner| !model[owner].is_connected())
    };
    let waits_undecoded = |listener: &Socket| {
        listener
            .owner
            .map(|owner| &model[owner])
            .is_some_and(|owner| owner.undecoded && owner.member.is_some() && !owner.is_connected())
    };
    // An NCCL rank opens two listeners and at once dials the root.
    let just_opened = |socket: &&Socket| {
        socket.listens_like_nccl() && socket.opened <= at && at.since(socket.opened) < RECOVERY
    };
    let own: Vec<_> = model.sockets_of(owner).filter(just_opened).collect();
    let checking_in = own.len() >= 2 && own.iter().all(|socket| !socket.local.ip().is_loopback());
    let meant = |listener: &&Socket| {
        // Ports coincide often enough in a cluster, so something more must tie the two together.
        let related = model.job_of_socket(listener) == model.job_of(owner)
            || own.len() >= 2 && awaits_check_ins(listener)
            || waits_undecoded(listener) && model[owner].nccl().is_some();
        let open = listener.opened <= at + LONGEST_APART
            && listener.closed.is_none_or(|closed| closed + LONGEST_APART >= at);
        related
            && open
            && listener.local == address
            && model.job_of_socket(listener).is_some()
            && (listener.any_port || awaits_check_ins(listener) || waits_undecoded(listener))
    };
    let listener = model.host_refs().flat_map(|host| model.listeners_at(host, address)).find(meant);
    let may_hide_a_listener = model[dial.host].has_gap(Moment::LONG_AGO, at);
    let (library, harm) = match listener {
        Some(listener) => (
            (listener.listens_like_nccl()
                || listener.owner.is_some_and(|owner| {
                    model[owner].undecoded
                        && model[owner].nccl().is_some()
                        && !model[owner].has_gloo_thread()
                }))
            .then_some(Library::Nccl),
            Confidence::proven_if(listener.any_port && !may_hide_a_listener),
        ),
        None if checking_in
            && model[dial.host].is_ephemeral(address.port())
            && model[owner].setting("NCCL_COMM_ID").is_none()
            && !may_hide_a_listener =>
        {
            (Some(Library::Nccl), Confidence::Likely)
        }
        None => return None,
    };
    let origin = listener.map(|listener| Place::Host(listener.host));
    let victims = victims(model, address, origin, |other| model.job_of_socket(other).is_some());
    let (at, publisher) = listener.map_or((at, None), |listener| (listener.opened, listener.owner));
    let harm = Some(harm).filter(|_| !model[owner].succeeded())?;
    Some((
        library,
        Case {
            address,
            at,
            origin,
            publisher,
            advert: None,
            seen_at: dial.host,
            victims,
            harm: Some(harm),
            grounds: None,
        },
    ))
}
