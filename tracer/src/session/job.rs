//! Runs the user's command as if there were no wrapper, and stops it only on `--timeout`.

use std::collections::HashMap;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgid, getpgrp};
use procfs::process::Stat;

use super::dispositions;
use super::signals::{self, Caught, Witness};
use ranksnoop_capture::Status;
use ranksnoop_recorder::proc;

/// Between TERM and KILL.
const GRACE: Duration = Duration::from_secs(5);

enum Happening {
    Ended,
    Signal(Caught),
}

pub struct Job {
    child: Child,
    happenings: Receiver<Happening>,
    _witness: Witness,
}

impl Job {
    /// The outer error is ranksnoop's, and the inner one the command's.
    pub fn start(command: &mut Command) -> io::Result<io::Result<Self>> {
        let (tell, happenings) = mpsc::channel();
        let tell_signal = tell.clone();
        let _witness =
            signals::catch(move |caught| drop(tell_signal.send(Happening::Signal(caught))))?;
        // A hook also makes std use fork and execvp. glibc's posix_spawn would leave two signals ignored
        // and refuse a script without `#!`, unlike a shell.
        // SAFETY: the hook is async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                dispositions::restore();
                Ok(())
            })
        };
        Ok(command.spawn().map(|child| {
            let pid = Pid::from_raw(child.id() as i32);
            std::thread::spawn(move || {
                // Not reaped here, so that its pid cannot be reused while signals are passed on.
                let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
                while waitid(Id::Pid(pid), flags) == Err(nix::Error::EINTR) {}
                drop(tell.send(Happening::Ended));
            });
            Self { child, happenings, _witness }
        }))
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// The job's status, or `None` if it is still running after `limit`.
    pub fn wait(&mut self, limit: Option<Duration>) -> io::Result<Option<Status>> {
        let started = Instant::now();
        loop {
            let left = limit.map_or(Duration::MAX, |limit| limit.saturating_sub(started.elapsed()));
            let signal = match self.happenings.recv_timeout(left) {
                Err(RecvTimeoutError::Timeout) => return Ok(None),
                Ok(Happening::Signal(Caught::WithGroup(_)))
                    if getpgid(Some(self.pid())) == Ok(getpgrp()) =>
                {
                    continue;
                }
                Ok(Happening::Signal(Caught::Alone(signal) | Caught::WithGroup(signal))) => signal,
                _ => return Ok(Some(Status::from_wait(self.child.wait()?.into_raw()))),
            };
            // SAFETY: the call takes only integers. It fails only for a job that has ended, which
            // the next round finds.
            unsafe { libc::kill(self.pid().as_raw(), signal) };
        }
    }

    /// Sends TERM to the job and all its descendants, then KILL to what is left.
    pub fn stop(mut self) -> io::Result<Status> {
        let mut family = Family::of(self.pid());
        family.signal(Signal::SIGTERM);
        let started = Instant::now();
        while family.refresh() && started.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(20));
        }
        family.signal(Signal::SIGKILL);
        Ok(Status::from_wait(self.child.wait()?.into_raw()))
    }
}

/// Living processes with their start times, which tell a reused pid.
struct Family(HashMap<i32, u64>);

impl Family {
    fn of(root: Pid) -> Self {
        let stat = proc::stat(ranksnoop_capture::Pid(root.as_raw() as u32));
        let mut family = Self(stat.iter().map(|stat| (stat.pid, stat.starttime)).collect());
        family.refresh();
        family
    }

    /// Drops the dead and adds new descendants. Returns whether any is left.
    fn refresh(&mut self) -> bool {
        let mut living: Vec<Stat> =
            proc::all().filter_map(|process| process.stat().ok()).filter(proc::is_alive).collect();
        living.sort_by_key(|stat| (stat.starttime, stat.pid));
        let known = std::mem::take(&mut self.0);
        for stat in living {
            if known.get(&stat.pid) == Some(&stat.starttime) || self.0.contains_key(&stat.ppid) {
                self.0.insert(stat.pid, stat.starttime);
            }
        }
        !self.0.is_empty()
    }

    fn signal(&self, signal: Signal) {
        for pid in self.0.keys() {
            // It fails only for one that has just ended.
            let _ = kill(Pid::from_raw(*pid), signal);
        }
    }
}
