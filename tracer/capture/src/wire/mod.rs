//! Bytes to facts. No I/O and no clock; anyone may have sent the bytes.

pub mod dns;
mod foreign;
mod gloo;
mod jax;
pub mod name_services;
pub mod nccl;
mod store;
mod stream;

use std::net::{IpAddr, SocketAddr};

use self::stream::{Short, Stream};
use crate::Message;

/// No protocol needs more than this to be told from the others.
const OPENING_BYTES: u64 = 192;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Client,
    Server,
}

impl Side {
    /// Whose bytes these are, given that this end sent or received them.
    pub fn speaker(self, sent: bool) -> Self {
        if (self == Self::Client) == sent { Self::Client } else { Self::Server }
    }
}

/// One call's worth of one side's stream. `bytes` may be only the start of `length`.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub offset: u64,
    pub length: u64,
    pub bytes: &'a [u8],
}

/// Decodes one connection as seen from one of its ends.
#[derive(Default)]
pub struct Conversation {
    client: Stream,
    server: Stream,
    phase: Phase,
    server_examined: bool,
    asked_proxy: bool,
    /// A store's polls are given out each time.
    repeats: bool,
}

enum Phase {
    /// Counts the messages already given out of an opening that is still incomplete.
    Opening(usize),
    Store(store::Session),
    /// HTTP/2, which may be a call of JAX's coordinator.
    Grpc(jax::Session),
    Done,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Opening(0)
    }
}

impl Conversation {
    pub fn with_repeats() -> Self {
        Self { repeats: true, ..Self::default() }
    }

    pub fn feed(&mut self, side: Side, chunk: Chunk) -> Vec<Message> {
        let mut messages = Vec::new();
        if side == Side::Server && !std::mem::replace(&mut self.server_examined, true) {
            messages.extend(foreign::label(chunk.bytes).filter(|_| chunk.offset == 0));
            messages.extend(foreign::proxy_status(chunk.bytes).filter(|_| self.asked_proxy));
            // A gRPC server does not wait for its client to speak.
            let may_be_jax = messages.iter().all(foreign::is_http2)
                && matches!(self.phase, Phase::Opening(_) | Phase::Grpc(_));
            if !messages.is_empty() && !may_be_jax {
                self.phase = Phase::Done;
            }
        }
        match (&self.phase, side) {
            (Phase::Grpc(_), _) => {}
            (Phase::Done, _) | (Phase::Opening(_), Side::Server) => return messages,
            (_, Side::Client) => self.client.push(chunk),
            (_, Side::Server) => self.server.push(chunk),
        }
        if let Phase::Opening(given) = self.phase {
            self.phase = self.open(given, &mut messages);
            self.asked_proxy = matches!(messages.last(), Some(Message::ProxyRequest { .. }));
        }
        if let Phase::Store(session) = &mut self.phase {
            session.advance(&mut self.client, &mut self.server, self.repeats, &mut messages);
        }
        if let Phase::Grpc(session) = &mut self.phase
            && !session.feed(side, chunk, &mut messages)
        {
            self.phase = Phase::Done;
        }
        if self.is_done() {
            (self.client, self.server) = Default::default();
        }
        messages
    }

    /// Whether further bytes can tell nothing.
    pub fn is_done(&self) -> bool {
        matches!(self.phase, Phase::Done)
    }

    fn open(&self, given: usize, messages: &mut Vec<Message>) -> Phase {
        let store = store::Session::recognise(&self.client);
        if let Ok(session) = store {
            return Phase::Store(session);
        }
        let bytes = self.client.start();
        let (found, complete) = match foreign::label(bytes).or_else(|| gloo::hello(bytes)) {
            Some(message) => {
                ([message].into_iter().chain(foreign::proxy_request(bytes)).collect(), true)
            }
            None => nccl::opening(bytes),
        };
        let (count, is_http2) = (found.len(), found.iter().any(foreign::is_http2));
        messages.extend(found.into_iter().skip(given));
        let hopeless = self.client.end() >= OPENING_BYTES && !matches!(store, Err(Short::NotYet));
        match complete || hopeless {
            _ if is_http2 => Phase::Grpc(jax::Session::default()),
            true => Phase::Done,
            false => Phase::Opening(count),
        }
    }
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// A `sockaddr_in` or `sockaddr_in6`, with a v4-mapped address turned into IPv4.
pub fn sockaddr(bytes: &[u8]) -> Option<SocketAddr> {
    let [family, 0, high, low] = *bytes.first_chunk()? else { return None };
    let ip = match i32::from(family) {
        libc::AF_INET => IpAddr::from(*bytes[4..].first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*bytes.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip.to_canonical(), u16::from_be_bytes([high, low])))
}

/// With a v4-mapped address turned into IPv4.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// The reverse of [`sockaddr`], in the 28 bytes that either family fits.
pub fn sockaddr_bytes(address: SocketAddr) -> [u8; 28] {
    let mut bytes = [0; 28];
    bytes[0] = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
    bytes[2..4].copy_from_slice(&address.port().to_be_bytes());
    match address.ip() {
        IpAddr::V4(ip) => bytes[4..8].copy_from_slice(&ip.octets()),
        IpAddr::V6(ip) => bytes[8..24].copy_from_slice(&ip.octets()),
    }
    bytes
}

/// An address that a listener could have, at `offset`.
fn listener_at(bytes: &[u8], offset: usize) -> Option<SocketAddr> {
    sockaddr(bytes.get(offset..)?).filter(|address| address.port() != 0)
}

#[cfg(test)]
mod tests;
