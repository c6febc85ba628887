//! Jobs of two containers, explained by the node's `watch`.

use super::LOADING;
use super::image::{self, IMAGE};
use super::node::Node;

/// Each job has a user of its own, and so a folder of its own.
struct Job<'a> {
    node: &'a Node,
    uid: u32,
    master: &'a str,
}

impl Job<'_> {
    fn start(&self, rank: u32, options: &str) {
        let Self { node, uid, master } = self;
        node.sh(&format!(
            "podman run --detach --name job{uid}-{rank} --user {uid} {options} \
                 -e RANK={rank} -e WORLD_SIZE=2 -e MASTER_ADDR={master} -e MASTER_PORT=29500 \
                 {IMAGE} sh -c '{LOADING}; exec ranksnoop internal act gloo-rank {rank} {master}:29500'"
        ));
    }

    fn captures(&self) -> String {
        format!("/var/log/ranksnoop/users/{}", self.uid)
    }

    fn is_healthy_on(&self, hosts: [&str; 2]) {
        let report = self.node.report(&self.captures(), "connected to its peers");
        report.is_quiet();
        assert_eq!(report.column("ranks", "host"), hosts);
        assert_eq!(report.column("ranks", "job"), ["ranksnoop"; 2]);
        let journal = self.node.journal("--unit ranksnoop");
        assert!(!journal.contains("error[") && !journal.contains("warning["), "{journal}");
    }

    fn end(&self) {
        self.node.sh("podman rm --all --force --time 0");
    }
}

#[test]
fn watch_tells_faults_from_healthy_jobs_on_bridged_and_on_host_networking() {
    let node = Node::boot(&Node::newest_kernel());
    image::build(&node.lab);
    node.install_ranksnoop();
    node.sh("podman load --quiet --input /lab/ranksnoop.tar; systemctl start ranksnoop");
    let job = |uid, master| Job { node: &node, uid, master };
    let journal = || node.journal("--unit ranksnoop");
    let bridged = |rank: u32| format!("--hostname rank{rank} --ip 10.88.0.1{rank}");

    let healthy = job(5001, "10.88.0.10");
    (0..2).for_each(|rank| healthy.start(rank, &bridged(rank)));
    healthy.is_healthy_on(["rank0", "rank1"]);
    healthy.end();

    let healthy = job(5002, "127.0.0.1");
    (0..2).for_each(|rank| healthy.start(rank, "--network host"));
    healthy.is_healthy_on(["node", "node"]);
    healthy.end();

    // On a bridge, each container has a loopback of its own.
    let apart = job(5003, "10.88.0.10");
    for rank in 0..2 {
        apart.start(rank, &format!("{} --add-host rank{rank}:127.0.1.1{rank}", bridged(rank)));
    }
    node.wait_for("error[loopback-advertised]", journal);
    node.report(&apart.captures(), "error[").names("loopback-advertised", &["rank0", "rank1"]);
    apart.end();

    let blocked = job(5004, "127.0.0.1");
    node.sh(
        "nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }
                  add rule inet wall in tcp dport 29500 drop'",
    );
    (0..2).for_each(|rank| blocked.start(rank, "--network host"));
    assert!(node.wait_for("error[firewall-blocked]", journal).contains("table `inet wall`"));
    node.report(&blocked.captures(), "error[").names("firewall-blocked", &["node"]);

    // The other ways in docs/clusters.md, on the job that still hangs.
    node.sh(&format!(
        "systemctl stop ranksnoop
         podman run --detach --name watch --log-driver k8s-file --privileged --pid host {IMAGE}"
    ));
    node.wait_for("error[firewall-blocked]", || node.sh("podman logs watch"));
    let attach =
        "ranksnoop attach --pid $(podman inspect -f '{{.State.Pid}}' job5004-0) --duration 20";
    assert!(
        node.sh(&format!("{attach} --dir /tmp/attached || true"))
            .contains("error[firewall-blocked]")
    );
    let wrapped = node.sh(&format!(
        "podman rm --all --force --time 0
         podman run --privileged {IMAGE} ranksnoop run --dir /tmp -- sh -c \
             'mkfifo /tmp/bound; ranksnoop internal act bind 0.0.0.0:29500 >/tmp/bound & read ready </tmp/bound
              RANK=0 WORLD_SIZE=2 MASTER_PORT=29500 ranksnoop internal act gloo-rank 0 127.0.0.1:29500
              status=$?; kill $!; exit $status' || true"
    ));
    assert!(wrapped.contains("error[port-in-use]"));
}
