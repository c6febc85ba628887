//! Keeps the working folder within `--keep`, on a thread of its own, since the folder may hang.
//!
//! The user whose captures take the most loses the oldest first, so that one user's jobs cannot
//! push out another's. Other nodes may write to the folder too.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant, SystemTime};

/// An open capture is written each second. This allows for clocks that differ, and for NFS's caches.
const MAY_BE_OPEN: Duration = Duration::from_secs(10 * 60);
/// What other nodes write is known only from a listing.
const BETWEEN_LISTINGS: Duration = Duration::from_secs(60);

enum News {
    Closed(PathBuf, u64),
    /// What this node's open captures take.
    Open(u64),
}

pub struct Retention(Sender<News>);

struct Keeper {
    keep: u64,
    /// What this node has closed within [`MAY_BE_OPEN`].
    closed: HashMap<PathBuf, Instant>,
    open_bytes: u64,
    /// What all other captures take.
    other_bytes: u64,
    listed: Instant,
}

#[derive(Default)]
struct Holding {
    bytes: u64,
    /// Newest first, each with what it takes.
    deletable: Vec<(SystemTime, u64, PathBuf)>,
}

impl Retention {
    pub fn start(keep: u64) -> Self {
        let (closed, open_bytes, other_bytes) = Default::default();
        let mut keeper = Keeper { keep, closed, open_bytes, other_bytes, listed: Instant::now() };
        keeper.delete(keep, keep);
        let (sender, inbox) = mpsc::channel();
        std::thread::spawn(move || {
            while let Ok(first) = inbox.recv() {
                [first].into_iter().chain(inbox.try_iter()).for_each(|news| keeper.note(news));
                keeper.trim();
            }
        });
        Self(sender)
    }

    pub fn note_closed(&self, capture: PathBuf, size: u64) {
        let _ = self.0.send(News::Closed(capture, footprint(size)));
    }

    pub fn note_open(&self, sizes: impl Iterator<Item = u64>) {
        let _ = self.0.send(News::Open(sizes.map(footprint).sum()));
    }
}

impl Keeper {
    fn note(&mut self, news: News) {
        match news {
            News::Open(bytes) => self.open_bytes = bytes,
            News::Closed(capture, bytes) => {
                self.closed.insert(capture, Instant::now());
                self.open_bytes = self.open_bytes.saturating_sub(bytes);
                self.other_bytes += bytes;
            }
        }
    }

    /// It begins early, because open captures grow in between.
    fn trim(&mut self) {
        let most = self.keep / 16 * 15;
        if self.open_bytes + self.other_bytes > most || self.listed.elapsed() >= BETWEEN_LISTINGS {
            self.delete(most, self.keep / 8 * 7);
        }
    }

    /// If the captures take over `most`, deletes until they take `goal`.
    fn delete(&mut self, most: u64, goal: u64) {
        self.closed.retain(|_, at| at.elapsed() < 2 * MAY_BE_OPEN);
        let users =
            children(Path::new("")).filter(|user| user.to_string_lossy().parse::<u32>().is_ok());
        let mut holdings: Vec<_> = users.map(|user| self.holding(&user)).collect();
        let mut total: u64 = holdings.iter().map(|holding| holding.bytes).sum();
        let goal = if total > most { goal } else { total };
        while total > goal {
            let can_give = holdings.iter_mut().filter(|holding| !holding.deletable.is_empty());
            let Some(largest) = can_give.max_by_key(|holding| holding.bytes) else { break };
            let Some((_, bytes, file)) = largest.deletable.pop() else { break };
            // Another node may have deleted it just now.
            if fs::remove_file(&file).is_ok() || !file.exists() {
                (largest.bytes, total) = (largest.bytes - bytes, total - bytes);
                // These fail while the folder holds anything.
                file.ancestors().skip(1).for_each(|folder| drop(fs::remove_dir(folder)));
            }
        }
        (self.other_bytes, self.listed) = (total.saturating_sub(self.open_bytes), Instant::now());
    }

    fn holding(&self, user: &Path) -> Holding {
        let mut holding = Holding::default();
        for file in children(user).flat_map(|job| children(&job)) {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            // The second is a writer's working copy.
            if !name.ends_with(".jsonl.zst") && !name.starts_with("._") {
                continue;
            }
            let Ok(facts) = file.metadata() else { continue };
            let (bytes, modified) = (footprint(facts.len()), facts.modified());
            holding.bytes += bytes;
            let Ok(modified) = modified else { continue };
            let is_old = modified.elapsed().is_ok_and(|age| age >= MAY_BE_OPEN);
            if is_old || self.closed.contains_key(&file) {
                holding.deletable.push((modified, bytes, file));
            }
        }
        holding.deletable.sort_by(|a, b| b.cmp(a));
        holding
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let (entries, folder) = (fs::read_dir(Path::new(".").join(folder)), folder.to_owned());
    entries.into_iter().flatten().flatten().map(move |entry| folder.join(entry.file_name()))
}

/// A file's blocks, and two more for the folders that it may have to itself.
fn footprint(size: u64) -> u64 {
    const BLOCK: u64 = 4096;
    size.next_multiple_of(BLOCK) + 2 * BLOCK
}
