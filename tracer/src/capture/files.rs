//! Finds the captures among the files and folders that a user names.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Capture;
use super::reader::{read, unpacked};

/// The captures that opened, and a sentence about each file that did not open whole.
#[derive(Default)]
pub struct Loaded {
    pub captures: Vec<Capture>,
    pub problems: Vec<String>,
}

/// Opens files, and the files in folders. Fails only if there is no capture among them.
pub fn load(paths: &[PathBuf]) -> Result<Loaded> {
    load_counting(paths, |_, _| {})
}

/// As [`load`], telling `count` the number of each file that it opens, and how many there are.
pub fn load_counting(paths: &[PathBuf], count: impl Fn(usize, usize)) -> Result<Loaded> {
    let mut loaded = Loaded::default();
    let mut index_by_id = HashMap::new();
    let mut files = Vec::new();
    for path in paths {
        match files_in(path) {
            Ok(found) => files.extend(found),
            Err(error) => {
                loaded.problems.push(format!("cannot read {}: {error:#}", path.display()));
            }
        }
    }
    for (number, file) in (1..).zip(&files) {
        count(number, files.len());
        let (capture, damage) = match open(file) {
            Ok(opened) => opened,
            Err(error) => {
                loaded.problems.push(format!("cannot read {}: {error:#}", file.display()));
                continue;
            }
        };
        let partly = |damage| format!("{} is read only in part: {damage}", file.display());
        loaded.problems.extend(damage.map(partly));
        let next = loaded.captures.len();
        let index = *index_by_id.entry(capture.header.id.clone()).or_insert(next);
        match loaded.captures.get_mut(index) {
            None => loaded.captures.push(capture),
            Some(copy) if copy.events.len() < capture.events.len() => *copy = capture,
            Some(_) => {}
        }
    }
    ensure!(!loaded.captures.is_empty(), loaded.problems.join("\n"));
    Ok(loaded)
}

/// `path` itself, or the captures in the folder and in its subfolders, whatever their names.
fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !fs::metadata(path)?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let (mut files, mut folders) = (Vec::new(), vec![path.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let path = entry.path();
            let named_like_one = entry.file_name().to_string_lossy().ends_with(".jsonl.zst");
            if entry.file_type()?.is_dir() {
                folders.push(path);
            } else if path.is_file() && (named_like_one || starts_like_one(&path)) {
                files.push(path);
            }
        }
    }
    ensure!(!files.is_empty(), "it holds no capture. Give the folder that `--dir` named");
    files.sort();
    Ok(files)
}

fn starts_like_one(path: &Path) -> bool {
    let mut start = Vec::new();
    let read =
        File::open(path).and_then(unpacked).and_then(|text| text.take(512).read_to_end(&mut start));
    read.is_ok() && String::from_utf8_lossy(&start).contains("\"ranksnoop_capture\"")
}

fn open(path: &Path) -> Result<(Capture, Option<String>)> {
    read(File::open(path)?)
}
