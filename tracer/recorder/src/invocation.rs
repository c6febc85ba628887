//! A process's arguments and environment, read whole and from one program.

use super::proc::Handle;

/// Each is a list of strings that end in a zero byte.
pub struct Invocation {
    pub cmdline: String,
    pub environ: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Unreadable {
    /// Until `exec` has laid out the new program, either file may read as empty or cut short.
    AmidExec,
    /// Its memory is gone, or it is a kernel thread.
    NoProgram,
}

impl Invocation {
    pub fn of_member(process: &Handle) -> Result<Self, Unreadable> {
        Self::read(process, || process.text("environ"))
    }

    /// An outsider's environment is never read.
    pub fn of_outsider(process: &Handle) -> Result<Self, Unreadable> {
        Self::read(process, || None)
    }

    fn read(process: &Handle, environ: impl Fn() -> Option<String>) -> Result<Self, Unreadable> {
        let layout = || {
            let stat =
                process.stat().filter(|stat| stat.vsize != 0).ok_or(Unreadable::NoProgram)?;
            // `exec` sets this after the bounds of the arguments and the environment.
            let is_loaded = stat.startcode != 0;
            let layout = (stat.startcode, stat.startstack, stat.env_start, stat.env_end);
            is_loaded.then_some(layout).ok_or(Unreadable::AmidExec)
        };
        let before = layout()?;
        let (environ, cmdline) = (environ(), process.text("cmdline"));
        if layout()? != before {
            return Err(Unreadable::AmidExec);
        }
        Ok(Self { cmdline: cmdline.ok_or(Unreadable::NoProgram)?, environ })
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    use super::*;
    use crate::proc;
    use ranksnoop_capture::Pid;

    #[test]
    fn a_process_that_keeps_running_new_programs_is_read_whole_or_not_at_all() {
        let again = r#"echo; exec sh -c "$0" "$0""#;
        let mut command = Command::new("sh");
        command.args(["-c", again, again]).env("RANK", "3").stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let process = Handle::open(Pid(child.id())).unwrap();
        let is_whole = |read: Invocation| {
            read.cmdline == format!("sh\0-c\0{again}\0{again}\0")
                && proc::variable(&read.environ.unwrap_or_default(), "RANK") == Some("3")
        };
        let readings = std::iter::repeat_with(|| Invocation::of_member(&process).map(is_whole));
        let mut accepted = readings.filter(|read| *read != Err(Unreadable::AmidExec)).take(2000);
        let wrong = accepted.find(|read| *read != Ok(true));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(wrong, None);
        assert_eq!(Invocation::of_member(&process).err(), Some(Unreadable::NoProgram));
    }
}
