//! Writes a capture on a thread of its own, so that a folder which hangs holds nobody up for long.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result};

use ranksnoop_capture::{Event, Header, Writer};

const PATIENCE: Duration = Duration::from_secs(10);
/// Waiting to be written. With more, it waits for the folder.
const MOST_BATCHES: usize = 32;

pub struct WriterThread {
    batches: Sender<Vec<Event>>,
    results: Receiver<io::Result<()>>,
    waiting: usize,
}

impl WriterThread {
    /// Also gives the capture's path.
    pub fn start(dir: &Path, host: String, header: Header, limit: u64) -> Result<(Self, PathBuf)> {
        let mut writer = in_folder(dir, move |dir| {
            Writer::create(&dir, &host, &header, limit).with_context(|| {
                format!(
                    "cannot write a capture in {}. Name another folder with --dir",
                    dir.display()
                )
            })
        })?;
        let (path, (batches, inbox), (outbox, results)) =
            (writer.path().into(), mpsc::channel::<Vec<_>>(), mpsc::channel());
        std::thread::spawn(move || {
            inbox.iter().try_for_each(|batch| outbox.send(writer.write(&batch)))
        });
        Ok((Self { batches, results, waiting: 0 }, path))
    }

    /// With `wait`, it returns once everything is in the file.
    pub fn write(&mut self, batch: Vec<Event>, wait: bool) -> io::Result<()> {
        self.waiting += usize::from(self.batches.send(batch).is_ok());
        while self.waiting > 0 {
            let must_wait = wait || self.waiting > MOST_BATCHES;
            match self.results.recv_timeout(if must_wait { PATIENCE } else { Duration::ZERO }) {
                Ok(result) => result?,
                Err(RecvTimeoutError::Timeout) if !must_wait => break,
                Err(_) => return Err(io::Error::other("its folder does not respond")),
            }
            self.waiting -= 1;
        }
        Ok(())
    }
}

/// Makes sure of the folder for captures, and gives its full path.
pub fn prepare(dir: &Path) -> Result<PathBuf> {
    in_folder(dir, |dir| try_folder(&dir).and_then(|()| Ok(dir.canonicalize()?)))
}

/// Does the work, or gives up on a folder that hangs.
pub fn in_folder<T: Send + 'static>(
    dir: &Path,
    work: impl FnOnce(PathBuf) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (own, (deliver, result)) = (dir.to_owned(), mpsc::channel());
    std::thread::spawn(move || drop(deliver.send(work(own))));
    let result = result.recv_timeout(PATIENCE).ok();
    result.with_context(|| {
        format!("{} does not respond. Name a local folder with --dir", dir.display())
    })?
}

/// Creates the folder for captures, and proves that a file can be made in it.
pub fn try_folder(dir: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(dir).and_then(|()| tempfile::tempfile_in(dir));
    written.map(drop).with_context(|| {
        format!("cannot write captures to {}. Name a writable folder with --dir", dir.display())
    })
}
