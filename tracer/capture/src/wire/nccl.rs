//! NCCL: the hello, the check-in and the unique id.
//!
//! Each rank sends its check-in to the root, is called back with the next rank's ring address, and
//! dials that. From 2.23 a root answers once the rank's successor has checked in, so an answer does
//! not mean that all have come.

use std::net::SocketAddr;

use sha2::{Digest, Sha256};

use super::{listener_at, sockaddr_bytes, u32_at, u64_at};
use crate::{Message, NcclChannel, Rank, Rendezvous, RootShare};

/// What NCCL passes to every `listen`, in every release.
pub const BACKLOG: u32 = 16384;
const HELLO_BYTES: usize = 12;
const ADDRESS_BYTES: usize = 28;
const TRANSPORT_MAGIC: u64 = 0x564a_b9f2_fc4b_9d6c;
/// What every communicator uses under `NCCL_COMM_ID`, from 2.22.
const FIXED_MAGIC: u64 = 0x0280_0280_0280_0280;
/// A check-in's length, and the offsets of its reply and ring addresses.
const CHECK_INS: &[(u32, usize, usize)] =
    &[(64, 8, 36), (136, 8, 72), (172, 16, 44), (176, 20, 48)];

/// The messages in a client's first bytes, and whether no more can follow.
pub fn opening(bytes: &[u8]) -> (Vec<Message>, bool) {
    // Up to 2.15 there is no hello.
    if let Some(message) = frame(bytes, false) {
        return (vec![message], true);
    }
    match hello(bytes) {
        Some(hello @ Message::NcclHello { channel: NcclChannel::Bootstrap, .. }) => {
            let frame = frame(&bytes[HELLO_BYTES..], true);
            let complete = frame.is_some();
            ([hello].into_iter().chain(frame).collect(), complete)
        }
        Some(hello) => (vec![hello], true),
        None => (Vec::new(), false),
    }
}

/// A random magic number and a small type. That is a weak shape, so the model believes it only
/// of a process that shows other signs of NCCL.
fn hello(bytes: &[u8]) -> Option<Message> {
    let magic = u64_at(bytes, 0)?;
    let channel = match u32_at(bytes, 8)? {
        1 => NcclChannel::Bootstrap,
        2 => NcclChannel::Proxy,
        3 => NcclChannel::Data,
        4 => NcclChannel::InfinibandSetup,
        5 => NcclChannel::Ras,
        _ => return None,
    };
    // Small integers in a row, as in a check-in with no hello, are not a random number.
    if bytes[..8].iter().filter(|byte| **byte == 0).count() > 3 {
        return None;
    }
    // The magic admits its holder to the communicator, so only a hash is kept.
    let communicator = u32_at(&Sha256::digest(&bytes[..8]), 0)
        .filter(|_| magic != TRANSPORT_MAGIC && magic != FIXED_MAGIC);
    Some(Message::NcclHello { channel, communicator })
}

/// The first frame of a bootstrap connection: a length, then that many bytes.
fn frame(bytes: &[u8], after_hello: bool) -> Option<Message> {
    frame_body(u32_at(bytes, 0)?, &bytes[4..], after_hello)
}

pub fn frame_body(length: u32, body: &[u8], after_hello: bool) -> Option<Message> {
    if let Some(&(_, reply, ring)) = CHECK_INS.iter().find(|layout| layout.0 == length) {
        let (rank, world_size) = (u32_at(body, 0)?, u32_at(body, 4)?);
        body.get(..ring + ADDRESS_BYTES).filter(|_| rank < world_size && world_size < 1 << 24)?;
        let reply = listener_at(body, reply)?;
        // With NCCL_OOB_NET_ENABLE the ring field is a plugin's handle, not an address.
        let ring = listener_at(body, ring).or(after_hello.then_some(reply))?;
        let share = RootShare { index: u32_at(body, 8)?, count: u32_at(body, 12)? };
        let several_roots = length >= 172 && share.count > 1;
        return Some(Message::NcclCheckIn {
            rank: Rank(rank),
            world_size,
            reply,
            ring,
            several_roots,
            share: several_roots.then_some(share),
        });
    }
    let fits = length as usize == ADDRESS_BYTES || (after_hello && length as usize > ADDRESS_BYTES);
    let address = listener_at(body.get(..ADDRESS_BYTES).filter(|_| fits)?, 0)?;
    Some(Message::NcclAddress { address })
}

/// The root's address in a 128-byte unique id: after a magic number, or first up to 2.15.
pub fn unique_id(key: &str, known: &[u8], length: u64) -> Option<Rendezvous> {
    // From 2.18 to 2.22 the rest is not zeroed, and only PyTorch's key shows that this is an id.
    let padded = length == 128
        && (key.contains("/cuda//") || known.get(64..128)?.iter().all(|byte| *byte == 0));
    Some(Rendezvous::NcclRoot { address: root_of(known).filter(|_| padded)? })
}

/// The same, in bytes that are known to be an id.
pub fn root_of(id: &[u8]) -> Option<SocketAddr> {
    listener_at(id, 8).or_else(|| listener_at(id, 0))
}

/// How one release of NCCL speaks within one communicator. It is for imitating a rank.
#[derive(Clone, Copy)]
pub struct Dialect {
    /// As `ncclGetVersion` gives it: 22105 for 2.21.5.
    version: u32,
    /// `None` up to 2.15.
    magic: Option<[u8; 8]>,
}

impl Dialect {
    pub fn new(version: u32, magic: u64) -> Self {
        Self { version, magic: Some(magic.to_le_bytes()) }
    }

    /// The dialect and the root of a unique id.
    pub fn of_id(version: u32, id: &[u8]) -> Option<(Self, SocketAddr)> {
        let magic = id.first_chunk().copied().filter(|_| version >= 21600);
        Some((Self { version, magic }, listener_at(id, magic.map_or(0, |magic| magic.len()))?))
    }

    pub fn id(self, root: SocketAddr) -> [u8; 128] {
        let mut id = [0; 128];
        let fields = self.magic.into_iter().flatten().chain(sockaddr_bytes(root));
        id.iter_mut().zip(fields).for_each(|(slot, byte)| *slot = byte);
        id
    }

    /// The sends of a bootstrap connection's hello.
    pub fn hello(self) -> Vec<Vec<u8>> {
        self.magic
            .into_iter()
            .flat_map(|magic| [magic.to_vec(), 1u32.to_le_bytes().to_vec()])
            .collect()
    }

    /// The sends that open a bootstrap connection whose first message is `frame`.
    pub fn opening(self, frame: &[u8]) -> Vec<Vec<u8>> {
        [self.hello(), vec![(frame.len() as u32).to_le_bytes().into(), frame.into()]].concat()
    }

    pub fn check_in(
        self,
        rank: u32,
        world_size: u32,
        reply: SocketAddr,
        ring: SocketAddr,
    ) -> Vec<u8> {
        let (length, reply_at, ring_at) = CHECK_INS[match self.version {
            ..20800 => 1,
            20800..22300 => 0,
            22300..22900 => 2,
            _ => 3,
        }];
        // From 2.23 there may be several roots; this is root 0 of 1.
        let mut frame = [rank, world_size, 0, 1].map(u32::to_le_bytes).concat();
        frame.resize(length as usize, 0);
        for (at, address) in [(reply_at, reply), (ring_at, ring)] {
            frame[at..at + ADDRESS_BYTES].copy_from_slice(&sockaddr_bytes(address));
        }
        frame
    }
}
