//! Starts ranksnoop's own helper processes, apart from the job.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

/// This program again, even if its file has been replaced or lies where the user cannot look.
pub fn own_program(arguments: &[&str]) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("ranksnoop").args(arguments);
    command
}

/// Gives a helper no terminal and none of the descriptors that a launcher may be waiting on.
pub fn detached(command: &mut Command) -> &mut Command {
    without_descriptors(command).stderr(Stdio::null()).current_dir("/");
    // SAFETY: setsid is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) }
}

pub fn without_descriptors(command: &mut Command) -> &mut Command {
    let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: fcntl is async-signal-safe, and harmless on a descriptor that has closed since.
    unsafe {
        command.pre_exec(move || {
            for descriptor in open.iter().filter(|descriptor| **descriptor > 2) {
                libc::fcntl(*descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
            }
            Ok(())
        })
    }
}
