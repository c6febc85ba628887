//! A running ssh, srun or kubectl. No call waits for more than a moment, except the closing.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::protocol::{FromHost, MARKER};
use super::route::Route;
use super::stderr::Stderr;
use ranksnoop_capture::Status;

const MOMENT: Duration = Duration::from_millis(200);
/// That of a capture.
const LONGEST_LINE: usize = 4 << 20;
/// For the command to end by itself, and again to heed a TERM.
pub const GRACE: Duration = Duration::from_secs(2);

pub enum Heard {
    Message(Box<FromHost>),
    Nothing,
    Closed,
}

pub struct Channel {
    child: Child,
    stream: BufReader<UnixStream>,
    line: Vec<u8>,
    errors: UnixStream,
    pub stderr: Stderr,
}

impl Channel {
    pub fn open(route: &Route) -> Result<Self> {
        let ((stream, theirs), (errors, their_errors)) = (UnixStream::pair()?, UnixStream::pair()?);
        stream.set_read_timeout(Some(MOMENT))?;
        stream.set_write_timeout(Some(MOMENT))?;
        errors.set_nonblocking(true)?;
        let mut command = route.command();
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        command.stderr(OwnedFd::from(their_errors));
        let child = command.spawn().with_context(|| format!("cannot run {}", route.program))?;
        let (stream, stderr) = (BufReader::new(stream), Stderr::default());
        Ok(Self { child, stream, line: Vec::new(), errors, stderr })
    }

    /// How many of the bytes it took, or `None` if it has closed.
    pub fn offer(&mut self, bytes: &[u8]) -> Option<usize> {
        self.read_errors();
        match self.stream.get_ref().write(bytes) {
            Err(error) if is_passing(&error) => Some(0),
            taken => taken.ok(),
        }
    }

    pub fn next(&mut self) -> Result<Heard> {
        if self.stream.buffer().is_empty() {
            self.read_errors();
        }
        let bytes = match self.stream.fill_buf() {
            Err(error) if is_passing(&error) => return Ok(Heard::Nothing),
            Ok([]) | Err(_) => return Ok(Heard::Closed),
            Ok(bytes) => bytes,
        };
        let length = { bytes }.read_until(b'\n', &mut self.line)?;
        self.stream.consume(length);
        ensure!(self.line.len() <= LONGEST_LINE, "it sent a line of over 4 MiB");
        if !self.line.ends_with(b"\n") {
            return Ok(Heard::Nothing);
        }
        let line = std::mem::take(&mut self.line);
        match String::from_utf8_lossy(&line).split_once(MARKER) {
            Some((_, message)) => serde_json::from_str(message)
                .map(Heard::Message)
                .ok()
                .context("it sent a damaged line. Something else there writes to its output"),
            None => {
                self.stderr.add_line(&line);
                Ok(Heard::Nothing)
            }
        }
    }

    /// Returns whether there may be more.
    fn read_errors(&mut self) -> bool {
        let mut buffer = [0; 8192];
        let length = self.errors.read(&mut buffer).unwrap_or(0);
        self.stderr.add(&buffer[..length]);
        length > 0
    }

    /// Ends the command and all that it started here. The status is given if it ended by itself.
    pub fn close(mut self, patience: Duration) -> (Option<Status>, Stderr) {
        let group = Pid::from_raw(self.child.id() as i32);
        let _ = self.stream.get_ref().shutdown(Shutdown::Write);
        let by_itself = ends_within(group, patience);
        let _ = (0..32).find(|_| !self.read_errors());
        // It is not reaped yet, so the group's number is still its own.
        let _ = killpg(group, Signal::SIGTERM);
        ends_within(group, GRACE);
        let _ = killpg(group, Signal::SIGKILL);
        let _ = self.child.kill();
        ends_within(group, GRACE);
        let status = self.child.try_wait().ok().flatten().filter(|_| by_itself);
        (status.map(|status| Status::from_wait(status.into_raw())), self.stderr)
    }
}

fn ends_within(child: Pid, patience: Duration) -> bool {
    let (started, flags) =
        (Instant::now(), WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT);
    while waitid(Id::Pid(child), flags) == Ok(WaitStatus::StillAlive) {
        if started.elapsed() >= patience {
            return false;
        }
        std::thread::sleep(MOMENT / 8);
    }
    true
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
