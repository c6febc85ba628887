//! Any captures give a report that is safe to print and claims no more than they hold.

use crate::files;
use crate::report::{Report, Verdict, markdown, terminal, text};

/// The input is the text of captures, one after another.
pub fn check(input: &[u8]) {
    let mut texts: Vec<Vec<u8>> = Vec::new();
    for line in input.split_inclusive(|byte| *byte == b'\n') {
        match texts.last_mut() {
            Some(text) if !is_header(line) => text.extend(line),
            _ => texts.push(line.into()),
        }
    }
    let opened = texts.iter().filter_map(|text| files::load(text));
    let captures: Vec<_> = opened.flat_map(|loaded| loaded.captures).collect();
    if captures.is_empty() {
        return;
    }
    let report = Report::of(&captures);
    let complete = !report.partial && report.lost_events.unwrap_or(0) == 0;
    assert!(complete || report.verdict != Verdict::Clean, "clean, from an incomplete recording");
    serde_json::to_string(&report).expect("a report that can be written");
    for page in [without_styles(text::report(&report)), markdown::report(&report, &[])] {
        assert!(!page.contains(|c: char| c.is_control() && c != '\n'), "{page:?}");
    }
}

fn is_header(line: &[u8]) -> bool {
    str::from_utf8(line).is_ok_and(|line| line.contains("\"ranksnoop_capture\""))
}

/// Removes ranksnoop's own styles and, unlike `terminal::plain`, no other escape code.
fn without_styles(styled: String) -> String {
    use terminal::{BOLD, CYAN, DIM, GREEN, RED, YELLOW};
    [RED, YELLOW, GREEN, CYAN, BOLD, DIM].into_iter().fold(styled, |text, style| {
        text.replace(&format!("{style}"), "").replace(&format!("{style:#}"), "")
    })
}
