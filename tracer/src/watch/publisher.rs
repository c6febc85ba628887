//! Keeps one file up to date in a folder that `watch`'s own account cannot write to.
//!
//! A reader must never see half a file, so each version is renamed into place. Under root a child
//! does that as the folder's owner, and with no capability.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write, stdin};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Context, Result, ensure};
use caps::CapSet;
use clap::ValueEnum;
use nix::unistd::Uid;

use crate::session::account::Account;
use crate::session::{own_program, privilege};
use crate::terminal;

/// What becomes of the file when `watch` ends.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Afterwards {
    Keep,
    Remove,
}

pub struct Publisher(Child);

impl Publisher {
    pub fn start(file: &Path, afterwards: Afterwards) -> Result<Self> {
        let mode = if afterwards == Afterwards::Keep { "keep" } else { "remove" };
        let mut command = own_program(&["internal", "publish", mode]);
        command.arg(std::path::absolute(file)?).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut publisher = Self(command.spawn()?);
        let mut objection = String::new();
        BufReader::new(publisher.0.stdout.take().context("no pipe")?).read_line(&mut objection)?;
        ensure!(
            objection == "\n",
            "cannot write {}: {}. Name a file in a folder that exists and can be written",
            file.display(),
            objection.trim()
        );
        Ok(publisher)
    }

    pub fn publish(&mut self, text: &str) {
        // The child has said what is wrong, and the heartbeat stops.
        let _ = self.0.stdin.as_ref().map(|mut pipe| write!(pipe, "{text}\0"));
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// The child. Its first line is empty, or says why the file cannot be written.
pub fn serve(file: &Path, afterwards: Afterwards) -> Result<()> {
    let folder = file.parent().unwrap_or(file);
    if let Err(error) = prepare(folder, file) {
        return Ok(terminal::to_stdout(&format!("{error:#}\n"))?);
    }
    let remove = || drop((afterwards == Afterwards::Remove).then(|| fs::remove_file(file)));
    remove();
    terminal::to_stdout("\n")?;
    let mut is_failing = false;
    for text in stdin().lock().split(0) {
        let result = replace(folder, file, &text?);
        if let (Err(error), false) = (&result, is_failing) {
            terminal::warn(&format!("cannot write {}: {error:#}", file.display()));
        }
        is_failing = result.is_err();
    }
    remove();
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
