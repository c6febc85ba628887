//! `attach --pods`, with a script in kubectl's place.

use std::fs;

use serde_json::json;

use super::idler;
use crate::support::site::Site;
use crate::support::{Outcome, Program, RANKSNOOP};

#[test]
fn a_running_pod_is_recorded_and_an_idle_or_pending_one_is_named() {
    let site = Site::new(1);
    site.install(0);
    let lab = &site.lab;
    let pod =
        |name, status| json!({"metadata": {"name": name, "namespace": "ml"}, "status": status});
    let running = json!([{"name": "train", "state": {"running": {}}}]);
    let pods = json!({"items": [
        pod("w-0", json!({"phase": "Running", "containerStatuses": running})),
        pod("w-1", json!({"phase": "Pending", "conditions": [{"reason": "Unschedulable"}]})),
    ]});
    // A shell in a pod has the variables of its container.
    let kubectl = format!(
        "#!/bin/sh\ncase \"$*\" in
            'get pods --output=json --selector=job=a --namespace=ml') echo '{pods}' ;;
            'exec --stdin --namespace=ml w-0 -- sh') RANK=0 WORLD_SIZE=2 exec {} sh ;;
            *) echo '{{\"items\": []}}' ;;
        esac",
        site.entrance(0).join(" ")
    );
    fs::write(lab.path("script"), kubectl).unwrap();
    lab.sh(0, &format!("install {} {}", lab.path("script"), lab.path("kubectl")));
    let attach =
        |selector| {
            let program = Program::new(&[RANKSNOOP, "attach", "--pods", selector, "-n", "ml"])
                .args(&["--duration", "1", "--format", "json", "--dir", &lab.path("captures")]);
            lab.spawn(0, program.env("PATH", format!("{}:/usr/bin:/bin", lab.path(""))))
        };
    let idle = Outcome::printed_by(&mut attach("job=a"));
    assert_eq!(idle.says(&["no process of the job"]).column("unreached", "host"), ["w-0", "w-1"]);

    let _idler = idler(&site, 0, "0");
    let report = Outcome::printed_by(&mut attach("job=a"));
    report.says(&["attached to 1 process on 1 of 2 hosts", "the pod is Pending (Unschedulable)"]);
    assert_eq!(report.column("unreached", "host"), ["w-1"]);
    assert_eq!(report.json["hosts"], json!(["node0"]));
    assert!(attach("job=b").ends_with(2).contains("no pod matches `job=b`"));
}
