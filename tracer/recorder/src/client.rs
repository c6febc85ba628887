//! Who the recorder works for, and whose processes it may trace for them.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};

use super::proc::Handle;
use ranksnoop_capture::Pid;

#[derive(Clone, Copy)]
pub struct Client {
    pub uid: u32,
    pub pid: u32,
}

impl Client {
    /// The process that has this pid now, if the client may trace it.
    pub fn open(self, pid: Pid) -> Result<Handle> {
        let process = Handle::open(pid).with_context(|| no_process(pid))?;
        self.check(&process).map(|()| process)
    }

    /// Only root may trace another user's process.
    pub fn check(self, process: &Handle) -> Result<()> {
        let pid = process.pid;
        let status = process.status().filter(|_| process.has_running_thread());
        let status = status.with_context(|| no_process(pid))?;
        ensure!(
            status.tgid as u32 == pid.0,
            "{pid} is a thread. Give its process, {}",
            status.tgid
        );
        // The files of a process that its user may not debug, such as a set-gid program, are root's.
        let is_debuggable = |thread: procfs::process::Stat| {
            let file = process.path(&format!("task/{}/environ", thread.pid));
            file.metadata().is_ok_and(|file| file.uid() == self.uid)
        };
        ensure!(
            self.uid == 0
                || [status.ruid, status.euid, status.suid] == [self.uid; 3]
                    && process.threads().any(is_debuggable),
            "pid {pid} is another user's, or is protected from its own. Run `sudo ranksnoop` for that"
        );
        Ok(())
    }
}

fn no_process(pid: Pid) -> String {
    format!(
        "there is no process {pid}: it has ended, or it is in another pid namespace. `attach --all` finds training processes by itself"
    )
}
