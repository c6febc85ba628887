//! NCCL: its listeners, its roots and its choice of interface.

use ranksnoop_capture::wire::nccl::BACKLOG;
use ranksnoop_capture::{Direction, Message, NcclChannel, Rank, Rendezvous, Vendor};

use crate::model::{Model, Moment, Process, ProcessRef, Socket};

impl Socket {
    pub fn listens_like_nccl(&self) -> bool {
        self.backlog == Some(BACKLOG)
    }
}

impl Process {
    /// Whose GPUs it uses, as far as its NCCL tells.
    pub fn vendor(&self) -> Vendor {
        self.nccl().map_or(Vendor::Nvidia, |library| library.vendor)
    }

    /// The port on which every NCCL process of a host listens for `ncclras`, by design together.
    pub fn ras_port(&self) -> u16 {
        self.port_in("NCCL_RAS_ADDR").unwrap_or(28028)
    }

    /// Before 2.30 NCCL takes a line's carriage return for part of its value.
    pub fn in_nccl_conf(&self, name: &str) -> Option<&str> {
        let value = &self.facts.nccl_conf.get(name)?.value;
        let version = self.nccl().and_then(|library| library.version.as_ref());
        let minor =
            version.and_then(|version| version.strip_prefix("2.")?.split('.').next()?.parse().ok());
        Some(if matches!(minor, Some(0..30u32)) { value } else { value.trim_end_matches('\r') })
    }

    /// The port of a root that is named by a variable, and by no id.
    pub fn nccl_root_port(&self) -> Option<u16> {
        self.port_in("NCCL_COMM_ID")
    }
}

/// The first rank that checks in with each root, and after the last root the world size. Ranks are
/// shared out in order, and the first roots take the remainder.
pub fn first_rank_of_root(index: u32, roots: u32, world_size: u32) -> Rank {
    let roots = roots.max(1);
    let first =
        index.saturating_mul(world_size / roots).saturating_add(index.min(world_size % roots));
    Rank(first.min(world_size))
}

/// Whether a rank got past the bootstrap that it began at `check_in`. It calls its proxy thread only
/// once every rank has been heard from.
pub fn passed_bootstrap(model: &Model, rank: ProcessRef, check_in: Moment) -> bool {
    let firsts =
        || model.sockets_of(rank).filter(|one| one.dialled.is_some()).flat_map(|one| &one.messages);
    let next = firsts()
        .filter(|(at, _, message)| {
            *at > check_in && matches!(message, Message::NcclCheckIn { several_roots: false, .. })
        })
        .map(|(at, ..)| *at)
        .min();
    firsts().any(|(at, _, message)| {
        (check_in..next.unwrap_or(Moment::NEVER)).contains(at)
            && matches!(message, Message::NcclHello { channel: NcclChannel::Proxy, .. })
    })
}

pub fn was_given_id(model: &Model, rank: ProcessRef) -> bool {
    let dialled = model.sockets_of(rank).filter(|socket| socket.dialled.is_some());
    dialled.flat_map(|socket| socket.messages(Direction::Received)).any(|(_, message)| {
        matches!(message, Message::StoreValue { value: Rendezvous::NcclRoot { .. }, .. })
    })
}

/// Whether an interface setting allows an interface. Names are prefixes unless `=` comes first, and
/// `^` excludes.
pub fn selects(setting: &str, interface: &str) -> bool {
    let names = setting.trim_start_matches('^');
    let matches = |name: &str| {
        if names.starts_with('=') {
            name == interface
        } else {
            !name.is_empty() && interface.starts_with(name)
        }
    };
    names.trim_start_matches('=').split(',').any(matches) != setting.starts_with('^')
}
