//! Writes a capture as a series of complete zstd frames, so that any prefix of them opens.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::thinning::Cut;
use super::{Event, Header, LossStage, Thinning};

pub struct Writer {
    file: File,
    path: PathBuf,
    size: u64,
    thinning: Thinning,
}

/// Frames are kept small, so that the size limit is checked often.
const EVENTS_PER_FRAME: usize = 1024;

impl Writer {
    /// Creates `HOST-TIME-RANDOM.jsonl.zst` in `dir`.
    pub fn create(dir: &Path, host: &str, header: &Header, limit: u64) -> io::Result<Self> {
        let plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        let host = host.replace(|c| !plain(c), "_");
        let time = header.wall_clock.strftime("%Y%m%dT%H%M%SZ");
        let path = dir.join(format!("{}-{time}-{}.jsonl.zst", host.trim_matches('.'), header.id));
        let (mut file, first) = (File::create_new(&path)?, frame(&[header])?);
        file.write_all(&first).inspect_err(|_| drop(std::fs::remove_file(&path)))?;
        Ok(Self {
            file,
            path,
            size: first.len() as u64,
            thinning: Thinning::new(limit, LossStage::SizeLimit),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write(&mut self, events: &[Event]) -> io::Result<()> {
        for events in events.chunks(EVENTS_PER_FRAME) {
            let bytes = frame(events)?;
            self.file.write_all(&bytes)?;
            self.size += bytes.len() as u64;
            events.iter().for_each(|event| self.thinning.note(event));
            if let Some(cut) = self.thinning.cut(self.size) {
                self.apply(cut)?;
            }
        }
        Ok(())
    }

    /// Through a copy, so that the file opens at every moment.
    fn apply(&mut self, Cut { head, bridge, tail }: Cut) -> io::Result<()> {
        let mut copy =
            tempfile::NamedTempFile::new_in(self.path.parent().unwrap_or(Path::new(".")))?;
        copy.as_file().set_permissions(self.file.metadata()?.permissions())?;
        self.file.rewind()?;
        io::copy(&mut (&self.file).take(head), &mut copy)?;
        copy.write_all(&frame(&bridge)?)?;
        self.file.seek(SeekFrom::Start(tail))?;
        io::copy(&mut self.file, &mut copy)?;
        self.file = copy.persist(&self.path)?;
        self.size = self.file.stream_position()?;
        Ok(())
    }
}

fn frame(values: &[impl Serialize]) -> io::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for value in values {
        serde_json::to_writer(&mut lines, value)?;
        lines.push(b'\n');
    }
    zstd::bulk::compress(&lines, 1)
}
