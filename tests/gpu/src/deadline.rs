//! When to give up: at a set time, or as soon as somebody interrupts the check.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub struct Deadline {
    at: Instant,
    interrupted: Arc<AtomicBool>,
}

impl Deadline {
    /// From now on a signal does not kill the check, which would leave a hung job on the GPU.
    pub fn after(time: Duration) -> std::io::Result<Self> {
        let interrupted = Arc::default();
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
        }
        Ok(Self { at: Instant::now() + time, interrupted })
    }

    /// The same, or `time` from now if that is sooner.
    pub fn at_most(&self, time: Duration) -> Self {
        Self { at: self.at.min(Instant::now() + time), interrupted: self.interrupted.clone() }
    }

    pub fn has_passed(&self) -> bool {
        Instant::now() >= self.at || self.interrupted.load(Ordering::Relaxed)
    }
}
