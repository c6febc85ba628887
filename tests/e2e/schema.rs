//! `ranksnoop schema`, checked against real output by a validator that shares no code with it.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Lab, Outcome, PYTHON, Program, RANKSNOOP, in_tests, ranksnoop, stored};

/// The published schema allows the fields of later releases. Here, each must be described.
const VALIDATE: &str = "
import json, sys, jsonschema
def close(node):
    return {**node, 'additionalProperties': False} if 'properties' in node else node
schema, document = (json.load(open(path), object_hook=close) for path in sys.argv[1:])
jsonschema.Draft202012Validator.check_schema(schema)
for error in jsonschema.Draft202012Validator(schema).iter_errors(document):
    print(error.message)
";

pub fn objections(document: &Value) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, document).unwrap();
    let schema = in_tests("../docs/report.schema.json");
    let output =
        Command::new(PYTHON).args(["-c", VALIDATE, &schema]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_published_schema_is_current() {
    let published = std::fs::read_to_string(in_tests("../docs/report.schema.json")).unwrap();
    assert!(
        ranksnoop(&["schema"]) == (0, published, String::new()),
        "run `cargo run -- schema > docs/report.schema.json`"
    );
}

#[test]
fn reports_follow_the_schema() {
    for case in stored::cases() {
        let mut report = Outcome::of(&[case.into()]).json;
        assert_eq!(objections(&report), "");
        report["verdict"] = json!("fine");
        assert!(objections(&report).contains("'fine'"));
    }
}

#[test]
fn probe_and_audit_follow_the_schema() {
    let (lab, baseline) = (Lab::new(1), in_tests("baselines/schema-1.json"));
    for (command, field) in [
        (&["probe", "--backend", "bootstrap", "--max-bytes", "1K"][..], "probe"),
        (&["audit", "--baseline", &baseline], "baseline"),
    ] {
        let program = Program::new(&[RANKSNOOP]).args(command);
        let program = program.args(&["--format", "json", "--dir", &lab.path("captures")]);
        let document = Outcome::printed_by(&mut lab.spawn(0, program)).json;
        assert!(!document[field].is_null());
        assert_eq!(objections(&document), "");
    }
}
