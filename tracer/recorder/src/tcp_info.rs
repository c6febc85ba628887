//! The kernel's `tcp_info`, and what two readings of it say about the time between them.

use zerocopy::FromBytes;

use ranksnoop_capture::Stall;

/// Shorter pauses are ordinary loss recovery.
const SHORTEST_STALL_MS: u32 = 2000;
/// The longest retransmission timeout, and how many shorter ones come before it.
const LONGEST_TIMEOUT_MS: u32 = 120_000;
const SHORTER_TIMEOUTS: u8 = 9;
/// How often the kernel tries again to send what was dropped on the way out.
const LOCAL_RETRY_MS: u32 = 500;

/// As far as Linux 5.4 has it. Times are in microseconds unless they say otherwise.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct TcpInfo {
    pub state: u8,
    _congestion_state: u8,
    pub retransmits: u8,
    probes: u8,
    _options: [u8; 4],
    timeout: u32,
    _ack_timeout: u32,
    send_mss: u32,
    receive_mss: u32,
    _in_flight: [u32; 5],
    last_sent_ms: u32,
    _last_ack_sent_ms: u32,
    last_received_ms: u32,
    last_ack_received_ms: u32,
    _path: [u32; 2],
    pub rtt: u32,
    _windows: [u32; 7],
    pub total_retransmits: u32,
    _pacing: [u64; 2],
    pub bytes_acked: u64,
    pub bytes_received: u64,
    _segments: [u32; 3],
    pub least_rtt: u32,
    _data_segments_in: u32,
    pub data_segments_out: u32,
    _delivery_rate: u64,
    pub busy: u64,
    pub receiver_limited: u64,
    pub sender_limited: u64,
    delivered: u32,
    _delivered_marked: u32,
    bytes_sent: u64,
    bytes_retransmitted: u64,
    _reordering: [u32; 3],
    send_window: u32,
}

const _: () = assert!(size_of::<TcpInfo>() == 232);

impl TcpInfo {
    /// `bytes_acked` counts a client's SYN and each FIN, and a snapshot does not say which end it is.
    pub fn payload_acked(&self) -> u64 {
        self.bytes_acked.min(self.bytes_sent.saturating_sub(self.bytes_retransmitted))
    }

    pub fn idle_ms(&self) -> u32 {
        self.last_sent_ms.min(self.last_received_ms)
    }

    /// For how long its queue has not moved. `before` is the previous reading with its result.
    pub fn stuck_ms(&self, queued: u32, before: Option<&(Self, u32)>) -> u32 {
        let busy_since = |earlier: u64| {
            u32::try_from(self.busy.saturating_sub(earlier) / 1000).unwrap_or(u32::MAX)
        };
        match before {
            // A receiver that does not read has closed its window, which is no fault of the path.
            _ if queued == 0 || self.send_window < queued.min(self.send_mss) => 0,
            Some((earlier, stuck)) if earlier.bytes_acked == self.bytes_acked => {
                stuck.saturating_add(busy_since(earlier.busy))
            }
            _ => {
                let longest = u32::from(self.retransmits.saturating_sub(SHORTER_TIMEOUTS))
                    * LONGEST_TIMEOUT_MS;
                let by_timers =
                    (self.timeout / 1000 + longest).max(u32::from(self.probes) * LOCAL_RETRY_MS);
                by_timers
                    .min(self.last_ack_received_ms)
                    .min(busy_since(before.map_or(0, |(earlier, _)| earlier.busy)))
            }
        }
    }

    pub fn stall(&self, lasted_ms: u32) -> Option<Stall> {
        let mean = self.bytes_acked / u64::from(self.delivered.max(1));
        (lasted_ms >= SHORTEST_STALL_MS && (self.retransmits > 0 || self.probes > 0)).then_some(
            Stall {
                lasted_ms,
                silent_ms: self.last_ack_received_ms,
                retransmissions: self.retransmits,
                segment_size: self.send_mss,
                passed_size: self.receive_mss.max(mean.min(self.send_mss.into()) as u32),
            },
        )
    }
}
