//! Finds the captures among the files and folders that a user names.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Result, anyhow, ensure};
use regex_lite::Regex;

use super::reader::{HEADER_MARK, read, unpacked};
use super::{Capture, Unreached};

/// A capture's name, also after a browser has numbered it or somebody has packed it again.
static CAPTURE_NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\.jsonl( ?\(\d+\))?\.zst(\.(gz|xz|bz2|zip))?$").expect("the pattern is valid")
});

#[derive(Default)]
pub struct Loaded {
    pub captures: Vec<Capture>,
    /// What may hold a capture, and could not be read, or only in part.
    pub unread: Vec<Unread>,
    pub unreached: Vec<Unreached>,
}

#[derive(Clone, serde::Serialize, schemars::JsonSchema)]
pub struct Unread {
    /// Null in a redacted report.
    pub path: Option<String>,
    pub reason: String,
}

impl Unread {
    fn new(path: &Path, reason: impl std::fmt::Display) -> Self {
        Self { path: Some(path.display().to_string()), reason: format!("{reason:#}") }
    }
}

impl std::fmt::Display for Unread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let path = self.path.as_deref().unwrap_or("a file whose name is redacted");
        write!(f, "cannot read {path}: {}", self.reason)
    }
}

/// How much of each capture to keep in memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    Whole,
    /// What a [`super::Digest`] keeps.
    Digest,
}

/// Opens files, and the files in folders. Fails only if there is no capture among them.
pub fn load(paths: &[PathBuf], extent: Extent) -> Result<Loaded> {
    load_counting(paths, extent, |_, _| {})
}

/// As [`load`], telling `count` the number of each file that it opens, and how many there are.
pub fn load_counting(
    paths: &[PathBuf],
    extent: Extent,
    count: impl Fn(usize, usize),
) -> Result<Loaded> {
    let mut loaded = Loaded::default();
    let files: Vec<_> = paths.iter().flat_map(|path| files_in(path, &mut loaded.unread)).collect();
    let mut index_by_id = HashMap::new();
    for (number, file) in (1..).zip(&files) {
        count(number, files.len());
        if Unreached::is_at(file) {
            match Unreached::load(file) {
                Ok(hosts) => loaded.unreached.extend(hosts),
                Err(error) => loaded.unread.push(Unread::new(file, error)),
            }
            continue;
        }
        let (captures, damage) =
            match File::open(file).map_err(with_remedy).and_then(|file| read(file, extent)) {
                Ok(opened) => opened,
                Err(error) => {
                    loaded.unread.push(Unread::new(file, error));
                    continue;
                }
            };
        let partly = |damage| Unread::new(file, format!("{damage}, so it is read only in part"));
        loaded.unread.extend(damage.map(partly));
        for capture in captures {
            let next = loaded.captures.len();
            let index = *index_by_id.entry(capture.header.id.clone()).or_insert(next);
            match loaded.captures.get_mut(index) {
                None => loaded.captures.push(capture),
                Some(copy) if length(copy) < length(&capture) => *copy = capture,
                Some(_) => {}
            }
        }
    }
    let unreached = loaded.unreached.iter().map(|one| format!("{} gave no capture", one.host));
    let reasons: Vec<_> = loaded.unread.iter().map(Unread::to_string).chain(unreached).collect();
    ensure!(!loaded.captures.is_empty(), reasons.join("\n"));
    Ok(loaded)
}

fn with_remedy(error: io::Error) -> anyhow::Error {
    if error.kind() != io::ErrorKind::PermissionDenied {
        return error.into();
    }
    anyhow!("{error}. A capture is its owner's, who can share it with `chmod g+r FILE`")
}

/// Which of two copies of a capture has more of it.
fn length(capture: &Capture) -> impl Ord {
    (!capture.cut_off, capture.events.iter().map(|event| event.t).max(), capture.events.len())
}

/// `path` itself, or what may be captures in the folder and below it, also behind links.
fn files_in(path: &Path, unread: &mut Vec<Unread>) -> Vec<PathBuf> {
    let (mut files, mut waiting) = (Vec::new(), vec![path.to_owned()]);
    let (mut visited, unread_before) = (HashSet::new(), unread.len());
    while let Some(next) = waiting.pop() {
        let mut visit = || -> io::Result<()> {
            let metadata = fs::metadata(&next)?;
            if !metadata.is_dir() {
                if next == path || metadata.is_file() && may_be_capture(&next) {
                    files.push(next.clone());
                }
            } else if visited.insert((metadata.dev(), metadata.ino())) {
                for entry in fs::read_dir(&next)? {
                    waiting.push(entry?.path());
                }
            }
            Ok(())
        };
        match visit() {
            // A recorder's working copy comes and goes.
            Err(error)
                if error.kind() == io::ErrorKind::NotFound
                    && next != path
                    && !next.is_symlink() => {}
            Err(error) => unread.push(Unread::new(&next, error)),
            Ok(()) => {}
        }
    }
    if files.is_empty() && unread.len() == unread_before {
        unread.push(Unread::new(path, "it holds no capture. Give the folder that `--dir` named"));
    }
    files.sort();
    files
}

/// Whether a regular file is named like a capture, or starts like one.
pub fn is_capture(path: &Path) -> bool {
    CAPTURE_NAME.is_match(&path.to_string_lossy()) || start_of(path).contains(HEADER_MARK)
}

/// Also an unpacked capture that is empty or garbled. Another program's JSON lines are none.
fn may_be_capture(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let json_lines = name.trim_end_matches(".gz").ends_with(".jsonl");
    // macOS puts such a file of attributes beside each one that it archives.
    !name.starts_with("._")
        && (is_capture(path)
            || Unreached::is_at(path)
            || json_lines && !start_of(path).trim_start().starts_with(['{', '[']))
}

/// Empty if it cannot be read.
fn start_of(path: &Path) -> String {
    let mut start = Vec::new();
    let _ =
        File::open(path).and_then(unpacked).and_then(|text| text.take(512).read_to_end(&mut start));
    String::from_utf8_lossy(&start).into()
}
