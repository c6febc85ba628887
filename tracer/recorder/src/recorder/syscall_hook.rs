//! Takes the hook on system calls off and puts it back, as [`crate::demand`] says.

use super::Recorder;
use crate::now;
use crate::protocol::Hooks;
use ranksnoop_capture::{Body, Event};

impl Recorder {
    /// Acts at once on a sign of a set-up among the events that are about to go out.
    pub(super) fn notice_set_ups(&mut self) {
        self.out[self.noticed..].iter().for_each(|event| self.demand.note(event));
        self.noticed = self.out.len();
        if self.demand.is_lingering(now()) {
            self.hook(true);
        }
    }

    pub(super) fn review_hook(&mut self) {
        self.notice_set_ups();
        let Some(kernel) = &self.kernel else { return };
        // Before Linux 6.3 only this hook sees a job's messages.
        let is_wanted_for_messages = !kernel.hooks_transfers
            && (self.hooks != Hooks::Watch || self.demand.is_any_distributed());
        let is_wanted = is_wanted_for_messages
            || self.demand.is_any_starting(now())
            || self.lookups.awaits_answer();
        if is_wanted {
            self.hook(true);
        } else if !self.demand.is_lingering(now()) && self.hook(false) {
            // A query that has just gone out would seem never to be answered.
            self.drain();
            self.lookups = Default::default();
        }
    }

    /// Returns whether that is a change.
    pub(super) fn hook(&mut self, on: bool) -> bool {
        let Some(kernel) = self.kernel.as_mut().filter(|_| self.hooks != Hooks::Light) else {
            return false;
        };
        let changed = kernel.hook_system_calls(on).unwrap_or_else(|error| {
            log::debug!("the hook on system calls: {error:#}");
            false
        });
        if changed {
            log::debug!("system calls are {}", if on { "hooked" } else { "no longer hooked" });
            self.sockets.hooked_since = on.then(now);
            self.out.push(Event { t: now(), body: Body::SyscallHook { on } });
        }
        changed
    }
}
