//! Keeps one file up to date in a folder that `watch`'s own account cannot write to.
//!
//! A reader must never see half a file, so each version is renamed into place. Under root, other
//! processes do that as the folder's owner, and with no capability.
//!
//! Once it has given up root, `watch` could not start such a process again. So there are two: a
//! *writer*, and its parent, the *keeper*. Each replaces the other if that is killed.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, ErrorKind, Write, stdin};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use caps::CapSet;
use clap::ValueEnum;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::{Pid, Uid, getppid};

use crate::session::account::Account;
use crate::session::{own_program, privilege};
use crate::terminal;

/// How long `watch` waits for a folder that hangs, at its start and at its end.
const FOLDER_WAIT_MILLISECONDS: u16 = 5000;
const BEFORE_REPLACEMENT: Duration = Duration::from_millis(200);
/// Each version lies between these. A full pipe cuts off its end, and a killed writer its start.
const START: u8 = 2;
const END: u8 = 0;

/// What becomes of the file when `watch` ends.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Afterwards {
    Keep,
    Remove,
}

pub struct Publisher {
    keeper: Child,
    /// It ends once keeper and writer have.
    output: ChildStdout,
}

impl Publisher {
    pub fn start(file: &Path, afterwards: Afterwards) -> Result<Self> {
        let mut command = child(&std::path::absolute(file)?, afterwards);
        let mut keeper = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (input, output) = keeper.stdin.as_ref().zip(keeper.stdout.take()).context("no pipe")?;
        fcntl(input, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        // A version must fit. The usual size is enough for some 500 findings.
        let _ = fcntl(input, FcntlArg::F_SETPIPE_SZ(1 << 20));
        let mut publisher = Self { keeper, output };
        match publisher.next_line() {
            Some(objection) => ensure!(
                objection == "\n",
                "cannot write {}: {}. Name a file in a folder that exists and can be written",
                file.display(),
                objection.trim()
            ),
            None => terminal::warn(&format!("the folder of {} does not respond", file.display())),
        }
        Ok(publisher)
    }

    /// It never waits. While the folder hangs, the pipe fills up and the heartbeat stops.
    pub fn publish(&mut self, text: &str) {
        let Some(pipe) = &mut self.keeper.stdin else { return };
        let sent = pipe.write(&[&[START], text.as_bytes(), &[END]].concat());
        if sent.is_err_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            terminal::warn("both processes that write the metrics were killed. Restart watch");
            self.keeper.stdin = None;
        }
    }

    /// Empty at the end of the output, and `None` if the folder hangs.
    fn next_line(&mut self) -> Option<String> {
        let mut output = [PollFd::new(self.output.as_fd(), PollFlags::POLLIN)];
        poll(&mut output, FOLDER_WAIT_MILLISECONDS).ok().filter(|ready| *ready > 0)?;
        let mut line = String::new();
        BufReader::new(&mut self.output).read_line(&mut line).ok().map(|_| line)
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.keeper.stdin = None;
        while self.next_line().is_some_and(|line| !line.is_empty()) {}
        let _ = self.keeper.try_wait();
    }
}

fn child(file: &Path, afterwards: Afterwards) -> Command {
    let mode = if afterwards == Afterwards::Keep { "keep" } else { "remove" };
    let mut command = own_program(&["internal", "publish", mode]);
    command.arg(file);
    command
}

/// The first keeper, or the writer of `keeper`. The first keeper prints an empty line, or else why
/// the file cannot be written.
pub fn serve(file: &Path, afterwards: Afterwards, keeper: Option<i32>) -> Result<()> {
    let folder = file.parent().unwrap_or(file);
    let remove = || drop((afterwards == Afterwards::Remove).then(|| fs::remove_file(file)));
    let Some(keeper) = keeper.map(Pid::from_raw) else {
        if let Err(error) = prepare(folder, file) {
            return Ok(terminal::to_stdout(&format!("{error:#}\n"))?);
        }
        remove();
        terminal::to_stdout("\n")?;
        return keep_a_writer(file, afterwards);
    };
    let mut is_failing = false;
    let (mut input, mut version) = (stdin().lock(), Vec::new());
    loop {
        version.clear();
        input.read_until(END, &mut version)?;
        if version.pop() != Some(END) {
            break;
        }
        let Some(start) = version.iter().rposition(|byte| *byte == START) else { continue };
        let result = replace(folder, file, &version[start + 1..]);
        if let (Err(error), false) = (&result, is_failing) {
            terminal::warn(&format!("cannot write {}: {error:#}", file.display()));
        }
        is_failing = result.is_err();
        if getppid() != keeper {
            return keep_a_writer(file, afterwards);
        }
    }
    remove();
    Ok(())
}

/// Returns when a writer has ended by itself, which it does with its input.
fn keep_a_writer(file: &Path, afterwards: Afterwards) -> Result<()> {
    let own_pid = std::process::id().to_string();
    while child(file, afterwards).arg(&own_pid).status()?.signal().is_some() {
        std::thread::sleep(BEFORE_REPLACEMENT);
    }
    Ok(())
}

fn prepare(folder: &Path, file: &Path) -> Result<()> {
    // A rename would replace /dev/stdout, and not write to it.
    ensure!(file.symlink_metadata().ok().is_none_or(|old| old.is_file()), "it is no plain file");
    let owner = Uid::from_raw(folder.metadata()?.uid());
    if privilege::is_root() && !owner.is_root() {
        Account::with_uid(owner)?.assume()?;
    }
    caps::clear(None, CapSet::Effective)?;
    caps::clear(None, CapSet::Permitted)?;
    nix::sys::prctl::set_no_new_privs()?;
    Ok(tempfile::tempfile_in(folder).map(drop)?)
}

fn replace(folder: &Path, file: &Path, text: &[u8]) -> Result<()> {
    let mut next = tempfile::NamedTempFile::new_in(folder)?;
    next.write_all(text)?;
    next.as_file().set_permissions(Permissions::from_mode(0o644))?;
    Ok(next.persist(file).map(drop)?)
}
