//! Passes signals on to the job, once each.
//!
//! The job stays in the wrapper's process group, so job control and pipelines work unchanged. A
//! signal from the terminal, or one sent to the group, then reaches the job by itself, and a
//! second copy could interrupt a checkpoint. The kernel does not say whom else a signal went to,
//! so a *witness* process sits in the group: what it does not get was for the wrapper alone.

use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use signal_hook::iterator::Signals;

use super::helpers::{own_program, without_descriptors};

const PASSED_ON: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
];
/// How far apart the wrapper and the witness may notice the same signal.
const TOGETHER: Duration = Duration::from_millis(250);

/// Who a caught signal went to.
pub enum Caught {
    Alone(Signal),
    WithGroup(Signal),
}

pub struct Witness(Child);

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// For the recorder and the collector. A scheduler signals every process of a job, and they must
/// outlast it to report. Each ends when its socket closes.
pub fn withstand() -> io::Result<()> {
    Ok(SigSet::from_iter(PASSED_ON).thread_block()?)
}

/// For a command that has no job of its own. Gives a test of whether it has been asked to stop.
pub fn interruption() -> io::Result<impl Fn() -> bool> {
    let asked = Arc::<AtomicBool>::default();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        signal_hook::flag::register(signal, asked.clone())?;
    }
    Ok(move || asked.load(Ordering::Relaxed))
}

/// Catches signals from now on, and calls `deliver` for each on another thread.
pub fn catch(mut deliver: impl FnMut(Caught) + Send + 'static) -> io::Result<Witness> {
    let mut command = own_program(&["internal", "witness"]);
    // A name that `pkill ranksnoop` does not match.
    command
        .env_clear()
        .arg0("signal-witness")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    // SAFETY: sigprocmask is async-signal-safe.
    unsafe { command.pre_exec(withstand) };
    let mut witness = Witness(without_descriptors(&mut command).spawn()?);
    let mut reports = witness.0.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    reports.read_exact(&mut [0])?;
    let (report, witnessed) = mpsc::channel();
    std::thread::spawn(move || {
        let mut number = [0];
        while reports.read_exact(&mut number).is_ok()
            && report.send((i32::from(number[0]), Instant::now())).is_ok()
        {}
    });
    // A handler would undo `nohup` for the job: handlers are reset by exec, and "ignore" is kept.
    let ignored = procfs::process::Process::myself()
        .and_then(|me| me.status())
        .map_or(0, |status| status.sigign);
    let numbers = PASSED_ON
        .map(|signal| signal as i32)
        .into_iter()
        .filter(|number| ignored >> (number - 1) & 1 == 0);
    let mut signals = Signals::new(numbers)?;
    std::thread::spawn(move || {
        let mut unclaimed = Vec::new();
        for signal in signals.forever().filter_map(|number| Signal::try_from(number).ok()) {
            let with_group = was_witnessed(signal, &witnessed, &mut unclaimed);
            deliver(if with_group { Caught::WithGroup(signal) } else { Caught::Alone(signal) });
        }
    });
    Ok(witness)
}

fn was_witnessed(
    signal: Signal,
    reports: &Receiver<(i32, Instant)>,
    unclaimed: &mut Vec<(i32, Instant)>,
) -> bool {
    let caught = Instant::now();
    loop {
        unclaimed.retain(|(_, at)| caught.saturating_duration_since(*at) < 2 * TOGETHER);
        if let Some(index) = unclaimed.iter().position(|(number, _)| *number == signal as i32) {
            unclaimed.remove(index);
            return true;
        }
        match reports.recv_timeout(TOGETHER.saturating_sub(caught.elapsed())) {
            Ok(report) => unclaimed.push(report),
            Err(_) => return false,
        }
    }
}

/// The witness: writes a byte when ready, then the number of each signal, until its input closes.
pub fn witness() -> io::Result<()> {
    std::thread::spawn(|| {
        let _ = io::stdin().read(&mut [0]);
        std::process::exit(0);
    });
    let mut number = 0;
    loop {
        io::stdout().write_all(&[number])?;
        io::stdout().flush()?;
        number = SigSet::from_iter(PASSED_ON).wait()? as u8;
    }
}
