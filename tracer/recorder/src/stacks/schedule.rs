//! When to look at one rank.

use std::time::Duration;

use super::between;
use super::ranks::Part;
use ranksnoop_capture::HostTime;

/// A rank is read once it has made no progress for this long.
pub const QUIET: Duration = Duration::from_secs(3);
/// Or this long, if such pauses are its habit. Two readings still come within 10 s of a stall.
const QUIET_IF_SLOW: Duration = Duration::from_secs(6);
/// Two pauses that ended within this time make a habit.
const HABIT: Duration = Duration::from_secs(120);
/// Until the second reading.
const SOON: Duration = Duration::from_millis(1500);
const USUAL: Duration = Duration::from_secs(5);
const FORCED_LOOKS: u8 = 2;

pub struct Schedule {
    /// Its latest progress, or else when it became known.
    pub moved: HostTime,
    pub next: HostTime,
    /// It has been quiet for [`QUIET`].
    paused: bool,
    /// Latest first.
    pauses_ended: [Option<HostTime>; 2],
    forced: u8,
}

impl Schedule {
    pub fn new(now: HostTime, part: Part) -> Self {
        // The looks themselves tell for how long such a one has been idle.
        let moved = if part == Part::Named { HostTime(0) } else { now };
        Self { moved, next: now + SOON, paused: false, pauses_ended: [None; 2], forced: 0 }
    }

    pub fn note_progress(&mut self, at: HostTime) {
        if at <= self.moved {
            return;
        }
        if std::mem::take(&mut self.paused) && self.moved != HostTime(0) {
            self.pauses_ended = [Some(at), self.pauses_ended[0]];
        }
        self.moved = at;
        if !self.is_forced() {
            self.next = at + QUIET;
        }
    }

    pub fn force(&mut self, now: HostTime) {
        (self.forced, self.next) = (FORCED_LOOKS, now);
    }

    pub fn is_forced(&self) -> bool {
        self.forced > 0
    }

    /// To be asked once `next` has come, and its progress is up to date.
    pub fn wants_look(&mut self, now: HostTime) -> bool {
        if self.is_forced() {
            return true;
        }
        self.paused = between(self.moved, now) >= QUIET;
        let is_slow = self.pauses_ended[1].is_some_and(|ended| between(ended, now) < HABIT);
        let wait = if self.paused && is_slow { QUIET_IF_SLOW } else { QUIET };
        self.next = self.moved + wait;
        self.next <= now
    }

    pub fn postpone(&mut self, now: HostTime) {
        self.next = now + USUAL;
    }

    /// `readings` counts those since it last moved.
    pub fn note_look(&mut self, now: HostTime, readings: u32) {
        self.forced = self.forced.saturating_sub(1);
        let has_moved = !self.paused && !self.is_forced();
        self.next = now + if readings < 2 || has_moved { SOON } else { USUAL };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TENTH: u64 = 100_000_000;

    /// The times of the looks at a rank that moves at some times, all in tenths of a second.
    fn looks(moves: impl Fn(u64) -> bool, until: u64, forced: bool) -> Vec<u64> {
        let mut schedule = Schedule::new(HostTime(TENTH), Part::Member);
        if forced {
            schedule.force(HostTime(TENTH));
        }
        let mut readings = 0;
        let look = |tenth: &u64| {
            let now = HostTime(tenth * TENTH);
            if moves(*tenth) {
                schedule.note_progress(now);
                readings = 0;
            }
            let wanted = schedule.next <= now && schedule.wants_look(now);
            if wanted {
                readings += 1;
                schedule.note_look(now, readings);
            }
            wanted
        };
        (1..until).filter(look).collect()
    }

    #[test]
    fn a_rank_is_read_soon_after_it_stalls_and_not_before() {
        assert_eq!(looks(|t| t <= 1000 && t % 20 == 0, 1150, false), [1030, 1045, 1095, 1145]);
    }

    #[test]
    fn slow_steps_are_read_only_until_they_are_a_habit_and_a_stall_still_is() {
        let looks = looks(|t| t <= 10_000 && t % 50 == 0, 10_100, false);
        assert_eq!(looks, [31, 46, 80, 95, 10_060, 10_075]);
    }

    #[test]
    fn an_attachment_reads_a_busy_rank_twice() {
        assert_eq!(looks(|_| true, 1000, true), [1, 16]);
    }
}
