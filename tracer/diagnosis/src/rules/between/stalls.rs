//! What `mtu-black-hole` and `connection-cut` share: connections whose bytes do not get through.

use std::time::Duration;

use crate::model::{JobRef, Model, Moment, Socket};
use crate::rules::words::{self, count};
use ranksnoop_capture::Stall;

/// Every IP path carries a packet with this much.
const ALWAYS_PASSES: u64 = 1200;

pub struct Stalled<'a> {
    pub socket: &'a Socket,
    pub stall: Stall,
    pub since: Moment,
    pub lasted: Duration,
}

pub fn all(model: &Model) -> impl Iterator<Item = (JobRef, Stalled<'_>)> {
    model.sockets.iter().filter_map(|socket| {
        let (at, stall) = socket.stall.filter(|_| {
            socket.protocol.is_training()
                || socket
                    .owner
                    .is_some_and(|owner| model[owner].undecoded && model[owner].member.is_some())
        })?;
        let job = model.job_of_socket(socket).filter(|job| !model.succeeded(*job))?;
        let lasted = Duration::from_millis(stall.lasted_ms.into());
        Some((job, Stalled { socket, stall, since: at - lasted, lasted }))
    })
}

impl Stalled<'_> {
    /// Small packets passed until the first large one was sent.
    pub fn began_with_large_packets(&self) -> bool {
        let Stall { lasted_ms, silent_ms, segment_size, passed_size, .. } = self.stall;
        // A first reading can understate the stall by half.
        let was_alive = silent_ms <= lasted_ms.saturating_mul(2).saturating_add(2000);
        self.socket.undelivered() > ALWAYS_PASSES
            && u64::from(segment_size) > ALWAYS_PASSES
            && passed_size < segment_size / 2
            && was_alive
    }

    /// As something that the socket's owner did.
    pub fn action(&self) -> String {
        let tries = match self.stall.retransmissions {
            0 => "with no retransmission".into(),
            tries => format!("despite {}", count(tries, "retransmission")),
        };
        let to = self.socket.remote.map_or(String::new(), |remote| format!(" to {remote}"));
        format!(
            "has had {}{to} unacknowledged for {}, {tries}",
            count(self.socket.undelivered(), "byte"),
            words::duration(self.lasted)
        )
    }
}
