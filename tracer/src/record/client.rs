//! Who the recorder works for, and whose processes it may trace for them.

use anyhow::{Context, Result, ensure};
use procfs::process::Process;

use super::proc;
use crate::capture::Pid;

#[derive(Clone, Copy)]
pub struct Client {
    pub uid: u32,
    pub pid: u32,
}

impl Client {
    /// Only root may trace another user's process.
    pub fn check(self, pid: Pid) -> Result<()> {
        let status = Process::new(pid.0 as i32).and_then(|process| process.status()).ok();
        let status = status.filter(|_| proc::stat(pid).is_some_and(|stat| proc::is_alive(&stat)));
        let status = status.with_context(|| {
            format!("there is no process {pid}: it has ended, or it is in another pid namespace. `attach --all` finds training processes by itself")
        })?;
        ensure!(
            status.tgid as u32 == pid.0,
            "{pid} is a thread. Give its process, {}",
            status.tgid
        );
        // A setuid program is not its caller's to read.
        ensure!(
            self.uid == 0 || [status.ruid, status.euid, status.suid] == [self.uid; 3],
            "pid {pid} is another user's. Run `sudo ranksnoop` for that"
        );
        Ok(())
    }
}
