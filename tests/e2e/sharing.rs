//! `--redact`, `--save-captures` and `--format markdown`.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::support::cluster::Cluster;
use crate::support::{Outcome, ranksnoop, stored};

/// Names, paths, ids and addresses, found by other means than the redaction's own.
fn secrets(value: &Value, field: &str, found: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            let is_host = value["event"] == "host";
            for (name, value) in fields {
                secrets(value, if is_host && name == "name" { "hostname" } else { name }, found);
            }
        }
        Value::Array(items) => items.iter().for_each(|item| secrets(item, field, found)),
        Value::String(text) => {
            let ip = text.parse().or(text.parse().map(|socket: SocketAddr| socket.ip()));
            let everyones = ["fe80::", "ff00::", "localhost", "/etc/nccl.conf"].contains(&&**text);
            let is_store_key = field.starts_with("key") || field == "prefix";
            let is_path = text.starts_with('/') && !is_store_key;
            match ip {
                _ if everyones => {}
                Ok::<IpAddr, _>(ip) if ip.is_loopback() || ip.is_unspecified() => {}
                Ok(ip) => found.extend([ip.to_string()]),
                _ if is_path || ["hostname", "names", "boot_id", "id"].contains(&field) => {
                    found.insert(text.clone());
                }
                _ => {}
            }
        }
        _ => {}
    }
}

/// What must not change: the findings, and how far each rank and connection got.
fn diagnosis(report: &Outcome) -> Vec<Vec<String>> {
    let columns = [
        ("findings", "code"),
        ("findings", "severity"),
        ("findings", "confidence"),
        ("ranks", "stage"),
        ("connections", "protocol"),
    ];
    let sorted = |(list, field)| {
        let mut cells = report.column(list, field);
        cells.sort();
        cells
    };
    [columns.map(sorted).to_vec(), vec![report.findings()]].concat()
}

#[test]
fn redaction_keeps_every_stored_diagnosis_and_no_secret() {
    for stored in stored::cases() {
        // Some runs are stored redacted, and an alias that stays itself would read as a leak.
        let captures = stored::edited(&stored, |text| text.replace("/dir", "/acme"));
        let case = captures.path().display().to_string();
        let mut hidden = BTreeSet::new();
        for line in stored::texts(&stored).concat().replace("/dir", "/acme").lines() {
            secrets(&serde_json::from_str(line).unwrap(), "", &mut hidden);
        }
        assert!(hidden.len() > 4, "{hidden:?}");

        let folder = tempfile::tempdir().unwrap();
        let saved = folder.path().to_str().unwrap();
        let (status, text, complaint) =
            ranksnoop(&["report", &case, "--redact", "--save-captures", saved]);
        assert_eq!((status, &*complaint), (ranksnoop(&["report", &case]).0, ""));
        let (before, after) = (Outcome::of(&[case.clone().into()]), Outcome::of(&[saved.into()]));
        assert_eq!(diagnosis(&before), diagnosis(&after), "{stored}");
        let lines = |text: &str| text.lines().map(String::from).collect::<BTreeSet<_>>();
        assert_eq!(lines(&text), lines(&after.text));

        let reports = ["text", "json", "markdown", "html"]
            .map(|format| ranksnoop(&["report", &case, "--redact", "--format", format]).1);
        let names = format!("{:?}", stored::entries(saved));
        let shared = reports.concat() + &stored::texts(saved).concat() + &names;
        hidden.retain(|secret| shared.contains(secret));
        assert_eq!(hidden, BTreeSet::new(), "{stored}");
    }
}

#[test]
fn a_cause_that_rests_on_names_survives_redaction() {
    let captures = stored::edited("format-1/gloo-loopback", |text| {
        let text = text.replace("node0", "Socket.lab.acme.org").replace("node1", "master");
        text.replace("/opt/conda", "/home/ada/secret project").replace("train.py", "ada_train.py")
    });
    let (status, text, complaint) =
        ranksnoop(&["report", captures.path().to_str().unwrap(), "--redact"]);
    assert_eq!((status, &*complaint), (1, ""));
    assert!(text.contains("maps its name host1.domain1.domain2.org to 127.0.1.1"), "{text}");
    assert!(text.contains("python program1.py"), "{text}");
}

