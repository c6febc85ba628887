//! Medians with their uncertainty.

use std::fmt;

const RESAMPLES: usize = 2000;

pub fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// A median, and its 95% bootstrap interval.
pub struct Estimate(f64, [f64; 2]);

impl Estimate {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let (values, mut dice) = (Vec::from_iter(values), fastrand::Rng::with_seed(1));
        let mut resample =
            || Vec::from_iter(values.iter().map(|_| values[dice.usize(..values.len())]));
        let mut medians: Vec<_> = (0..RESAMPLES).map(|_| median(&resample())).collect();
        medians.sort_by(f64::total_cmp);
        Self(median(&values), [medians[RESAMPLES / 40], medians[RESAMPLES - 1 - RESAMPLES / 40]])
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self(middle, [low, high]), digits) = (self, f.precision().unwrap_or(3));
        write!(f, "{middle:.digits$} ({low:.digits$} to {high:.digits$})")
    }
}

/// The start of a table in Markdown.
pub fn heading(title: &str, columns: &[&str]) {
    println!("\n## {title}\n\n| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
