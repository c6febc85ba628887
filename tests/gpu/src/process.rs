//! A command whose output goes to a file, and which can be stopped whatever it is stuck in.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

/// For a job to end and its capture to be closed.
const GRACE: Duration = Duration::from_secs(12);

pub struct Process(Child);

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let log = File::create(log)?;
        command.process_group(0).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = command.spawn();
        Ok(Self(child.with_context(|| format!("cannot run {}", command.get_program().display()))?))
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok().flatten()
    }

    pub fn wait(&mut self, give_up: impl Fn() -> bool) -> Option<ExitStatus> {
        while self.status().is_none() && !give_up() {
            std::thread::sleep(Duration::from_millis(50));
        }
        self.status()
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Signals all before it waits for any, as a scheduler does, so that none dies of another's end.
    pub fn stop_all(mut processes: Vec<Self>) {
        processes.retain_mut(|process| process.status().is_none());
        for process in &processes {
            let _ = kill(process.pid(), Signal::SIGTERM);
        }
        let signalled = Instant::now();
        for process in &mut processes {
            process.wait(|| signalled.elapsed() >= GRACE);
        }
    }
}

/// It does not wait, because a process inside a stuck GPU driver may never die.
impl Drop for Process {
    fn drop(&mut self) {
        if self.status().is_none() {
            let _ = killpg(self.pid(), Signal::SIGKILL);
        }
    }
}
