//! What the job has sent from one address to one on another host, from sampled counters.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{Netns, SocketId};

/// Totals over the sampling intervals from the first with bulk traffic to the latest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub netns: Netns,
    pub from: IpAddr,
    pub to: IpAddr,
    /// The connection that carried the most.
    pub socket: SocketId,
    /// The most connections that shared the load in one interval.
    pub flows: u32,
    /// The interface of the kernel's route for this source and destination.
    pub interface: Option<String>,
    /// Acknowledged payload.
    pub bytes: u64,
    pub segments: u64,
    pub retransmissions: u64,
    pub span_ms: u64,
    /// With data waiting or in flight, on each interval's busiest connection.
    pub sending_ms: u64,
    /// The parts of that in which the receiver's window, or the send buffer, was the limit.
    pub receiver_limited_ms: u64,
    pub sender_limited_ms: u64,
    /// The round trip at its shortest, and its mean while sending.
    pub least_rtt_us: u32,
    pub rtt_us: u32,
    /// If the interface is a bond or lies on one: what each member sent meanwhile, for anybody.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub members: BTreeMap<String, u64>,
}

impl Traffic {
    pub fn none(
        netns: Netns,
        from: IpAddr,
        to: IpAddr,
        socket: SocketId,
        interface: Option<String>,
    ) -> Self {
        Self {
            netns,
            from,
            to,
            socket,
            flows: 0,
            interface,
            bytes: 0,
            segments: 0,
            retransmissions: 0,
            span_ms: 0,
            sending_ms: 0,
            receiver_limited_ms: 0,
            sender_limited_ms: 0,
            least_rtt_us: u32::MAX,
            rtt_us: 0,
            members: BTreeMap::new(),
        }
    }
}
