//! A process's arguments and environment, whole and of one program.

use std::collections::HashMap;
use std::time::Duration;

use ranksnoop_ebpf::{InvocationRecord, TaskRecord};

use super::proc::{self, Handle};

/// How often, and how far apart, a process is read while it is amid `exec`.
const ATTEMPTS: usize = 200;
const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(2);

/// Each is a list of strings that end in a zero byte.
pub struct Invocation {
    pub cmdline: String,
    pub environ: Option<String>,
}

/// The kernel's copies by pid, each until the record that it goes with.
#[derive(Default)]
pub struct Copies(HashMap<u32, Invocation>);

impl Copies {
    pub fn add(&mut self, record: &InvocationRecord, bytes: &[u8]) {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let (cmdline, environ) = bytes.split_at(bytes.len().min(record.arguments_length as usize));
        let environ = (record.has_environment != 0).then(|| text(environ));
        self.0.insert(record.head.pid, Invocation { cmdline: text(cmdline), environ });
    }

    pub fn take(&mut self, record: &TaskRecord) -> Option<Invocation> {
        self.0.remove(&record.head.pid).filter(|_| record.has_invocation != 0)
    }
}

#[derive(Debug, PartialEq)]
enum Unreadable {
    /// Until `exec` has laid out the new program, either file may read as empty or cut short.
    AmidExec,
    /// Its memory is gone, or it is a kernel thread.
    NoProgram,
}

impl Invocation {
    pub fn variable(&self, name: &str) -> Option<&str> {
        proc::variable(self.environ.as_ref()?, name)
    }
}

/// Reading /proc waits for the process's memory lock, so these are for errands.
impl Invocation {
    pub fn of_member(process: &Handle) -> Option<Self> {
        Self::between_execs(process, || process.text("environ"))
    }

    /// Without the environment.
    pub fn of_outsider(process: &Handle) -> Option<Self> {
        Self::between_execs(process, || None)
    }

    fn between_execs(process: &Handle, environ: impl Fn() -> Option<String>) -> Option<Self> {
        for _ in 0..ATTEMPTS {
            match Self::read(process, &environ) {
                Err(Unreadable::AmidExec) => std::thread::sleep(BETWEEN_ATTEMPTS),
                read => return read.ok(),
            }
        }
        None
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
        let read = || Invocation::read(&process, || process.text("environ"));
        let readings = std::iter::repeat_with(|| read().map(is_whole));
        let mut accepted = readings.filter(|read| *read != Err(Unreadable::AmidExec)).take(2000);
        let wrong = accepted.find(|read| *read != Ok(true));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!(wrong, None);
        assert_eq!(read().err(), Some(Unreadable::NoProgram));
    }
}
