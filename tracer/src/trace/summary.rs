//! The table of `-c`.

use std::collections::BTreeMap;

use serde::Serialize;

use ranksnoop_recorder::calls::{Line, Outcome};

#[derive(Default, Serialize)]
struct Row {
    call: String,
    calls: u64,
    errors: u64,
    seconds: f64,
}

#[derive(Default)]
pub struct Summary(BTreeMap<String, Row>);

impl Summary {
    pub fn add(&mut self, line: &Line) {
        let (calls, errors) = match line.outcome {
            Outcome::Returned(_) => (1, 0),
            Outcome::Failed(_) => (1, 1),
            Outcome::Spun { times } => (times, times),
            Outcome::Unfinished if line.library.is_some() => (1, 0),
            Outcome::Unfinished => return,
        };
        let row = self
            .0
            .entry(line.call.clone())
            .or_insert_with(|| Row { call: line.call.clone(), ..Row::default() });
        (row.calls, row.errors) = (row.calls + calls, row.errors + errors);
        row.seconds += line.nanoseconds.unwrap_or(0) as f64 / 1e9;
    }

    pub fn lines(self, json: bool) -> Vec<String> {
        let mut rows: Vec<_> = self.0.into_values().collect();
        rows.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        if json {
            return rows.iter().filter_map(|row| serde_json::to_string(row).ok()).collect();
        }
        let total = Row {
            call: "total".into(),
            calls: rows.iter().map(|row| row.calls).sum(),
            errors: rows.iter().map(|row| row.errors).sum(),
            seconds: rows.iter().fold(0.0, |sum, row| sum + row.seconds),
        };
        let line = |Row { call, calls, errors, seconds }: &Row| {
            let (share, each) =
                (100.0 * seconds / total.seconds.max(1e-9), seconds * 1e6 / (*calls).max(1) as f64);
            let errors = if *errors == 0 { String::new() } else { errors.to_string() };
            format!("{share:6.2} {seconds:11.6} {each:11.0} {calls:9} {errors:>9} {call}")
        };
        let rule = || [6, 11, 11, 9, 9, 16].map(|width| "-".repeat(width)).join(" ");
        let heading = "% time     seconds  usecs/call     calls    errors syscall".into();
        [heading, rule()]
            .into_iter()
            .chain(rows.iter().map(line))
            .chain([rule(), line(&total)])
            .collect()
    }
}
