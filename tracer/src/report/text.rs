//! The report for a terminal, with styles that `terminal` strips where they are not wanted.

use super::section::Section;
use super::terminal::{BOLD, CYAN, DIM, GREEN, RED, YELLOW, inert};
use super::{Report, Verdict};
use crate::rules::{Confidence, Finding, Severity};

pub fn report(report: &Report) -> String {
    let several_hosts = report.hosts.len() > 1;
    let mut text: String = report.sections().iter().map(section).collect();
    let several_jobs = report.has_several_jobs();
    for one in &report.findings {
        let job = if several_jobs {
            format!("  {BOLD}job:    {BOLD:#} {}\n", inert(&one.job))
        } else {
            String::new()
        };
        text += &format!("{}{job}\n", finding(one, several_hosts));
    }
    let style = match report.verdict {
        Verdict::Clean => GREEN,
        Verdict::Faults => RED,
        Verdict::Inconclusive => YELLOW,
    };
    text += &format!("{style}{}:{style:#} {}", report.verdict.name(), inert(&report.summary));
    if let Some(first) = report.findings.first() {
        text += &format!("{DIM}; `ranksnoop explain {}` says more{DIM:#}", first.code);
    }
    text += "\n";
    text.extend(report.remarks.iter().map(|remark| format!("  {}\n", inert(remark))));
    text
}

pub fn finding(finding: &Finding, several_hosts: bool) -> String {
    let (style, severity) = match finding.severity {
        Severity::Error => (RED, "error"),
        Severity::Warning => (YELLOW, "warning"),
        Severity::Note => (CYAN, "note"),
    };
    let likely = if finding.confidence == Confidence::Likely { " (likely)" } else { "" };
    let mut text = format!(
        "{style}{severity}[{}]{likely}:{style:#} {BOLD}{}{BOLD:#}\n",
        finding.code,
        inert(&finding.summary)
    );
    for evidence in &finding.evidence {
        let time =
            if evidence.time < 0.0 { "before".into() } else { format!("{:.3}s", evidence.time) };
        let host =
            if several_hosts { format!("{}: ", inert(&evidence.host)) } else { String::new() };
        text += &format!("  {DIM}{time:<8}{DIM:#} {host}{}\n", inert(&evidence.text));
    }
    let then = finding.consequences.iter().map(|consequence| ("then:", consequence));
    let cause = finding.cause.iter().map(|cause| ("cause:", cause));
    let confirm = finding.to_confirm.iter().map(|step| ("next:", step));
    for (label, line) in then.chain(cause).chain([("fix:", &finding.fix)]).chain(confirm) {
        text += &format!("  {BOLD}{label:<8}{BOLD:#} {}\n", inert(line));
    }
    text
}

pub fn section(section: &Section) -> String {
    let header: Vec<String> = section.columns.iter().map(|column| (*column).into()).collect();
    let rows: Vec<Vec<_>> = [&header]
        .into_iter()
        .chain(&section.rows)
        .map(|row| row.iter().map(|cell| inert(cell)).collect())
        .collect();
    let pad = |(column, cell): (usize, &String)| {
        let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        if section.is_numeric(column) {
            format!("{cell:>width$}")
        } else {
            format!("{cell:<width$}")
        }
    };
    let table = rows
        .iter()
        .filter(|_| !section.rows.is_empty())
        .map(|row| row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  "));
    let lines = section
        .before
        .iter()
        .map(|line| inert(line))
        .chain(table)
        .chain(section.after.iter().map(|line| inert(line)));
    let body: String = lines.map(|line| format!("  {}\n", line.trim_end())).collect();
    format!("{BOLD}{}{BOLD:#}\n{body}\n", inert(&section.title))
}
