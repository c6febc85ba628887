//! The folder of captures: `DIR/users/UID/LABEL/`, each user's closed to the others, within a size.
//!
//! No user can write in it, so nothing here meets a path that somebody else has laid. `users` is
//! the working folder, since the account may be unable to pass through those above it.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{fchdir, geteuid};
use rustix::fs::{XattrFlags, setxattr};

use crate::session::account::Account;
use crate::session::journal::{DEFAULT_MAX_BYTES, Journal};
use crate::terminal;
use ranksnoop_capture::Header;

const SMALLEST_LIMIT: u64 = 32 << 10;

pub struct Archive {
    path: PathBuf,
    keep: u64,
    /// The captures that are being written, with the size that each may reach.
    open: HashMap<PathBuf, u64>,
    /// What the others take.
    closed_bytes: u64,
}

impl Archive {
    /// Root makes the folder for `account`, and then becomes it.
    pub fn enter(dir: &Path, keep: u64, account: Option<&Account>) -> Result<Self> {
        let path = std::path::absolute(dir)?.join("users");
        umask(Mode::from_bits_truncate(0o022));
        make_and_enter(&path, account).with_context(|| {
            format!("cannot write captures to {}. Name another folder with --dir", dir.display())
        })?;
        account.iter().try_for_each(|account| account.assume())?;
        let (folder, uid) = (fs::metadata(".")?, geteuid());
        ensure!(
            folder.uid() == uid.as_raw() && folder.mode() & 0o022 == 0,
            "{0} must belong to user {uid}, and be writable by no other. Name another folder with \
             --dir, or run `chown -R {uid} {0}; chmod go-w {0}`",
            path.display()
        );
        let mut archive = Self { path, keep, open: HashMap::new(), closed_bytes: 0 };
        archive.delete_down_to(keep);
        Ok(archive)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn begin(&mut self, uid: u32, label: &str, host: &str, header: Header) -> Result<Journal> {
        let own = PathBuf::from(uid.to_string());
        DirBuilder::new().recursive(true).mode(0o700).create(&own)?;
        if let Err(error) = let_read(&own, uid) {
            terminal::warn(&format!(
                "user {uid} cannot read {}: {error}. Name a folder on a file system with ACLs",
                self.path.join(&own).display()
            ));
        }
        let folder = own.join(label);
        fs::create_dir_all(&folder)?;
        // An open capture cannot be deleted, so each gets a part of what the others have left.
        let unclaimed = (self.keep / 4 * 3).saturating_sub(self.open.values().sum());
        let limit = (unclaimed / 6).clamp(SMALLEST_LIMIT, DEFAULT_MAX_BYTES);
        let journal = Journal::start(&folder, host.into(), header, limit)?;
        self.open.insert(journal.path.clone(), limit);
        Ok(journal)
    }

    pub fn finish(&mut self, capture: &Path) {
        self.open.remove(capture);
        self.closed_bytes += footprint(capture);
        self.trim();
    }

    /// It begins early, because open captures grow in between.
    pub fn trim(&mut self) {
        if self.closed_bytes + self.open_bytes() > self.keep / 16 * 15 {
            self.delete_down_to(self.keep / 8 * 7);
        }
    }

    fn open_bytes(&self) -> u64 {
        self.open.keys().map(|capture| footprint(capture)).sum()
    }

    fn delete_down_to(&mut self, size: u64) {
        let room = size.saturating_sub(self.open_bytes());
        let is_closed_capture = |file: &PathBuf| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            // The second is a working copy, left by a crash unless its folder is in use.
            name.ends_with(".jsonl.zst") && !self.open.contains_key(file)
                || name.starts_with("._")
                    && self.open.keys().all(|open| open.parent() != file.parent())
        };
        let users =
            children(Path::new("")).filter(|user| user.to_string_lossy().parse::<u32>().is_ok());
        let files = users.flat_map(|user| children(&user)).flat_map(|job| children(&job));
        let mut closed: Vec<_> = files
            .filter(is_closed_capture)
            .map(|file| (modified(&file), footprint(&file), file))
            .collect();
        closed.sort();
        self.closed_bytes = closed.iter().map(|(_, bytes, _)| bytes).sum();
        for (_, bytes, file) in closed {
            if self.closed_bytes > room && fs::remove_file(&file).is_ok() {
                self.closed_bytes -= bytes;
                // These fail while the folder holds anything.
                file.ancestors().skip(1).for_each(|folder| drop(fs::remove_dir(folder)));
            }
        }
    }
}

fn make_and_enter(users: &Path, account: Option<&Account>) -> io::Result<()> {
    users.parent().into_iter().try_for_each(fs::create_dir_all)?;
    let is_new = match fs::create_dir(users) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
        made => made.map(|()| true)?,
    };
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let folder = File::options().read(true).custom_flags(flags).open(users)?;
    fchdir(&folder)?;
    // Whoever can write above it may have put another in its place meanwhile.
    match account {
        Some(account) if is_new && fs::read_dir(".")?.next().is_none() => {
            fchown(&folder, Some(account.uid.as_raw()), Some(account.gid.as_raw()))
        }
        _ => Ok(()),
    }
}

/// Sets the POSIX ACL `u::rwx,u:UID:r-x,g::---,m::r-x,o::---`.
fn let_read(folder: &Path, uid: u32) -> io::Result<()> {
    const VERSION: u32 = 2;
    const NOBODY: u32 = u32::MAX;
    if uid == geteuid().as_raw() || uid == 0 {
        return Ok(());
    }
    let entries: [(u16, u16, u32); 5] = [
        (0x01, 7, NOBODY),
        (0x02, 5, uid),
        (0x04, 0, NOBODY),
        (0x10, 5, NOBODY),
        (0x20, 0, NOBODY),
    ];
    let mut acl = Vec::from(VERSION.to_le_bytes());
    for (tag, permissions, id) in entries {
        acl.extend(
            [&tag.to_le_bytes()[..], &permissions.to_le_bytes(), &id.to_le_bytes()].concat(),
        );
    }
    Ok(setxattr(folder, "system.posix_acl_access", &acl, XattrFlags::empty())?)
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let (entries, folder) = (fs::read_dir(Path::new(".").join(folder)), folder.to_owned());
    entries.into_iter().flatten().flatten().map(move |entry| folder.join(entry.file_name()))
}

fn modified(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|file| file.modified()).ok()
}

/// Its blocks, and two more for the folders that it may have to itself.
fn footprint(file: &Path) -> u64 {
    const BLOCK: u64 = 4096;
    file.metadata().map_or(0, |file| file.len().next_multiple_of(BLOCK) + 2 * BLOCK)
}
