//! What a connection speaks.

use std::fmt;

use super::{Message, NcclChannel};

#[derive(Clone, Debug, PartialEq)]
pub enum Protocol {
    /// Releases before 2.16 do not say what a connection is for.
    Nccl(Option<NcclChannel>),
    Gloo,
    /// An MPI library's own connections between ranks.
    Mpi,
    /// Where ranks meet: a TCPStore, or JAX's coordinator.
    Store,
    Foreign(String),
    Unknown,
}

impl Protocol {
    pub const BOOTSTRAP: Self = Self::Nccl(Some(NcclChannel::Bootstrap));

    /// What a connection that carries this message speaks.
    pub fn of(message: &Message) -> Option<Self> {
        Some(match message {
            Message::NcclHello { channel, .. } => Self::Nccl(Some(*channel)),
            Message::NcclCheckIn { .. } | Message::NcclAddress { .. } => Self::BOOTSTRAP,
            Message::GlooHello => Self::Gloo,
            Message::StoreRequest { .. } | Message::JaxRegister => Self::Store,
            Message::Foreign { protocol } => Self::Foreign(protocol.clone()),
            _ => return None,
        })
    }

    pub fn is_training(&self) -> bool {
        matches!(self, Self::Nccl(_) | Self::Gloo | Self::Mpi | Self::Store)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Nccl(None) => "nccl",
            Self::Nccl(Some(channel)) => channel.protocol(),
            Self::Gloo => "gloo",
            Self::Mpi => "mpi",
            Self::Store => "tcpstore",
            Self::Foreign(name) => name,
            Self::Unknown => "unknown",
        })
    }
}

impl crate::Library {
    /// MPI's is Open MPI's.
    pub fn interface_variable(self) -> &'static str {
        match self {
            Self::Gloo => "GLOO_SOCKET_IFNAME",
            Self::Nccl => "NCCL_SOCKET_IFNAME",
            Self::Mpi => "OMPI_MCA_btl_tcp_if_include",
        }
    }

    pub fn group_name(self) -> &'static str {
        match self {
            Self::Gloo => "a Gloo group",
            Self::Nccl => "an NCCL communicator",
            Self::Mpi => "MPI_COMM_WORLD",
        }
    }
}

impl fmt::Display for crate::Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Gloo => "Gloo",
            Self::Nccl => "NCCL",
            Self::Mpi => "MPI",
        })
    }
}