#[test]
fn scripts_store_keys_and_job_ids_are_in_nothing_that_is_shared() {
    let lab = crate::support::Lab::new(1);
    let script = lab.path("moonshot.py");
    let code = "import torch.distributed as dist; dist.init_process_group('gloo')\n\
        dist.distributed_c10d._get_default_store().set('moonshot/7654321', 'x'); dist.barrier()";
    std::fs::write(&script, code).unwrap();
    let launcher = lab.path("moonshot-launch");
    let options = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-id $SLURM_JOB_ID";
    let line = format!("{} {options} {script}; true", crate::support::torch("torchrun"));
    lab.sh(0, &format!("printf '#!/bin/sh\\n%s\\n' '{line}' >{launcher}; chmod +x {launcher}"));
    let job = crate::support::Program::new(&[&launcher]).env("PMIX_NAMESPACE", "moonshot@1");
    lab.run(0, job.env("SLURM_JOB_ID", 7654321)).succeeds();
    assert!(lab.capture_text(0).contains("moonshot/7654321"));
    std::fs::write(lab.path("captures/moonshot.jsonl.zst"), "").unwrap();

    let (captures, saved) = (lab.path("captures"), lab.path("saved"));
    ranksnoop(&["report", &captures, "--redact", "--save-captures", &saved]);
    Outcome::of(&[saved.clone().into()]).is_clean();
    let mut shared = stored::texts(&saved).concat();
    for format in ["text", "json", "markdown", "html"] {
        let (_, report, warnings) =
            ranksnoop(&["report", &captures, "--redact", "--format", format]);
        shared += &(report + &warnings);
    }
    let is_word = |c: char| c.is_ascii_alphanumeric();
    assert!(
        !shared.contains("moonshot")
            && !shared.split(|c| !is_word(c)).any(|word| word == "7654321")
    );
}

/// A stored run, with the facts that its own hosts gave no occasion for.
fn with_every_kind_of_fact() -> tempfile::TempDir {
    let extras = [
        json!({"t": 1, "event": "lookup", "process": 2, "name": "acmedb.acmecorp",
            "question": "ipv4", "outcome": "found", "milliseconds": 1}),
        json!({"t": 1, "event": "lookup", "process": 2, "name": "203.0.113.9",
            "question": "reverse", "outcome": "found", "milliseconds": 1}),
        json!({"t": 1, "event": "socket", "socket": 99, "change": "message", "process": 2,
            "direction": "sent", "message": {"kind": "proxy-request", "host": "acmeto", "port": 1}}),
        json!({"t": 1, "event": "threads", "process": 2,
            "threads": [{"name": "to-acmedb", "count": 1, "doing": "poll"}]}),
        json!({"t": 1, "event": "traffic", "netns": 1, "from": "203.0.113.1", "to": "203.0.113.2",
            "socket": 99, "flows": 1, "interface": "br-acmedb", "bytes": 0, "segments": 0,
            "retransmissions": 0, "span_ms": 0, "sending_ms": 0, "receiver_limited_ms": 0,
            "sender_limited_ms": 0, "least_rtt_us": 0, "rtt_us": 0, "members": {"enxa0cec8123456": 7}}),
    ];
    let enrich = |line: &str| {
        let mut event: Value = serde_json::from_str(line).unwrap();
        if event["event"] == "process" {
            event["flags"]["rdzv-endpoint"] = "acmehead:29400".into();
            event["environment"]["HTTPS_PROXY"] = "acmegate:3128".into();
            event["nccl_conf"]["NCCL_RAS_ADDR"] =
                json!({"value": "acmeras:1", "file": "/acme/n.conf"});
            event["libraries"]["nccl"] = json!({"path": "/acme/libnccl.so.2", "version": "2.27.5"});
        } else if event["event"] == "host" {
            (event["resolvers"], event["rdma_ports"]) =
                (json!(["203.0.113.53"]), json!(["mlx5_0:1"]));
            event["firewall"] = json!([{"tool": "nftables", "table": "inet acmehead", "chain": "acmedb-in",
                "action": "drop", "text": "ip saddr { 203.0.113.4, 203.0.113.64/26 } tcp dport 22 drop"}]);
            let link = json!({"driver": "ax88179", "member_of": "br-acmedb", "parent": "acmedb.7"});
            let adapter =
                json!({"name": "enxa0cec8123456", "up": true, "addresses": [], "link": link});
            event["interfaces"].as_array_mut().unwrap().push(adapter);
        }
        event
    };
    stored::edited("format-1/gloo-loopback", |text| {
        let mut events: Vec<_> = text.lines().map(enrich).collect();
        events.splice(1..1, extras.clone());
        events.iter().map(|event| format!("{event}\n")).collect()
    })
}

