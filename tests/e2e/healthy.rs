//! Working jobs, with all the errors that a healthy start-up is full of, are `clean`.

use crate::support::{
    Lab, MASTER, Outcome, PYTHON, Program, RANKSNOOP, all_succeed, in_tests, nccl_libraries,
    nccl_library, torch,
};

#[track_caller]
fn clean_torch_job(lab: &Lab, ranks: usize) -> Outcome {
    let report = lab.report();
    report.is_clean();
    assert_eq!(
        report.column("ranks", "rank"),
        (0..ranks).map(|rank| rank.to_string()).collect::<Vec<_>>()
    );
    assert_eq!(report.column("ranks", "stage"), vec!["done"; ranks]);
    assert!(report.column("ranks", "job").windows(2).all(|pair| pair[0] == pair[1]));
    for host in 0..lab.network.hosts.len() {
        match lab.network.hosts.len() {
            1 => lab.report_of(host).is_clean(),
            _ => lab.report_of(host).lacks_ranks_of(ranks),
        };
    }
    report
}

#[test]
fn torch_with_a_late_master_whose_name_has_useless_addresses() {
    let lab = Lab::new(2);
    lab[1]
        .set_hosts_file(&format!(
            "fd00::1 head\n127.0.0.9 head\n{MASTER} head\n192.168.77.2 node1\n"
        ))
        .unwrap();
    let worker = lab.run(1, Program::train(1, 2, &[]).env("MASTER_ADDR", "head"));
    lab.wait_for_count(1, "TcpAttemptFails", 4);
    all_succeed([lab.run(0, Program::train(0, 2, &[])), worker]);
    assert_eq!(clean_torch_job(&lab, 2).protocols(), ["gloo".into(), "tcpstore".into()].into());
}

#[test]
fn torch_on_four_hosts_that_leave_without_a_barrier() {
    let lab = Lab::new(4);
    all_succeed((0..4).map(|rank| lab.run(rank, Program::train(rank, 4, &["init", "bulk"]))));
    let report = clean_torch_job(&lab, 4);
    assert_eq!(
        report
            .column("connections", "protocol")
            .iter()
            .filter(|protocol| *protocol == "gloo")
            .count(),
        6
    );
}

#[test]
fn torch_over_ipv6() {
    let lab = Lab::new(2);
    for host in 0..2 {
        lab.sh(host, &format!("ip addr add fd00::{}/64 dev eth0 nodad", host + 1));
        lab[host].set_hosts_file("fd00::1 node0\nfd00::2 node1\n").unwrap();
    }
    all_succeed(
        (0..2)
            .map(|rank| lab.run(rank, Program::train(rank, 2, &[]).env("MASTER_ADDR", "fd00::1"))),
    );
    assert!(
        clean_torch_job(&lab, 2)
            .column("connections", "remote")
            .iter()
            .all(|remote| remote.starts_with("[fd00::"))
    );
}

#[test]
fn torchrun_static_with_several_ranks_a_host_and_loopback_groups_within_each() {
    let lab = Lab::new(2);
    all_succeed((0..2).map(|node| {
        lab[node].set_hosts_file(&format!("127.0.1.1 node{node}\n")).unwrap();
        let options =
            format!("--nnodes 2 --nproc-per-node 2 --node-rank {node} --master-addr {MASTER}");
        let steps = ["init", "try_metrics_port", "groups_within_hosts", "finish"];
        lab.run(node, Program::torchrun(&options, &steps).env("GLOO_SOCKET_IFNAME", "eth0"))
    }));
    clean_torch_job(&lab, 4);
}

#[test]
fn torchrun_c10d_with_two_agents_on_the_endpoints_host() {
    let lab = Lab::new(2);
    let agent = Program::torchrun(
        "--nnodes 3 --rdzv-backend c10d --rdzv-id job --rdzv-endpoint node0:29400",
        &[],
    );
    all_succeed([0, 0, 1].map(|host| lab.run(host, agent.clone())));
    clean_torch_job(&lab, 3);
}

#[test]
fn torchrun_c10d_beside_an_untraced_agent_that_has_the_port() {
    let lab = Lab::new(1);
    let agent = Program::torchrun(
        "--nnodes 2 --rdzv-backend c10d --rdzv-id job --rdzv-endpoint node0:29400",
        &[],
    );
    let untraced = lab.spawn(0, agent.clone());
    lab.wait_for_socket(0, "LISTEN.*:29400");
    all_succeed([lab.run(0, agent), untraced]);
    lab.report().lacks_ranks_of(2);
}

#[test]
fn torchrun_standalone_on_loopback() {
    let lab = Lab::new(1);
    lab[0].set_hosts_file("127.0.1.1 node0\n").unwrap();
    all_succeed([lab.run(0, Program::torchrun("--standalone --nproc-per-node 2", &[]))]);
    clean_torch_job(&lab, 2);
}

#[test]
fn a_port_that_is_picked_closed_and_bound_again_in_peace() {
    let lab = Lab::new(1);
    let launcher = format!(
        "s = socket.socket(socket.AF_INET6); s.bind(('::1', 0)); s.listen(0)\n\
         os.environ['MASTER_PORT'] = str(s.getsockname()[1]); s.close()\n\
         os.execv('{0}', ['{0}', '{1}'])",
        torch("python"),
        in_tests("programs/train.py")
    );
    let variables = Program::train(0, 1, &[]).variables;
    all_succeed([lab.run(0, Program { variables, ..Program::python(&launcher) })]);
    clean_torch_job(&lab, 1);
}

