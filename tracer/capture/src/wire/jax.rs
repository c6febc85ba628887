//! JAX's coordination service, over gRPC.
//!
//! gRPC sends a call in dozens of small pieces, of which the kernel reports the first few, so the
//! stream cannot be framed. Each fact lies whole in one piece, and is searched for there.

use std::io::Read;

use flate2::read::GzDecoder;
use memchr::memmem;

use super::{Chunk, Side, gloo};
use crate::{Message, Rank};

/// A method's path is spelt out the first time that it is called.
const SERVICE: &[u8] = b".CoordinationService/";
/// A client names its first method within so many bytes.
const FIRST_CALL_BYTES: u64 = 512;
/// The start of the key of a Gloo address, which goes on with the group's devices and the rank.
const GLOO_KEY: &[u8] = b"cpu:gloo/";
const TOPOLOGY_KEY: &[u8] = b":local_topology/";
const GZIP: &[u8] = b"\x1f\x8b\x08\0\0\0\0\0";
/// A Gloo address ends in 8 bytes for each rank, of which only the number is needed.
const MOST_INFLATED: u64 = 4096;

#[derive(Default)]
pub struct Session {
    has_registered: bool,
    is_numbered: bool,
    has_joined: bool,
}

impl Session {
    /// Returns whether more may follow.
    pub fn feed(&mut self, side: Side, chunk: Chunk, out: &mut Vec<Message>) -> bool {
        if side == Side::Server {
            out.extend(addresses(chunk.bytes, false).filter(|_| self.has_joined));
            return true;
        }
        for call in after(chunk.bytes, SERVICE) {
            if call.starts_with(b"RegisterTask") && !self.has_registered {
                self.has_registered = true;
                out.push(Message::JaxRegister);
                self.number(task_in_registration(call), out);
            }
            if !call.starts_with(b"RegisterTask") && self.has_registered && !self.has_joined {
                self.has_joined = true;
                out.push(Message::JaxJoined);
            }
        }
        if !self.has_joined {
            return self.has_registered || chunk.offset < FIRST_CALL_BYTES;
        }
        let inflated = memmem::find_iter(chunk.bytes, GZIP).take(4).map(|start| {
            let mut plain = Vec::new();
            // A message that is cut short still gives its start.
            let _ =
                GzDecoder::new(&chunk.bytes[start..]).take(MOST_INFLATED).read_to_end(&mut plain);
            plain
        });
        for bytes in inflated.chain([chunk.bytes.to_vec()]) {
            out.extend(addresses(&bytes, true));
            self.number(task_in_topology(&bytes), out);
        }
        true
    }

    fn number(&mut self, id: Option<Rank>, out: &mut Vec<Message>) {
        if let Some(id) = id.filter(|_| !self.is_numbered) {
            self.is_numbered = true;
            out.push(Message::JaxProcess { id });
        }
    }
}

fn after<'a>(bytes: &'a [u8], sign: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    memmem::find_iter(bytes, sign).map(move |start| &bytes[start + sign.len()..])
}

/// A protobuf varint, and what follows it.
fn varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (digits, rest) = bytes.split_at(bytes.iter().take(5).position(|byte| *byte < 0x80)? + 1);
    Some((digits.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f)), rest))
}

/// The request is an 8-byte incarnation and then the task, which protobuf leaves out if it is 0.
fn task_in_registration(call: &[u8]) -> Option<Rank> {
    // The flags and stream of a first call's DATA frame, and the start of gRPC's header.
    let (length, request) = after(call, b"\x01\0\0\0\x01\0\0\0\0").next()?.split_first()?;
    let task = request.get(..usize::from(*length))?.strip_prefix(b"\x19")?.get(8..)?;
    let id = match task {
        [] => 0,
        [0x28, id @ ..] => varint(id)?.0,
        // Earlier releases name the job too.
        _ => match after(task, b"jax_worker").next()? {
            [0x10, id @ ..] => varint(id)?.0,
            _ => 0,
        },
    };
    id.try_into().ok().map(Rank)
}

/// The key that holds `sign`, and the length and start of its value.
fn entries<'a>(bytes: &'a [u8], sign: &'a [u8]) -> impl Iterator<Item = (&'a str, u64, &'a [u8])> {
    memmem::find_iter(bytes, sign).filter_map(|start| {
        let end = start + bytes[start..].iter().position(|byte| !byte.is_ascii_graphic())?;
        let (length, value) = varint(bytes[end..].strip_prefix(b"\x12")?)?;
        let known = &value[..value.len().min(length as usize)];
        Some((str::from_utf8(&bytes[start..end]).ok()?, length, known))
    })
}

/// Each process stores its own devices. Only process 0 asks for the others', and gives no value.
fn task_in_topology(bytes: &[u8]) -> Option<Rank> {
    entries(bytes, TOPOLOGY_KEY).next()?.0.rsplit('/').next()?.parse().ok().map(Rank)
}

fn addresses(bytes: &[u8], stored: bool) -> impl Iterator<Item = Message> {
    entries(bytes, GLOO_KEY).filter_map(move |(key, length, known)| {
        let value = gloo::published(known, length)?;
        Some(Message::StoreValue { key: key.into(), stored, value })
    })
}
