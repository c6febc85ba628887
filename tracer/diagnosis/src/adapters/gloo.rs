//! Gloo: who dials whom, and its choice of interface.

use std::net::{IpAddr, SocketAddr};

use crate::model::{Library, Model, Process, ProcessRef, Socket};

/// A dialler's sequence number.
const HELLO_BYTES: u64 = 8;

impl Process {
    /// Recent releases of Gloo name their threads.
    pub fn has_gloo_thread(&self) -> bool {
        self.threads.iter().any(|threads| threads.name.contains("gloo"))
    }
}

/// Before PyTorch 2.0 Gloo listens apart for each peer, and no greeting opens a connection.
pub(super) fn recognise_listeners_of_pairs(model: &mut Model) {
    for key in model.socket_refs() {
        let socket = &model[key];
        let is_early = |owner: ProcessRef| {
            model[owner].torch_version().is_some_and(|version| version.starts_with("1."))
        };
        if socket.backlog == Some(1) && socket.any_port && socket.owner.is_some_and(is_early) {
            model[key].serves = Some(Library::Gloo);
        }
    }
}

/// Gloo compares addresses as bytes, then ports as they lie in memory. The greater one dials.
pub fn dialling_order(address: SocketAddr) -> (IpAddr, u16) {
    (address.ip(), address.port().swap_bytes())
}

pub fn has_sent_more_than_hello(socket: &Socket) -> bool {
    socket.bytes.written > HELLO_BYTES
}

/// The interfaces of a setting. Gloo takes whole names only, and needs every one.
pub fn interfaces_in(setting: &str) -> impl Iterator<Item = &str> {
    // PyTorch ignores a value of one character.
    setting.split(',').filter(move |name| setting.len() > 1 && !name.is_empty())
}
