//! The files whose code a process has mapped.
//!
//! They are opened through the mapping and never by name, so a container's paths need no
//! resolving, and nothing that the job has not mapped can be put in their place.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;

use crate::job_files::Root;
use crate::proc::{Handle, path_of};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Mapping {
    addresses: Range<u64>,
    offset: u64,
    /// The kernel passes over memory that is shared or writable.
    takes_probes: bool,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MappedFile {
    /// As the process names it.
    pub path: String,
    mappings: Vec<Mapping>,
}

pub fn of(process: &Handle) -> Vec<MappedFile> {
    let maps = process.text("maps").unwrap_or_default();
    let mut files = BTreeMap::new();
    for (identity, path, mapping) in maps.lines().filter_map(parse) {
        let new = || MappedFile { path: path.into(), mappings: Vec::new() };
        files.entry(identity).or_insert_with(new).mappings.push(mapping);
    }
    files.into_values().collect()
}

fn parse(line: &str) -> Option<([&str; 2], &str, Mapping)> {
    let (range, rest) = line.split_once(' ')?;
    if rest.as_bytes().get(2) != Some(&b'x') {
        return None;
    }
    let [access, offset, device, inode, path] = rest.splitn(5, ' ').collect::<Vec<_>>()[..] else {
        return None;
    };
    let (number, (start, end)) = (|hex| u64::from_str_radix(hex, 16).ok(), range.split_once('-')?);
    let mapping = Mapping {
        addresses: number(start)?..number(end)?,
        offset: number(offset)?,
        takes_probes: access.ends_with("-xp"),
    };
    (inode != "0").then_some(([device, inode], path.trim_start(), mapping))
}

impl MappedFile {
    /// Where the code at this offset of the file is, if it can be probed there.
    pub fn addresses(&self, offset: u64) -> impl Iterator<Item = u64> {
        self.mappings.iter().filter(|mapping| mapping.takes_probes).filter_map(move |mapping| {
            let address = mapping.addresses.start.checked_add(offset.checked_sub(mapping.offset)?);
            address.filter(|address| mapping.addresses.contains(address))
        })
    }

    /// The file, not yet opened. It fails if the mappings have changed since they were listed.
    pub fn place(&self, process: &Handle) -> io::Result<File> {
        let mut place = Err(io::Error::from_raw_os_error(libc::ENOENT));
        for Mapping { addresses: Range { start, end }, .. } in &self.mappings {
            let link = process.path(&format!("map_files/{start:x}-{end:x}"));
            place = place.or_else(|_| open_with(libc::O_PATH, link));
        }
        place
    }
}

fn open_with(flags: i32, path: std::path::PathBuf) -> io::Result<File> {
    File::options().read(true).custom_flags(flags).open(path)
}

/// Opens a plain file. A network file system may refuse root what it allows the job.
pub fn open(place: &File, process: &Handle) -> io::Result<File> {
    // Otherwise the file's owner could hold the call up with a lease.
    let open = || open_with(libc::O_NONBLOCK, path_of(place));
    open().or_else(|error| Root::of(process)?.with_rights(open).unwrap_or(Err(error)))
}
