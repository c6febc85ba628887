//! Hostile and mishandled files, given to the real `ranksnoop report`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Outcome, RANKSNOOP, in_tests, stored};

/// The kernel holds the command to these, so a busy machine changes nothing.
const MOST_MEMORY_KIB: u32 = 128 << 10;
const MOST_CPU_SECONDS: u32 = 5;
const TICK: &str = "{\"t\":1,\"event\":\"tick\"}\n";

/// The text of a real capture, which shows `port-race`.
fn stored() -> String {
    stored::texts(in_tests("captures/format-1/self-connect")).remove(0)
}

fn packed(text: &str) -> Vec<u8> {
    zstd::bulk::compress(text.as_bytes(), 3).unwrap()
}

/// A real capture that goes on with `unit`, over and over, for `gibibytes` when unpacked.
fn bomb(unit: &str, gibibytes: usize) -> Vec<u8> {
    let mebibyte = packed(&unit.repeat((1 << 20) / unit.len()));
    [packed(&stored()), mebibyte.repeat(gibibytes << 10)].concat()
}

/// As a file and through a pipe, it gets status 2 and one line that has `phrase`.
#[track_caller]
fn refused(content: &[u8], phrase: &str) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    for report in [r#""$0" report "$1""#, r#"cat "$1" 2>/dev/null | "$0" report /dev/stdin"#] {
        let script = format!("ulimit -d {MOST_MEMORY_KIB}; ulimit -t {MOST_CPU_SECONDS}; {report}");
        let output =
            Command::new("sh").args(["-ec", &script, RANKSNOOP]).arg(file.path()).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert_eq!((output.status.code(), complaint.lines().count()), (Some(2), 1), "{complaint}");
        assert!(output.stdout.is_empty() && complaint.contains(phrase), "{complaint}");
    }
}

fn report_on(content: &[u8], folder: &Path) -> Outcome {
    fs::write(folder.join("attachment (1).txt"), content).unwrap();
    Outcome::of(&[folder.into()])
}

#[test]
fn a_newer_format_is_refused_at_its_first_line() {
    let newer = [packed("{\"ranksnoop_capture\":1000}\n"), bomb(TICK, 1)].concat();
    refused(&newer, "capture format 1000, and this ranksnoop reads up to");
}

#[test]
fn an_endless_line_is_refused() {
    refused(&bomb("x", 64), "over the limit of 4 MiB");
}

#[test]
fn bombs_of_events_of_blank_lines_and_of_damaged_lines_are_refused() {
    for unit in [TICK, "\n", "x\n"] {
        refused(&bomb(unit, 64), "over 200 times its size");
    }
}

#[test]
fn a_huge_window_is_refused() {
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    encoder.window_log(28).unwrap();
    std::io::Write::write_all(&mut encoder, stored().as_bytes()).unwrap();
    refused(&encoder.finish().unwrap(), "over the limit of 128 MiB");
}

#[test]
fn a_resaved_capture_is_whole_and_a_cut_one_is_marked() {
    let (folder, text) = (tempfile::tempdir().unwrap(), stored());
    let original = report_on(&packed(&text), folder.path());
    let resaved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(report_on(resaved.as_bytes(), folder.path()).json, original.json);
    assert_eq!(original.json["partial"], false);

    let cut = report_on(&text.as_bytes()[..text.len() - 5], folder.path());
    cut.names("port-race", &["node0"]).says(&["a capture ends early"]);
    assert_eq!(cut.json["partial"], true);
}
