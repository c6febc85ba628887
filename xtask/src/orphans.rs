//! Runs the tests, and fails if they leave a process behind.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::{SIGKILL, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, wait, waitpid};
use nix::unistd::Pid;

/// For what has been told to end. A recorder takes its probes out first.
const GRACE: Duration = Duration::from_secs(30);

pub fn run(mut tests: Command) -> Result<()> {
    // Whatever loses its parent becomes a child of this process.
    nix::sys::prctl::set_child_subreaper(true)?;
    let pid = Pid::from_raw(tests.spawn()?.id() as i32);
    let mut status = wait()?;
    while status.pid() != Some(pid) {
        status = wait()?;
    }
    let ended = Instant::now();
    while ended.elapsed() < GRACE
        && let Ok(reaped) = waitpid(None, Some(WaitPidFlag::WNOHANG))
    {
        if reaped == WaitStatus::StillAlive {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
    let mut left = String::new();
    for orphan in
        fs::read_to_string("/proc/thread-self/children").unwrap_or_default().split_whitespace()
    {
        let arguments = fs::read_to_string(format!("/proc/{orphan}/cmdline")).unwrap_or_default();
        left += &format!("\n  {orphan}: {}", arguments.replace('\0', " "));
        let _ = kill(Pid::from_raw(orphan.parse()?), SIGKILL);
    }
    ensure!(status == WaitStatus::Exited(pid, 0), "the tests failed{left}");
    ensure!(left.is_empty(), "the tests left these processes running:{left}");
    Ok(())
}
