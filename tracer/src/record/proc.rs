//! What /proc says of a process, which may end at any moment.

use procfs::process::{Process, Stat};

use crate::capture::Pid;

/// One of the process's files, or nothing once it has gone.
pub fn text(pid: Pid, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

/// A variable in the text of `environ`.
pub fn variable<'a>(environ: &'a str, name: &str) -> Option<&'a str> {
    environ.split('\0').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
}

pub fn stat(pid: Pid) -> Option<Stat> {
    Process::new(pid.0 as i32).ok()?.stat().ok()
}

pub fn all() -> impl Iterator<Item = Process> {
    procfs::process::all_processes().into_iter().flatten().flatten()
}

/// A process whose main thread has ended reads as a zombie while its other threads run.
pub fn is_alive(stat: &Stat) -> bool {
    stat.state != 'Z' || stat.num_threads > 1
}
