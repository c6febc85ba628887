//! Notes what was planted and what was named, for `cargo xtask accuracy`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::RANKSNOOP;

/// Appends a line to the file that `RANKSNOOP_TEST_SCORES` names, if it is set.
pub fn note(folder: &Path, planted: &[&str], whole: &Value) {
    let Some(file) = std::env::var_os("RANKSNOOP_TEST_SCORES") else { return };
    let mut by_host: BTreeMap<String, Vec<PathBuf>> = BTreeMap::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let host = path.file_name().unwrap().to_str().unwrap().split('-').next().unwrap().into();
        by_host.entry(host).or_default().push(path);
    }
    let alone = |paths: &Vec<PathBuf>| {
        let output = Command::new(RANKSNOOP)
            .args(["report", "--format", "json"])
            .args(paths)
            .output()
            .unwrap();
        named(&serde_json::from_slice(&output.stdout).unwrap_or_default(), planted)
    };
    let line = json!({
        "scenario": std::thread::current().name(),
        "planted": planted,
        "all_hosts": named(whole, planted),
        "each_host": by_host.values().map(alone).collect::<Vec<_>>(),
    });
    let mut file = std::fs::OpenOptions::new().append(true).open(file).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// The codes of its faults. A note counts only where a note is the right answer.
fn named(report: &Value, planted: &[&str]) -> Vec<Value> {
    let counts = |finding: &&Value| {
        finding["severity"] != "note" || planted.iter().any(|code| finding["code"] == *code)
    };
    report["findings"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(counts)
        .map(|finding| finding["code"].clone())
        .collect()
}
