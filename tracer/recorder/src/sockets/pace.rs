//! When a connection last moved payload, and how long it usually pauses, from periodic readings.

use std::cmp::Reverse;

use ranksnoop_capture::{HostTime, Movement};

const MILLISECOND: u64 = 1_000_000;

#[derive(Default)]
pub struct Pace {
    /// Bytes acknowledged and arrived by the previous reading.
    total: u64,
    moved: Option<HostTime>,
    latest: Option<Movement>,
    /// Newest first.
    pauses_ms: [u32; 8],
}

impl Pace {
    /// For a connection that is older than the recording.
    pub fn begin_at(&mut self, now: HostTime, total: u64, idle_ms: u32) {
        (self.total, self.moved) = (total, Some(before(now, idle_ms)));
    }

    /// `idle_ms` is the kernel's, which a retransmission resets too.
    pub fn read(&mut self, now: HostTime, total: u64, idle_ms: u32) -> Option<Movement> {
        let since = |moved: HostTime, until: HostTime| {
            u32::try_from(until.0.saturating_sub(moved.0) / MILLISECOND).unwrap_or(u32::MAX)
        };
        if total <= self.total {
            let (latest, moved) = self.latest.as_mut().zip(self.moved)?;
            (latest.idle_ms, latest.over) = (since(moved, now), true);
            return self.latest;
        }
        self.pauses_ms.rotate_right(1);
        self.pauses_ms[0] = self.latest.map_or(0, |latest| latest.idle_ms);
        let mut longest = self.pauses_ms;
        longest.sort_by_key(|pause| Reverse(*pause));
        let moved = before(now, idle_ms);
        self.latest = Some(Movement {
            bytes: total - std::mem::replace(&mut self.total, total),
            span_ms: self.moved.replace(moved).map_or(0, |earlier| since(earlier, moved)),
            idle_ms,
            // The longest may have been a checkpoint.
            pause_ms: longest[1],
            over: false,
        });
        self.latest
    }
}

fn before(now: HostTime, milliseconds: u32) -> HostTime {
    HostTime(now.0.saturating_sub(u64::from(milliseconds) * MILLISECOND))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads each second a connection that moves a byte at each of `moves`.
    fn after(moves: &[u64], until: u64) -> Movement {
        let mut pace = Pace::default();
        let read = |second: u64| {
            let past: Vec<_> = moves.iter().filter(|at| **at <= second).collect();
            let idle_ms = (second - *past.last()?) as u32 * 1000;
            pace.read(HostTime(second * 1000 * MILLISECOND), past.len() as u64, idle_ms)
        };
        (0..=until).map(read).fold(None, |_, latest| latest).unwrap()
    }

    #[test]
    fn a_pause_is_usual_only_once_it_has_come_twice() {
        assert_eq!(after(&[1, 2, 3, 60, 61], 61).pause_ms, 0);
        assert_eq!(after(&[1, 21, 41], 41).pause_ms, 19_000);
    }

    #[test]
    fn a_later_reading_still_tells_the_latest_movement() {
        let expected =
            Movement { bytes: 1, span_ms: 4000, idle_ms: 25_000, pause_ms: 0, over: true };
        assert_eq!(after(&[1, 5], 30), expected);
    }
}
