//! The finding codes. Their names are part of the interface.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    /// Until a finding has left its rule.
    #[default]
    Unnamed,
    AcceptQueueOverflow,
    AddressFamilyMismatch,
    BondImbalance,
    CollectiveMismatch,
    ConnectionCut,
    ConnectionIntercepted,
    Deadlock,
    DescriptorLimit,
    DnsStall,
    EarlyMessageLost,
    FirewallBlocked,
    LoopbackAdvertised,
    MtuBlackHole,
    NameUnresolved,
    NetworkBound,
    NoInterface,
    NoListener,
    PeerDied,
    PortInUse,
    PortRace,
    PortShared,
    PortsExhausted,
    ProxyVariable,
    RankLeft,
    RankMismatch,
    RankMissing,
    RankStalled,
    RdmaFallback,
    StaleAddress,
    Straggler,
    StrayConnection,
    UnreachableAddress,
    VersionSkew,
    WrongEgress,
    WrongServer,
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