#[test]
fn health_probes_on_the_store_port() {
    let lab = Lab::new(2);
    let master = lab.run(0, Program::train(0, 2, &[]));
    lab.wait_for_socket(0, "LISTEN.*:29500");
    let probes = format!(
        "connect = lambda: socket.create_connection(('{MASTER}', 29500))\n\
         connect().close()\n\
         s = connect(); s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1] + [0] * 7)); s.close()\n\
         s = connect(); s.send(b'GET /healthz HTTP/1.1\\r\\n\\r\\n')"
    );
    (0..2).for_each(|host| drop(lab.spawn(host, Program::python(&probes)).succeeds()));
    all_succeed([master, lab.run(1, Program::train(1, 2, &[]))]);
    assert!(lab.report().notes(&["stray-connection"]).protocols().contains("http"));
}

#[test]
fn retransmissions_on_a_slow_link() {
    let lab = Lab::new(2);
    lab.sh(0, "tc qdisc add dev eth0 root tbf rate 100mbit burst 32kb latency 5ms");
    lab.network
        .switch
        .sh("tc qdisc add dev port0 root tbf rate 50mbit burst 16kb limit 24kb")
        .unwrap();
    all_succeed(
        (0..2).map(|rank| lab.run(rank, Program::train(rank, 2, &["init", "bulk", "finish"]))),
    );
    assert_ne!(lab.sh(1, "nstat -asz TcpRetransSegs | awk 'NR == 2 {print $2}'").trim(), "0");
    assert_eq!(lab.report().json["verdict"], "clean");
}

#[test]
fn nccl_on_four_hosts_is_labelled_without_a_port() {
    for library in nccl_libraries() {
        let lab = Lab::new(4);
        all_succeed((0..4).map(|rank| lab.run(rank, lab.nccl(&library, "job", rank, 4))));
        let report = lab.report();
        report.is_clean();
        assert_eq!(report.column("ranks", "rank"), ["0", "1", "2", "3"]);
        assert_eq!(report.column("ranks", "world_size"), ["4"; 4]);
        assert_eq!(report.column("ranks", "host"), ["node0", "node1", "node2", "node3"]);
        let expected: &[&str] = match library.to_string_lossy() {
            path if path.contains("2.14") => &["nccl", "nccl-bootstrap"],
            path if path.contains("2.21") => &["nccl-bootstrap", "nccl-data", "nccl-proxy"],
            _ => &["nccl-bootstrap", "nccl-data", "nccl-proxy", "nccl-ras"],
        };
        assert_eq!(Vec::from_iter(report.protocols()), expected);
        lab.report_of(2).lacks_ranks_of(4).says(&["1 of 4 ranks was seen"]);
    }
}

#[test]
fn nccl_ranks_wrapped_one_by_one_on_loopback_share_a_capture() {
    for library in nccl_libraries() {
        let lab = Lab::new(1);
        all_succeed((0..3).map(|rank| {
            lab.run(0, lab.nccl(&library, "job", rank, 3).env("NCCL_SOCKET_IFNAME", "lo"))
        }));
        assert_eq!(lab.captures_of(0).len(), 1);
        assert_eq!(lab.report().is_clean().column("ranks", "rank"), ["0", "1", "2"]);
    }
}

#[test]
fn nccl_with_a_late_root() {
    // Earlier releases give up at the first refusal.
    let (lab, library) = (Lab::new(2), nccl_library("2.32"));
    let rank = |rank| {
        lab.run(
            rank,
            lab.nccl(&library, "job", rank, 2).env("NCCL_COMM_ID", format!("{MASTER}:29400")),
        )
    };
    let early = rank(1);
    lab.wait_for_count(1, "TcpAttemptFails", 3);
    all_succeed([rank(0), early]);
    lab.report().is_clean();
}

#[test]
fn two_recorders_on_one_host_do_not_double_its_sockets() {
    let (lab, library) = (Lab::new(1), nccl_library("2.32"));
    all_succeed((0..2).map(|rank| {
        let program =
            lab.nccl(&library, "job", rank, 2).env("NCCL_COMM_ID", format!("{MASTER}:29400"));
        lab.spawn(
            0,
            program.under(&[
                RANKSNOOP,
                "run",
                "--dir",
                &lab.path(&format!("captures/{rank}")),
                "--",
            ]),
        )
    }));
    assert_eq!(lab.report().is_clean().json["hosts"], serde_json::json!(["node0"]));
}

#[test]
fn every_form_of_send_and_receive_is_decoded() {
    let lab = Lab::new(1);
    let output =
        lab.run(0, Program::new(&[PYTHON, &in_tests("programs/call_forms.py")])).succeeds();
    let forms: Vec<_> = output.lines().filter_map(|line| line.strip_prefix("sent ")).collect();
    let capture = lab.capture_text(0);
    assert_eq!(forms.len(), 3 * 7);
    for form in forms {
        for direction in ["sent", "received"] {
            let decoded = |line: &str| {
                line.contains(&format!("\"{direction}\"")) && line.contains(&format!("\"/{form}\""))
            };
            assert_eq!(
                capture.lines().filter(|line| decoded(line)).count(),
                1,
                "{form} {direction}"
            );
        }
    }
    let report = lab.report();
    assert_eq!(report.column("connections", "bytes_sent").len(), 3);
    assert!(!capture.contains("::ffff:"));
}
