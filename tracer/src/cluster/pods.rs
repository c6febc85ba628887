//! The pods that a selector matches, each reached by `kubectl exec`.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::hostlist::{self, HostName};
use super::route::{Route, Target, answer_of};

/// A container of this name has the privilege that the job's own lacks.
const SIDECAR: &str = "ranksnoop";

#[derive(Deserialize)]
struct List {
    items: Vec<Pod>,
}

#[derive(Deserialize)]
struct Pod {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
    namespace: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    conditions: Vec<Reason>,
    container_statuses: Vec<Container>,
    init_container_statuses: Vec<Container>,
}

#[derive(Deserialize)]
struct Container {
    name: String,
    #[serde(default)]
    state: State,
}

#[derive(Default, Deserialize)]
struct State {
    running: Option<serde::de::IgnoredAny>,
    waiting: Option<Reason>,
    terminated: Option<Reason>,
}

#[derive(Deserialize)]
struct Reason {
    reason: Option<String>,
}

pub fn matching(selector: &str, namespace: Option<&str>) -> Result<Vec<Target>> {
    ensure!(!selector.trim().is_empty(), "--pods needs a selector, such as job-name=train");
    let mut kubectl = Command::new("kubectl");
    kubectl.args(["get", "pods", "--output=json", &format!("--selector={selector}")]);
    kubectl.args(namespace.map(|namespace| format!("--namespace={namespace}")));
    let list: List = serde_json::from_str(&answer_of(&mut kubectl)?)
        .context("kubectl did not print a list of pods. Try `kubectl get pods -o json`")?;
    ensure!(
        !list.items.is_empty(),
        "no pod matches `{selector}`. `kubectl get pods --show-labels` lists the labels, and -n \
         names another namespace"
    );
    hostlist::within_limit(list.items.len())?;
    let target =
        |pod: &Pod| Ok(Target { name: HostName::new(&pod.metadata.name)?, route: pod.route() });
    list.items.iter().map(target).collect()
}

impl Pod {
    fn route(&self) -> Result<Route, String> {
        let Self { metadata: Metadata { name, namespace }, status } = self;
        let containers = || status.container_statuses.iter().chain(&status.init_container_statuses);
        let is_running = |container: &Container| container.state.running.is_some();
        if !status.container_statuses.iter().any(is_running) {
            let states = status.container_statuses.iter().map(|container| &container.state);
            let reasons = states.flat_map(|state| state.waiting.iter().chain(&state.terminated));
            let reason = reasons.chain(&status.conditions).find_map(|one| one.reason.as_ref());
            let reason = reason.map_or(String::new(), |reason| format!(" ({reason})"));
            return Err(format!("the pod is {}{reason}, and no container runs", status.phase));
        }
        let mut arguments =
            vec!["exec".into(), "--stdin".into(), format!("--namespace={namespace}")];
        if containers().any(|container| container.name == SIDECAR && is_running(container)) {
            arguments.push(format!("--container={SIDECAR}"));
        }
        arguments.extend([name, "--", "sh"].map(String::from));
        Ok(Route { program: "kubectl".into(), arguments, hidden_variables: Vec::new() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn route(status: Value) -> String {
        let pod = json!({"metadata": {"name": "w-0", "namespace": "ml"}, "status": status});
        let route = serde_json::from_value::<Pod>(pod).unwrap().route();
        route.map_or_else(|reason| reason, |route| route.arguments.join(" "))
    }

    #[test]
    fn the_sidecar_is_preferred() {
        let running = |name| json!([{"name": name, "state": {"running": {}}}]);
        let mut status = json!({"phase": "Running", "containerStatuses": running("train")});
        assert_eq!(route(status.clone()), "exec --stdin --namespace=ml w-0 -- sh");
        status["initContainerStatuses"] = running("ranksnoop");
        assert_eq!(route(status), "exec --stdin --namespace=ml --container=ranksnoop w-0 -- sh");
    }

    #[test]
    fn a_pod_that_does_not_run_says_why() {
        let unscheduled = json!({"phase": "Pending", "conditions": [{"reason": "Unschedulable"}]});
        assert!(route(unscheduled).starts_with("the pod is Pending (Unschedulable)"));
        let killed = json!([{"name": "train", "state": {"terminated": {"reason": "OOMKilled"}}}]);
        let failed = json!({"phase": "Failed", "containerStatuses": killed});
        assert!(route(failed).starts_with("the pod is Failed (OOMKilled)"));
    }
}
