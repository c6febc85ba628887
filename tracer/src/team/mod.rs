//! How the processes of one `probe` or `audit` find each other across hosts.

pub mod framing;
mod options;
mod store;
mod table;

use serde::{Deserialize, Serialize};

pub use self::options::RankOptions;
pub use self::store::Store;
pub use self::table::Table;

/// One process's place among the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub rank: u32,
    pub world_size: u32,
    pub local_rank: u32,
    /// A launcher started it, and so has its siblings' output too.
    pub launched: bool,
    pub master: String,
    /// 0 has rank 0 take any port and announce it.
    pub port: u16,
    /// torchrun's agent already serves a store there.
    pub agent_store: bool,
    /// Keeps this attempt's keys apart from earlier ones in the agent's store.
    pub prefix: String,
}

impl Placement {
    /// Rank 0 of a group that is all on this host.
    pub fn first_of_local(world_size: u32) -> Self {
        Self {
            rank: 0,
            world_size,
            local_rank: 0,
            launched: false,
            master: "127.0.0.1".into(),
            port: 0,
            agent_store: false,
            prefix: "ranksnoop/0".into(),
        }
    }
}
