//! Says what a long merge is doing: on one line that is redrawn, or in a log now and then.

use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::terminal;

/// Work that is done sooner needs no comment.
const NOTICEABLE: Duration = Duration::from_secs(1);
const BETWEEN_REDRAWS: Duration = Duration::from_millis(100);
const BETWEEN_LOG_LINES: Duration = Duration::from_secs(10);

/// Its line is gone from the terminal once it is dropped.
pub struct Meter(Option<(Sender<String>, JoinHandle<()>)>);

impl Meter {
    pub fn start() -> Self {
        let (tell, steps) = mpsc::channel();
        let columns = terminal::columns(io::stderr());
        let (first, pause) = match columns {
            Some(_) => (NOTICEABLE, BETWEEN_REDRAWS),
            None => (BETWEEN_LOG_LINES, BETWEEN_LOG_LINES),
        };
        let started = Instant::now();
        let draw = move || {
            let (mut step, mut due, mut drawn) = (String::from("finding captures"), first, false);
            loop {
                match steps.recv_timeout(due.saturating_sub(started.elapsed())) {
                    Ok(next) => step = next,
                    Err(RecvTimeoutError::Timeout) => {
                        let line = format!("ranksnoop: {step} ({} s)", started.elapsed().as_secs());
                        match columns {
                            Some(columns) => redraw(&line, columns),
                            None => terminal::to_stderr(&(line + "\n")),
                        }
                        (due, drawn) = (started.elapsed() + pause, true);
                    }
                    Err(RecvTimeoutError::Disconnected) => break,
                }
            }
            columns.filter(|_| drawn).into_iter().for_each(|columns| redraw("", columns));
        };
        // Without a thread, the work goes on unannounced.
        Self(std::thread::Builder::new().spawn(draw).ok().map(|thread| (tell, thread)))
    }

    pub fn show(&self, step: String) {
        if let Some((tell, _)) = &self.0 {
            // It fails only if drawing did.
            let _ = tell.send(step);
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if let Some((tell, thread)) = self.0.take() {
            drop(tell);
            let _ = thread.join();
        }
    }
}

/// With no escape code, so that the plainest terminal shows it.
fn redraw(line: &str, columns: usize) {
    let width = columns.saturating_sub(1);
    let _ = io::stderr().write_all(format!("\r{line:width$.width$}\r").as_bytes());
}
