//! The shipped alert rules, and the metrics that they are about, as Prometheus's promtool sees them.

use std::fs;

use crate::support::{Lab, Program, in_tests, provided, squatter, wait_until};

fn rules() -> String {
    in_tests("../deploy/prometheus/alerts.yaml")
}

fn promtool(lab: &Lab, arguments: &str) -> String {
    let unpacked = provided("RANKSNOOP_TEST_PROMETHEUS").remove(0);
    lab.sh(0, &format!("{}/usr/bin/promtool {arguments} 2>&1", unpacked.display()))
}

#[test]
fn each_alert_fires_when_it_should_and_no_sooner() {
    let lab = Lab::new(1);
    assert!(promtool(&lab, &format!("check rules {}", rules())).contains("SUCCESS"));
    let cases = in_tests("programs/alerts_test.yaml");
    assert!(promtool(&lab, &format!("test rules {cases}")).contains("SUCCESS"));
}

#[test]
fn watch_writes_valid_metrics_and_all_that_the_alerts_name() {
    let lab = Lab::new(1);
    let file = lab.path("watch.prom");
    let mut watch = lab.watch(0, &["--metrics", &file]);

    // Only a job that outlives its fault has findings of its own.
    let _squatter = lab.outsider(0, squatter(29500));
    let bind = "try: socket.create_server(('', 29500))\nfinally: time.sleep(3600)";
    let job = Program::python(&(lab.gate("go") + bind));
    let _job = lab.spawn(0, job.env("RANK", 0).env("WORLD_SIZE", 1).env("MASTER_PORT", 29500));
    watch.wait_for("found a job");
    lab.open_gate();
    let metrics = || fs::read_to_string(&file).unwrap_or_default();
    wait_until("it has a finding", || metrics().contains("training_job=\""), || watch.output());

    assert_eq!(promtool(&lab, &format!("check metrics <{file}")), "");
    let (rules, metrics) = (fs::read_to_string(rules()).unwrap(), metrics());
    let words = rules.split(|c: char| !c.is_ascii_lowercase() && c != '_');
    let named = Vec::from_iter(words.filter(|word| word.starts_with("ranksnoop_")));
    assert!(!named.is_empty());
    for name in named {
        let has_sample = metrics.lines().any(|line| line.split(['{', ' ']).next() == Some(name));
        assert!(has_sample, "no {name} in:\n{metrics}");
    }
}
