//! One question about a name that a process of the job asked.

use serde::{Deserialize, Serialize};

use super::ProcessId;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    pub process: ProcessId,
    /// For a reverse look-up, the address.
    pub name: String,
    pub question: Question,
    pub outcome: Resolution,
    /// Until the answer, or until the recorder stopped waiting for one.
    pub milliseconds: u32,
    /// The daemon that was asked, if it was not a name server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub through: Option<NameService>,
}

/// A daemon that looks names up for the C library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NameService {
    Nscd,
    Resolved,
    Sssd,
    #[serde(other)]
    Unknown,
}

impl std::fmt::Display for NameService {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Nscd => "nscd",
            Self::Resolved => "systemd-resolved",
            Self::Sssd => "sssd",
            Self::Unknown => "a name service",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Question {
    Ipv4,
    Ipv6,
    /// Of either family, as a daemon is asked.
    Address,
    Reverse,
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Resolution {
    Found,
    /// The name exists, without a record of this kind.
    NoRecord,
    NoSuchName,
    /// Nothing listens at the resolver's address, or there is no route to it.
    NoResolver,
    Unanswered,
    /// The resolver answered with an error.
    #[serde(other)]
    Failed,
}

impl std::fmt::Display for Resolution {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Found => "found",
            Self::NoRecord => "no address",
            Self::NoSuchName => "no such name",
            Self::NoResolver => "the resolver cannot be reached",
            Self::Unanswered => "no answer",
            Self::Failed => "the resolver failed",
        })
    }
}
