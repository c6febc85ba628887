//! The user whom root becomes, once it has started a recorder.

use std::ffi::CString;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{self, Gid, Uid, User};

/// The group of a user who is in no user database.
const NO_GROUP: Gid = Gid::from_raw(65534);

#[derive(Clone)]
pub struct Account {
    pub uid: Uid,
    pub gid: Gid,
    /// Compute nodes often know their users by number alone.
    entry: Option<User>,
}

impl Account {
    pub fn with_uid(uid: Uid) -> Result<Self> {
        let entry =
            found(User::from_uid(uid)).with_context(|| format!("cannot look up user {uid}"))?;
        Ok(Self { uid, gid: entry.as_ref().map_or(NO_GROUP, |entry| entry.gid), entry })
    }

    pub fn parse(name_or_uid: &str) -> Result<Self> {
        let text = name_or_uid.trim();
        let uid = match text.parse() {
            Ok(number) if number != u32::MAX => Uid::from_raw(number),
            _ => return Self::named(text)?.context("there is no such user. Give a name or a uid"),
        };
        Self::with_uid(uid)
    }

    pub fn named(name: &str) -> Result<Option<Self>> {
        let entry =
            found(User::from_name(name)).with_context(|| format!("cannot look up user {name}"))?;
        Ok(entry.map(|entry| Self { uid: entry.uid, gid: entry.gid, entry: Some(entry) }))
    }

    pub fn is_listed(&self) -> bool {
        self.entry.is_some()
    }

    /// Gives up root for good. The user cannot debug this process afterwards.
    ///
    /// It must be called before any thread is started.
    pub fn assume(&self) -> Result<()> {
        let switch = || -> Result<()> {
            match &self.entry {
                Some(entry) => unistd::initgroups(&CString::new(entry.name.as_str())?, self.gid)?,
                None => unistd::setgroups(&[])?,
            }
            unistd::setgid(self.gid)?;
            unistd::setuid(self.uid)?;
            Ok(nix::sys::prctl::set_dumpable(false)?)
        };
        switch().with_context(|| format!("cannot become user {}", self.uid))?;
        if let Some(entry) = &self.entry {
            // SAFETY: there is no other thread yet.
            unsafe {
                std::env::set_var("HOME", &entry.dir);
                std::env::set_var("USER", &entry.name);
                std::env::set_var("LOGNAME", &entry.name);
            }
        }
        Ok(())
    }
}

/// A minimal image has no /etc/passwd, and so no users.
fn found(entry: nix::Result<Option<User>>) -> nix::Result<Option<User>> {
    if entry == Err(Errno::ENOENT) { Ok(None) } else { entry }
}
