//! `attach --pods` on a real one-node Kubernetes, in pods that have neither privilege nor ranksnoop.

use std::fs;

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use crate::support::{Lab, Outcome, Program, Running, in_tests, provided, torch, wait_until};

/// Becomes root of a user namespace that is users 200000 and up outside, and runs its arguments.
/// The change of user clears the signal for its parent's death, so that is asked for again.
const IN_USER_NAMESPACE: &str = "
import ctypes
libc = ctypes.CDLL(None)
unshared, tell = os.pipe()
if os.fork() == 0:
    os.read(unshared, 1)
    for kind in 'ug':
        with open(f'/proc/{os.getppid()}/{kind}id_map', 'w') as ids:
            ids.write('0 200000 65536')
    sys.exit()
assert libc.unshare(0x10000000) == 0
os.write(tell, b'.')
assert os.wait()[1] == 0
os.setgroups([]); os.setgid(0); os.setuid(0)
libc.prctl(1, signal.SIGKILL)
os.execvp(sys.argv[1], sys.argv[1:])";

struct Kubernetes {
    node: Running,
    lab: Lab,
}

/// unshare waits out a TERM, and its end is that of all in the node.
impl Drop for Kubernetes {
    fn drop(&mut self) {
        let _ = kill(self.node.pid(), Signal::SIGKILL);
    }
}

impl Kubernetes {
    fn start() -> Self {
        let lab = Lab::new(1);
        let (dir, programs) = (lab.path("k8s"), in_tests("programs"));
        lab.sh(0, &format!(
            "install -d -o 200000 {dir}; cd {programs}; cp kubernetes.sh control_plane.sh training_loop.py {dir}"
        ));
        let tools = provided("RANKSNOOP_TEST_KUBERNETES");
        let node = Program::python(IN_USER_NAMESPACE)
            .args(&["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc", "sh"])
            .args(&[&format!("{dir}/kubernetes.sh"), tools[0].to_str().unwrap()])
            .args(&[tools[1].to_str().unwrap(), &dir]);
        let cluster = Self { node: lab.spawn(0, node.env("TMPDIR", "/run")), lab };
        cluster.wait_for(&["get", "node", "node"], " Ready");
        cluster
    }

    /// Starts a program that has this cluster's kubectl.
    fn spawn(&self, program: Program) -> Running {
        let tools = provided("RANKSNOOP_TEST_KUBERNETES").remove(0);
        let program = program
            .under(&["nsenter", "--net", "--target", &self.node.pid().to_string()])
            .env("PATH", format!("{}/bin:/usr/bin", tools.display()))
            .env("KUBECONFIG", self.lab.path("k8s/config"))
            .env("HOME", self.lab.path(""));
        self.lab.spawn(0, program)
    }

    fn kubectl(&self, words: &[&str]) -> String {
        let mut kubectl = self.spawn(Program::new(&["kubectl"]).args(words));
        kubectl.status();
        kubectl.output()
    }

    fn wait_for(&self, words: &[&str], sign: &str) {
        let context = || self.node.output() + &self.kubectl(words);
        wait_until(sign, || self.kubectl(words).contains(sign), context);
    }

    fn create(&self, pod: &Value) {
        let file = self.lab.path("pod.json");
        fs::write(&file, pod.to_string()).unwrap();
        self.spawn(Program::new(&["kubectl", "create", "-f", &file])).succeeds();
    }

    /// There is no scheduler, so a pod without a node stays pending.
    fn rank(&self, rank: usize, node: Option<&str>) -> Value {
        let (dir, prefix) = (self.lab.path("k8s"), provided("RANKSNOOP_TEST_TORCH").remove(0));
        let folders = || ["/usr", &dir, prefix.to_str().unwrap()].into_iter().enumerate();
        let volume = |(n, path)| json!({"name": format!("v{n}"), "hostPath": {"path": path}});
        let mount =
            |(n, path)| json!({"name": format!("v{n}"), "mountPath": path, "readOnly": true});
        // A pod's own files are on a tmpfs here, where no copy of ranksnoop is put.
        let disk = json!({"name": "disk", "hostPath": {"path": dir}});
        let on_disk = json!({"name": "disk", "mountPath": "/var/tmp"});
        let variables = [
            ("RANK", &*rank.to_string()),
            ("WORLD_SIZE", "2"),
            ("MASTER_ADDR", "10.9.1.2"),
            ("MASTER_PORT", "29500"),
            ("OMP_NUM_THREADS", "1"),
            ("TMPDIR", "/tmp"),
        ]
        .map(|(name, value)| json!({"name": name, "value": value}));
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": format!("train-{rank}"), "labels": {"job": "train"}},
            "spec": {
                "nodeName": node, "restartPolicy": "Never", "dnsPolicy": "Default",
                "volumes": Vec::from_iter(folders().map(volume).chain([disk])),
                "containers": [{
                    "name": "train", "image": "localhost/lab:1", "imagePullPolicy": "Never",
                    "command": [torch("python"), format!("{dir}/training_loop.py"), "until-gate", "1"],
                    "env": variables, "volumeMounts": Vec::from_iter(folders().map(mount).chain([on_disk])),
                }],
            },
        })
    }
}

#[test]
fn a_rank_that_stalls_in_a_pod_is_named() {
    let cluster = Kubernetes::start();
    cluster.create(&cluster.rank(0, Some("node")));
    cluster.wait_for(&["get", "pod", "train-0"], "Running");
    cluster.create(&cluster.rank(1, Some("node")));
    cluster.wait_for(&["logs", "train-1"], "at work");
    cluster.kubectl(&["exec", "train-1", "--", "touch", "/tmp/go"]);
    cluster.create(&cluster.rank(2, None));

    let attach = cluster.lab.attachment(&["--pods", "job=train", "-n", "default"]);
    let report = Outcome::printed_by(&mut cluster.spawn(attach));
    report.says(&["attached to 2 processes on 2 of 3 hosts", "the pod is Pending"]);
    report.names_ranks("rank-stalled", &["train-1"], "rank 1").says(&["in read_next_shard"]);
    for pod in ["train-0", "train-1"] {
        let left = || cluster.kubectl(&["exec", pod, "--", "ps", "-eo", "comm="]);
        wait_until("only the rank and ps are left", || left().lines().count() == 2, left);
    }
}
