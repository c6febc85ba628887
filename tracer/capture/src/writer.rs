//! Writes a capture as a series of complete zstd frames, so that any prefix of them opens.
//!
//! The writer may be root, and the file may come to be somebody else's. So its bytes, its mode and
//! its path are never taken on trust once it exists.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::Serialize;
use sha2::{Digest, Sha256};

use super::thinning::{Cut, Thinning};
use super::{Event, Header};

pub struct Writer {
    file: Hashed<File>,
    /// Held open, since its path may come to lead elsewhere.
    folder: File,
    name: String,
    path: PathBuf,
    thinning: Thinning,
}

/// Frames are kept small, so that the size limit is checked often.
const EVENTS_PER_FRAME: usize = 1024;

impl Writer {
    /// Creates `HOST-TIME-RANDOM.jsonl.zst` in `dir`.
    pub fn create(dir: &Path, host: &str, header: &Header, limit: u64) -> io::Result<Self> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let time = header.wall_clock.strftime("%Y%m%dT%H%M%SZ");
        let name = format!("{}-{time}-{}.jsonl.zst", host.trim_matches('.'), header.id);
        let name = name.replace(|c| !plain(c), "_");
        let folder = File::options().read(true).custom_flags(libc::O_PATH).open(dir)?;
        let path = dir.join(&name);
        let mut file = Hashed::new(File::create_new(&path)?);
        file.write_all(&frame(&[header])?).inspect_err(|_| drop(std::fs::remove_file(&path)))?;
        Ok(Self { file, folder, name, path, thinning: Thinning::new(limit) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write(&mut self, events: &[Event]) -> io::Result<()> {
        for events in events.chunks(EVENTS_PER_FRAME) {
            self.file.write_all(&frame(events)?)?;
            events.iter().for_each(|event| self.thinning.note(event));
            if let Some(cut) = self.thinning.cut(self.file.size) {
                self.apply(cut)?;
            }
        }
        Ok(())
    }

    /// Through a copy, so that the file opens at every moment.
    fn apply(&mut self, Cut { head, bridge, tail }: Cut) -> io::Result<()> {
        let folder = PathBuf::from(format!("/proc/self/fd/{}", self.folder.as_raw_fd()));
        // The umask applies, as it did to the first file. Readers pass over this prefix.
        let mode = Permissions::from_mode(0o666);
        let mut copy = Hashed::new(
            tempfile::Builder::new().prefix("._").permissions(mode).tempfile_in(&folder)?,
        );
        self.file.inner.rewind()?;
        let mut old = Hashed::new(&self.file.inner);
        io::copy(&mut (&mut old).take(head), &mut copy)?;
        copy.write_all(&frame(&bridge)?)?;
        io::copy(&mut (&mut old).take(tail - head), &mut io::sink())?;
        io::copy(&mut (&mut old).take(self.file.size - tail), &mut copy)?;
        if old.hash.finalize() != self.file.hash.clone().finalize() {
            return Err(io::Error::other("something else has changed it"));
        }
        let Hashed { inner, hash, size } = copy;
        self.file = Hashed { inner: inner.persist(folder.join(&self.name))?, hash, size };
        Ok(())
    }
}

/// A file, with the hash and the count of the bytes that have passed to or from it.
struct Hashed<F> {
    inner: F,
    hash: Sha256,
    size: u64,
}

impl<F> Hashed<F> {
    fn new(inner: F) -> Self {
        Self { inner, hash: Sha256::new(), size: 0 }
    }

    fn passed(&mut self, bytes: &[u8]) -> usize {
        self.hash.update(bytes);
        self.size += bytes.len() as u64;
        bytes.len()
    }
}

impl<F: Read> Read for Hashed<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.inner.read(buffer).map(|length| self.passed(&buffer[..length]))
    }
}

impl<F: Write> Write for Hashed<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner.write(bytes).map(|length| self.passed(&bytes[..length]))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

fn frame(values: &[impl Serialize]) -> io::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for value in values {
        serde_json::to_writer(&mut lines, value)?;
        lines.push(b'\n');
    }
    let mut compressor = zstd::bulk::Compressor::new(1)?;
    compressor.include_checksum(true)?;
    compressor.compress(&lines)
}
