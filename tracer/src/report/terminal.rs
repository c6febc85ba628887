//! Writing to a terminal or a log. Colour is dropped where it is not wanted.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use anstyle::{AnsiColor, Style};
use nix::sys::termios::{OutputFlags, tcgetattr};

use super::fold;

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const RED: Style = AnsiColor::Red.on_default().bold();
pub const YELLOW: Style = AnsiColor::Yellow.on_default().bold();
pub const GREEN: Style = AnsiColor::Green.on_default().bold();
pub const CYAN: Style = AnsiColor::Cyan.on_default().bold();

/// Text from a traced process or a stranger's capture, with nothing left that a terminal obeys.
pub fn inert(text: &str) -> String {
    let steers = |c: char| {
        c.is_control()
            || matches!(c, '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars()
        .map(|c| if steers(c) { c.escape_default().to_string() } else { c.into() })
        .collect()
}

fn labelled(style: Style, label: &str, text: &str) -> String {
    text.lines()
        .map(|line| format!("{style}ranksnoop{label}:{style:#} {}\n", inert(line)))
        .collect()
}

pub fn error(text: &str) -> String {
    labelled(RED, ": error", text)
}

pub fn warning(text: &str) -> String {
    labelled(YELLOW, ": warning", text)
}

pub fn notice(text: &str) -> String {
    labelled(BOLD, "", text)
}

pub fn debug(text: &str) -> String {
    labelled(DIM, ": debug", text)
}

pub fn warn(text: &str) {
    to_stderr(&warning(text));
}

/// The width of `stream`, if it is a terminal that has one.
pub fn columns(stream: impl AsFd) -> Option<usize> {
    terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into())
}

/// In one write, so that it does not mix with the job's lines. A closed stderr is no error.
pub fn to_stderr(styled: &str) {
    let mut stderr = io::stderr();
    let mut text = for_stream(styled, &stderr);
    if stderr.is_terminal() {
        text = on_lines_of_its_own(&text, &stderr);
    }
    let _ = stderr.write_all(text.as_bytes());
}

/// The job shares the terminal. It may be in the middle of a line, or have made the terminal raw.
fn on_lines_of_its_own(text: &str, terminal: impl AsFd) -> String {
    let text = match columns(&terminal) {
        // A line's worth of spaces spills onto the next line unless it starts in the first column.
        // Asking where the cursor is would take the answer from the job's input.
        Some(columns) => format!("{:columns$}\r{}", "", fold::lines(text, columns)),
        None => text.into(),
    };
    let returns = OutputFlags::OPOST | OutputFlags::ONLCR;
    match tcgetattr(terminal) {
        Ok(modes) if !modes.output_flags.contains(returns) => text.replace('\n', "\r\n"),
        _ => text,
    }
}

/// As [`to_stdout`], for text that people read: on a terminal it is folded to fit.
pub fn show(styled: &str) -> io::Result<()> {
    match columns(io::stdout()) {
        Some(columns) => to_stdout(&fold::lines(styled, columns)),
        None => to_stdout(styled),
    }
}

/// A reader that has gone, as under `| head`, is no error.
pub fn to_stdout(styled: &str) -> io::Result<()> {
    match io::stdout().write_all(for_stream(styled, &io::stdout()).as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn for_stream(styled: &str, stream: &impl anstream::stream::RawStream) -> String {
    match anstream::AutoStream::choice(stream) {
        anstream::ColorChoice::Never => plain(styled),
        _ => styled.into(),
    }
}

pub fn plain(styled: &str) -> String {
    anstream::adapter::strip_str(styled).to_string()
}
