//! Hostile and mishandled files, given to the real `ranksnoop report`.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{Outcome, RANKSNOOP, in_tests, ranksnoop, stored};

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

/// Runs `script` in a folder with the two captures of a stored run, `a.jsonl.zst` and `b.jsonl.zst`,
/// and reports on that folder as a user who is not root.
fn report_after(case: &str, script: &str) -> serde_json::Value {
    let root = tempfile::tempdir().unwrap();
    let script = format!(
        "umask 022; chmod 755 .; cp {RANKSNOOP} .; mkdir given away; cd given
         cp {0}/node0* a.jsonl.zst; cp {0}/node1* b.jsonl.zst; {script}
         exec setpriv --reuid=65534 --regid=65534 --clear-groups ../ranksnoop report --format json .",
        in_tests(&format!("captures/format-1/{case}"))
    );
    let output = Command::new("sh").args(["-ec", &script]).current_dir(&root).output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

#[test]
fn captures_are_read_however_they_were_gathered() {
    for case in ["healthy-torchrun", "gloo-loopback"] {
        let expected = report_after(case, "true");
        assert_eq!(expected["hosts"].as_array().unwrap().len(), 2);
        for script in [
            "gzip b.jsonl.zst",
            "mv b.jsonl.zst ../away; ln -s ../away node1; ln -s .. ../away/up",
            "cat a.jsonl.zst b.jsonl.zst >all; rm *.zst",
            "gzip *; cat *.gz >all; rm *.gz",
            "echo '{\"loss\":1}' >metrics.jsonl; echo junk >._b.jsonl.zst; touch notes.txt",
        ] {
            assert_eq!(report_after(case, script), expected, "{script}");
        }
    }
}

#[test]
fn what_cannot_be_read_is_named_and_forbids_clean() {
    for (script, name) in [
        (": >b.jsonl.zst", "b.jsonl.zst"),
        ("echo garbled >b.jsonl.zst", "b.jsonl.zst"),
        ("rm b.*; : >b.jsonl", "b.jsonl"),
        ("rm b.*; echo garbled | gzip >b.jsonl.gz", "b.jsonl.gz"),
        ("chmod 600 b.jsonl.zst", "b.jsonl.zst"),
        ("mkdir -m 700 node1; mv b.* node1", "node1"),
        ("rm b.*; ln -s /nowhere node1", "node1"),
    ] {
        let report = report_after("healthy-torchrun", script);
        assert_eq!(report["verdict"], "inconclusive", "{script}");
        assert_eq!(report["unread"][0]["path"], format!("./{name}"), "{script}");
        assert_eq!((&report["hosts"][0], &report["partial"]), (&"node0".into(), &true.into()));
        assert!(report["remarks"][0].as_str().unwrap().contains(name));
    }
}

#[test]
fn no_output_option_overwrites_a_capture_or_a_baseline() {
    let folder = tempfile::tempdir().unwrap();
    let baseline = fs::read(in_tests("baselines/schema-1.json")).unwrap();
    let files =
        [("a.jsonl.zst", packed(&stored())), ("renamed", stored().into()), ("base", baseline)];
    let case = in_tests("captures/format-1/self-connect");
    for (name, content) in files {
        let (path, link) = (folder.path().join(name), folder.path().join(format!("{name}-link")));
        fs::write(&path, &content).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        for command in [
            "report -o",
            "attach --all -o",
            "attach --all --log",
            "probe -o",
            "audit -o",
            "trace -o",
        ] {
            for target in [&path, &link] {
                // In a namespace of its own, in case a command goes ahead.
                let mut run = Command::new("unshare");
                run.args(["--net", "--pid", "--fork", "--mount-proc", "timeout", "20", RANKSNOOP]);
                run.args(command.split(' ')).arg(target).current_dir(&folder);
                let takes_more = ["report", "trace"].iter().any(|name| command.starts_with(name));
                let output = run.args(takes_more.then_some(&case)).output().unwrap();
                let complaint = String::from_utf8_lossy(&output.stderr);
                assert!(complaint.contains("which would be lost"), "{command}: {complaint}");
                assert_eq!((output.status.code(), &fs::read(&path).unwrap()), (Some(2), &content));
            }
        }
    }
    let earlier = folder.path().join("report.json").display().to_string();
    for _ in 0..2 {
        assert_eq!(ranksnoop(&["report", "--format", "json", "-o", &earlier, &case]).0, 1);
    }
}