#[test]
fn every_kind_of_fact_is_redacted() {
    let (captures, saved) = (with_every_kind_of_fact(), tempfile::tempdir().unwrap());
    let [from, to] = [&captures, &saved].map(|dir| dir.path().to_str().unwrap());
    assert_eq!(ranksnoop(&["report", from, "--redact", "--save-captures", to]).2, "");
    let text = stored::texts(to).concat();
    for secret in ["acme", "203.0.113.", "a0cec8"] {
        assert_eq!(text.lines().find(|line| line.contains(secret)), None);
    }
    let kept = "/libnccl.so.2 2.27.5 :3128 proxy-request reverse mlx5_0:1 poll ax88179 /26 :7}";
    for kept in kept.split(' ') {
        assert!(text.contains(kept), "{kept}");
    }
}

#[test]
fn a_damaged_capture_is_still_partial_once_saved() {
    let captures =
        stored::edited("format-1/healthy-torchrun", |text| text.replacen('\n', "\n{\n", 1));
    let saved = captures.path().join("saved");
    let [from, to] = [captures.path(), &saved].map(|path| path.to_str().unwrap());
    assert_eq!(ranksnoop(&["report", from, "--redact", "--save-captures", to]).0, 3);
    assert_eq!(Outcome::of(&[saved]).json["partial"], true);
}

#[test]
fn captures_are_saved_only_redacted_and_only_apart() {
    let captures = stored::edited("format-1/gloo-loopback", |text| text);
    let own = captures.path().to_str().unwrap();
    for (arguments, remedy) in [
        (&["--save-captures", own][..], "--redact"),
        (&["--redact", "--save-captures", own], "new or empty folder"),
        (&["--redact", "--save-captures", &format!("{own}/0.jsonl")], "new or empty folder"),
    ] {
        let (status, output, complaint) = ranksnoop(&[&["report", own], arguments].concat());
        assert!(status == 2 && output.is_empty() && complaint.contains(remedy), "{complaint}");
    }
    assert_eq!(stored::entries(own).len(), 2);
}

fn markdown(captures: &str) -> String {
    let page = ranksnoop(&["report", captures, "--format", "markdown"]).1;
    println!("{page}");
    assert!(page.lines().count() < 60, "{captures}");
    page.replace('\\', "")
}

#[test]
fn markdown_fits_an_issue_and_answers_the_usual_questions() {
    for case in stored::cases() {
        assert!(markdown(&case).contains("; Linux "), "{case}");
    }
    let page = markdown(with_every_kind_of_fact().path().to_str().unwrap());
    for fact in [
        "Interfaces of node1: eth0 (192.168.77.2/24",
        "; NCCL 2.27.5",
        "RDMA mlx5_0:1",
        "GLOO_SOCKET_IFNAME=eth0; HTTPS_PROXY=acmegate:3128; MASTER_ADDR=192.168.77.1;",
        "Not set at launch: NCCL_SOCKET_IFNAME",
    ] {
        assert!(page.contains(fact), "{fact}");
    }
}

#[test]
fn markdown_does_not_grow_with_the_cluster() {
    let captures = tempfile::tempdir().unwrap();
    Cluster::write(64, 40, captures.path());
    let page = markdown(captures.path().to_str().unwrap());
    assert!(page.contains("Interfaces of gpu-0040") && page.contains("60 more hosts"));
    assert!(page.len() < 4000);
}
