//! Adds up what the end-to-end scenarios planted and what was named.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Deserialize;
use xshell::Shell;

/// A line that `tests/e2e/support/scores.rs` wrote.
#[derive(Deserialize)]
struct Scenario {
    scenario: String,
    planted: Vec<String>,
    all_hosts: Vec<String>,
    each_host: Vec<Vec<String>>,
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Right,
    /// Nothing, or only some of what was planted.
    Unnamed,
    /// Something that was not planted.
    Wrong,
}

impl Scenario {
    fn grade(&self, named: &[String]) -> Grade {
        match self.planted.iter().all(|code| named.contains(code)) {
            _ if named.iter().any(|code| !self.planted.contains(code)) => Grade::Wrong,
            true => Grade::Right,
            false => Grade::Unnamed,
        }
    }

    fn together(&self) -> Grade {
        self.grade(&self.all_hosts)
    }

    fn alone(&self) -> impl Iterator<Item = Grade> {
        self.each_host.iter().map(|named| self.grade(named))
    }
}

/// Has the tests that `sh` runs from now on write their scores to a new file.
pub fn begin(sh: &Shell) -> Result<PathBuf> {
    let file = sh.current_dir().join("target/accuracy.jsonl");
    sh.write_file(&file, "")?;
    sh.set_var("RANKSNOOP_TEST_SCORES", &file);
    Ok(file)
}

/// Prints the table, and fails on a false alarm, or on a wrong name from all hosts.
pub fn conclude(scores: &str) -> Result<()> {
    let all = scores.lines().map(serde_json::from_str).collect::<Result<Vec<Scenario>, _>>()?;
    let (healthy, faulty): (Vec<_>, Vec<_>) = all.iter().partition(|one| one.planted.is_empty());
    println!("\n{:<32} right wrong not named", format!("{} runs with a fault", faulty.len()));
    let row = |title: &str, grades: Vec<Grade>| {
        let [right, wrong, unnamed] = [Grade::Right, Grade::Wrong, Grade::Unnamed]
            .map(|grade| grades.iter().filter(|one| **one == grade).count());
        println!("  {title:<30} {right:>5} {wrong:>5} {unnamed:>9}");
    };
    row("from all hosts", faulty.iter().map(|one| one.together()).collect());
    row("from the best single host", faulty.iter().filter_map(|one| one.alone().min()).collect());
    row("from each host alone", faulty.iter().flat_map(|one| one.alone()).collect());
    let alarms =
        |is_false: fn(&Scenario) -> bool| healthy.iter().filter(|one| is_false(one)).count();
    println!(
        "{} look-alikes: {} false alarms from all hosts, {} from any single host",
        healthy.len(),
        alarms(|one| one.together() == Grade::Wrong),
        alarms(|one| one.alone().any(|grade| grade == Grade::Wrong))
    );

    let wrong: Vec<_> = all
        .iter()
        .filter(|one| one.alone().chain([one.together()]).any(|grade| grade == Grade::Wrong))
        .collect();
    for one in &wrong {
        println!(
            "{}: planted {:?}, named {:?}, and by each host {:?}",
            one.scenario, one.planted, one.all_hosts, one.each_host
        );
    }
    // One host may see nothing but a true consequence of another's fault.
    let failed =
        wrong.iter().filter(|one| one.planted.is_empty() || one.together() == Grade::Wrong).count();
    ensure!(failed == 0, "{failed} runs had a wrong diagnosis or a false alarm");
    Ok(())
}
