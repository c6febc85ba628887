//! Gloo: the address that a rank puts in the store, and a pair's first bytes.

use super::{listener_at, u64_at};
use crate::{Message, Rendezvous};

/// A `sockaddr_storage` and a sequence number.
const ADDRESS_BYTES: u64 = 136;
const HEADER_BYTES: u64 = 48;
const LAST_OPCODE: u64 = 3;

/// There is no magic number: a dialler sends a small integer, then a header of six u64.
pub fn hello(bytes: &[u8]) -> Option<Message> {
    let (sequence, total, opcode) = (u64_at(bytes, 0)?, u64_at(bytes, 8)?, u64_at(bytes, 16)?);
    let length = u64_at(bytes, 40)?;
    let adds_up = total == HEADER_BYTES || Some(total) == length.checked_add(HEADER_BYTES);
    (sequence < 1 << 24 && opcode <= LAST_OPCODE && adds_up).then_some(Message::GlooHello)
}

/// Decodes the value of a rank's key, of which `known` is the start.
///
/// The padding of the address is uninitialised memory of the rank, so only fields are taken.
pub fn published(known: &[u8], length: u64) -> Option<Rendezvous> {
    let with_hostname = || {
        let name_length = u64_at(known, 0).filter(|length| *length <= 255)? as usize;
        let hostname = str::from_utf8(known.get(8..8 + name_length)?).ok()?;
        u64_at(known, 8 + name_length).filter(|size| *size == ADDRESS_BYTES)?;
        // One sequence number per rank follows, unless the group connects lazily.
        let ranks = length.checked_sub(16 + name_length as u64 + ADDRESS_BYTES)? / 8;
        Some(Rendezvous::Gloo {
            address: listener_at(known, 16 + name_length)?,
            hostname: Some(hostname.into()),
            world_size: u32::try_from(ranks).ok().filter(|ranks| *ranks > 0),
        })
    };
    // Up to PyTorch 2.1: one bare address per peer.
    let bare = || {
        let address = listener_at(known, 0).filter(|_| length.is_multiple_of(ADDRESS_BYTES))?;
        let world_size = u32::try_from(length / ADDRESS_BYTES + 1).ok();
        Some(Rendezvous::Gloo { address, hostname: None, world_size })
    };
    with_hostname().or_else(bare)
}
