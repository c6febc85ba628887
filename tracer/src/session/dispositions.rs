//! The signal dispositions that this process was started with, and those that it needs instead.

use std::sync::atomic::{AtomicU64, Ordering};

use libc::c_int;

/// A bit for each signal that was ignored at the start.
static IGNORED: AtomicU64 = AtomicU64::new(0);

/// Rust's runtime ignores SIGPIPE before `main`, so this must run earlier still.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = at_start;

extern "C" fn at_start() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: zeroes are a valid `sigaction`, and the call only fills it in.
        let handler = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction
        };
        IGNORED.fetch_or(u64::from(handler == libc::SIG_IGN) << (signal - 1), Ordering::Relaxed);
    }
    // While SIGCHLD is ignored, the kernel discards the status of every child.
    set(libc::SIGCHLD, libc::SIG_DFL);
}

pub fn was_ignored(signal: c_int) -> bool {
    IGNORED.load(Ordering::Relaxed) >> (signal - 1) & 1 != 0
}

/// For a child between `fork` and `exec`. It is async-signal-safe.
pub fn restore() {
    for signal in 1..=libc::SIGRTMAX() {
        set(signal, if was_ignored(signal) { libc::SIG_IGN } else { libc::SIG_DFL });
    }
}

/// Returns only where the signal is not fatal, as for the first process of a container.
pub fn die_of(signal: c_int) {
    // A core dump of the wrapper could overwrite the job's.
    let _ = nix::sys::prctl::set_dumpable(false);
    set(signal, libc::SIG_DFL);
    let _ = nix::sys::signal::SigSet::all().thread_unblock();
    // SAFETY: the call takes only an integer.
    unsafe { libc::raise(signal) };
}

/// `disposition` is `SIG_DFL` or `SIG_IGN`.
pub fn set(signal: c_int, disposition: libc::sighandler_t) {
    // SAFETY: neither of those runs any code, and the call refuses a signal that cannot be changed.
    unsafe { libc::signal(signal, disposition) };
}
