//! A one-node Kubernetes whose pods can have real privilege. The node is a guest. The control plane
//! needs none, and runs at full speed in the guest's lab.

use std::fs;

use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use super::image::{self, IMAGE};
use super::node::{LAB_ADDRESS, Node};
use super::shipped;
use crate::support::{Program, Running, in_tests, provided};

pub struct Cluster {
    control_plane: Running,
    pub node: Node,
}

/// unshare waits out a TERM, and its end is that of all in the control plane.
impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("{}", self.kubectl("describe pods --all-namespaces"));
        }
        let _ = kill(self.control_plane.pid(), Signal::SIGKILL);
    }
}

fn programs() -> String {
    format!("{}/bin", provided("RANKSNOOP_TEST_KUBERNETES")[0].display())
}

impl Cluster {
    pub fn start() -> Self {
        let node = Node::boot(&Node::newest_kernel());
        image::build(&node.lab);
        let (dir, programs) = (node.lab.path(""), programs());
        let script = format!(
            "cd {dir}; PATH={programs}:$PATH; address={LAB_ADDRESS}; mount -t tmpfs none /run
             exec 2>control-plane.log; . {}
             until kubectl --kubeconfig config --cache-dir /run/cache get --raw /readyz; do sleep 1; done
             alone='--kubeconfig config --leader-elect=false --secure-port 0'
             kube-controller-manager $alone --controllers daemonset,persistentvolume-binder \
                 --flex-volume-plugin-dir /run/plugins &
             kube-scheduler $alone",
            in_tests("programs/control_plane.sh")
        );
        let apart = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", &script];
        let cluster = Self { control_plane: node.lab.spawn(0, Program::new(&apart)), node };
        cluster.node.wait_for("ok", || cluster.control_plane.output());
        cluster.node.put(format!("{programs}/kubelet"));
        cluster.node.sh(&format!("sh {}", cluster.node.put(in_tests("programs/kubelet.sh"))));
        cluster.wait_for(" Ready", "get node node");
        cluster
    }

    /// Starts a program that has this cluster's kubectl.
    pub fn spawn(&self, program: Program) -> Running {
        let lab = &self.node.lab;
        let program = program.env("PATH", format!("{}:/usr/bin", programs()));
        lab.spawn(0, program.env("KUBECONFIG", lab.path("config")).env("HOME", lab.path("")))
    }

    fn start_kubectl(&self, words: &str) -> Running {
        self.spawn(Program::new(&["kubectl"]).args(&Vec::from_iter(words.split(' '))))
    }

    pub fn kubectl(&self, words: &str) -> String {
        let mut kubectl = self.start_kubectl(words);
        kubectl.status();
        kubectl.output()
    }

    #[track_caller]
    pub fn wait_for(&self, sign: &str, words: &str) -> String {
        self.node.wait_for(sign, || self.kubectl(words))
    }

    fn file_with(&self, text: &str) -> String {
        let file = self.node.lab.path("manifest");
        fs::write(&file, text).unwrap();
        file
    }

    pub fn apply(&self, manifest: &str) {
        self.start_kubectl(&format!("apply --filename {}", self.file_with(manifest))).succeeds();
    }

    /// The pod, with a part of a pod's manifest merged into it.
    pub fn merged(&self, pod: &Value, part: &str) -> Value {
        let file = self.file_with(&pod.to_string());
        let patch = ["kubectl", "patch", "--local", "--output=json", "--filename", &file];
        let mut kubectl = self.spawn(Program::new(&patch).args(&["--patch", part]));
        serde_json::from_str(&kubectl.succeeds()).unwrap()
    }
}

/// A file of deploy/kubernetes, with its blanks filled in.
pub fn recipe(name: &str) -> String {
    let text = fs::read_to_string(shipped(&format!("kubernetes/{name}"))).unwrap();
    text.replace("YOUR-IMAGE", IMAGE).replace("YOUR-CLAIM", "captures")
}
