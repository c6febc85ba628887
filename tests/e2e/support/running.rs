//! A started program, whose output is kept and which never outlives its test.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::wait_until;

pub struct Running {
    child: Child,
    log: PathBuf,
}

impl Running {
    pub fn start(mut command: Command, dir: &Path) -> Self {
        let (file, log) =
            tempfile::Builder::new().append(true).tempfile_in(dir).unwrap().keep().unwrap();
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self { child: command.spawn().unwrap(), log }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Standard output and standard error so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> &mut Self {
        let log = self.log.clone();
        let output = || String::from_utf8_lossy(&fs::read(&log).unwrap()).into_owned();
        wait_until(
            text,
            || self.child.try_wait().unwrap().is_some() || output().contains(text),
            output,
        );
        assert!(
            self.output().contains(text),
            "it ended without printing {text:?}:\n{}",
            self.output()
        );
        self
    }

    /// Waits for a finding, which must come while the job is still running.
    #[track_caller]
    pub fn wait_for_live(&mut self, code: &str) -> &mut Self {
        self.wait_for(&format!("error[{code}]"));
        assert!(
            !self.output().contains("ranksnoop: capture:"),
            "the job had ended:\n{}",
            self.output()
        );
        self
    }

    pub fn status(&mut self) -> i32 {
        let log = self.log.clone();
        wait_until(
            "it ends",
            || self.child.try_wait().unwrap().is_some(),
            || fs::read_to_string(&log).unwrap(),
        );
        self.child.wait().unwrap().code().unwrap_or(-1)
    }

    #[track_caller]
    pub fn ends_with(&mut self, status: i32) -> String {
        assert_eq!(self.status(), status, "{}", self.output());
        self.output()
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> String {
        self.ends_with(0)
    }

    #[track_caller]
    pub fn fails(&mut self) -> String {
        assert_ne!(self.status(), 0, "{}", self.output());
        self.output()
    }

    /// DeepSpeed may end before its ranks, which then hold their ports.
    pub fn end_orphans(&self) {
        let _ = killpg(self.pid(), Signal::SIGKILL);
    }

    /// Ends it as a user would, and waits.
    pub fn stop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            kill(self.pid(), Signal::SIGTERM).unwrap();
        }
        self.status();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()));
        }
        if matches!(self.child.try_wait(), Ok(None)) {
            // torchrun's workers have sessions of their own, and only it knows them.
            let _ = killpg(self.pid(), Signal::SIGTERM);
            let ended = |_: &u32| {
                std::thread::sleep(std::time::Duration::from_millis(50));
                !matches!(self.child.try_wait(), Ok(None))
            };
            if (0..100).find(ended).is_none() {
                let _ = killpg(self.pid(), Signal::SIGKILL);
                let _ = self.child.wait();
            }
        }
    }
}
