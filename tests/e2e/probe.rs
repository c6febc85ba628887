//! `ranksnoop probe`, as far as it goes without a GPU.

use std::path::Path;

use crate::support::user::{add_user, as_ada};
use crate::support::{Lab, MASTER, Outcome, PYTHON, Program, RANKSNOOP, nccl_libraries, torch};

fn probe(lab: &Lab, options: &str) -> Program {
    let fixed = [
        RANKSNOOP,
        "probe",
        "--format",
        "json",
        "--max-bytes",
        "64K",
        "--dir",
        &lab.path("captures"),
    ];
    Program::new(&fixed).args(&options.split_whitespace().collect::<Vec<_>>())
}

fn alone(lab: &Lab, program: Program) -> Outcome {
    Outcome::printed_by(&mut lab.spawn(0, program))
}

/// One rank on each host.
fn together(lab: &Lab, program: impl Fn(usize) -> Program) -> Vec<Outcome> {
    let mut ranks: Vec<_> =
        (0..lab.network.hosts.len()).map(|host| lab.spawn(host, program(host))).collect();
    ranks.iter_mut().map(Outcome::printed_by).collect()
}

fn pair(lab: &Lab, options: &str, rank: usize) -> Program {
    probe(lab, &format!("{options} --rank {rank} --world-size 2 --master {MASTER}"))
}

/// With the test double as the driver, and as NCCL in a virtual environment.
fn on_double(lab: &Lab, program: Program) -> Program {
    let (double, venv) =
        (Path::new(RANKSNOOP).with_file_name("libnccl_double.so"), lab.path("venv"));
    let wheel = format!("{venv}/lib/python3.12/site-packages/nvidia/nccl/lib");
    lab.sh(0, &format!("[ -e {wheel} ] && exit; mkdir -p {wheel}; cp {} {wheel}/libnccl.so.2; ln -s {wheel}/libnccl.so.2 {venv}/libcuda.so.1", double.display()));
    program.env("LD_LIBRARY_PATH", &venv).env("VIRTUAL_ENV", venv)
}

#[track_caller]
fn passed(outcome: &Outcome, backend: &str, rows: usize) {
    let probe = &outcome.is_clean().json["probe"];
    assert_eq!((&probe["backend"], &probe["completed"]), (&backend.into(), &true.into()));
    assert_eq!(probe["results"].as_array().unwrap().len(), rows);
}

#[test]
fn with_no_arguments_it_takes_the_best_backend_and_says_so() {
    let lab = Lab::new(1);
    let output =
        lab.spawn(0, Program::new(&["env", "-C", &lab.path(""), RANKSNOOP, "probe"])).succeeds();
    for phrase in [
        "backend bootstrap (the best available; not nccl: there is no NVIDIA driver",
        "not NCCL itself",
        "every result was right; 2 ranks",
    ] {
        assert!(output.contains(phrase), "{output}");
    }
    let gloo = alone(&lab, probe(&lab, "--world-size 3").env("PATH", torch("")));
    passed(gloo.says(&["Gloo of PyTorch 2."]), "gloo", 12);
    let nccl = alone(&lab, on_double(&lab, probe(&lab, "")).env("NCCL_DOUBLE_GPUS", 3));
    passed(nccl.says(&["site-packages/nvidia/nccl/lib/libnccl.so.2 on Double 2"]), "nccl", 12);
    for row in nccl.json["probe"]["results"].as_array().unwrap() {
        let number = |field: &str| row[field].as_f64().unwrap();
        let factor = [("all-reduce", 4.0 / 3.0), ("broadcast", 1.0)]
            .into_iter()
            .find(|(name, _)| row["collective"] == *name)
            .map_or(2.0 / 3.0, |found| found.1);
        assert!(
            (number("bytes") / number("time_us") / 1e3 / number("algorithm_gb_per_s") - 1.0).abs()
                < 1e-9
        );
        assert!((number("bus_gb_per_s") / number("algorithm_gb_per_s") - factor).abs() < 1e-9);
    }
}

#[test]
fn real_nccl_starts_up_between_two_hosts_and_under_the_antivirus_does_not() {
    for library in nccl_libraries() {
        let lab = Lab::new(2);
        let rank =
            |rank| on_double(&lab, pair(&lab, "--backend nccl", rank)).with_nccl(&library, rank);
        for outcome in together(&lab, rank) {
            passed(&outcome, "nccl", 12);
            assert!(outcome.protocols().contains("nccl-bootstrap"));
        }
        let _scand = lab.antivirus(1, "lose");
        // The root's host sees nothing wrong, so its probe ends only at the deadline.
        let outcomes = together(&lab, |host| rank(host).args(&["--timeout", ["12", "60"][host]]));
        outcomes[1]
            .names("early-message-lost", &["node1"])
            .says(&["NCCL check-in", "of initialising NCCL"]);
        assert_ne!(outcomes[0].json["verdict"], "clean");
        assert_eq!(lab.sh(0, "pgrep --ns $$ --nslist net -f 'probe-[r]ank' || true"), "");
    }
}

#[test]
fn ranks_share_a_gpu_as_hosts_of_their_own() {
    let lab = Lab::new(1);
    for library in nccl_libraries() {
        // This gives both ranks one NCCL_HOSTID, with which NCCL refuses a GPU's second rank.
        let program = on_double(&lab, probe(&lab, "--world-size 2")).with_nccl(&library, 0);
        let outcome = alone(&lab, program);
        passed(outcome.says(&["1 GPU for 2 ranks"]), "nccl", 12);
        assert!(outcome.protocols().contains("nccl-bootstrap"));
    }
    let uneven = on_double(&lab, probe(&lab, "--world-size 3")).env("NCCL_DOUBLE_GPUS", 2);
    passed(alone(&lab, uneven).says(&["2 GPUs for 3 ranks", "on Double 1"]), "nccl", 12);
}

#[test]
fn one_corrupted_element_is_caught_wherever_it_is() {
    // Each collective takes five calls: a barrier and the warm-up, then a barrier and two runs.
    for (call, collective) in
        [(1, "all-reduce"), (8, "all-gather"), (14, "reduce-scatter"), (18, "broadcast")]
    {
        let lab = Lab::new(1);
        let program = on_double(&lab, probe(&lab, "--min-bytes 64K --iterations 2"));
        let outcome =
            alone(&lab, program.env("NCCL_DOUBLE_GPUS", 2).env("NCCL_DOUBLE_CORRUPT", call));
        assert_eq!(outcome.says(&["gave 1 wrong element"]).json["verdict"], "faults");
        let wrong = outcome.json["probe"]["results"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["wrong"] == 1)
            .unwrap();
        assert_eq!(wrong["collective"], collective);
    }
}

#[test]
fn a_hang_ends_at_the_deadline_with_no_rank_left() {
    let lab = Lab::new(1);
    let program = on_double(&lab, probe(&lab, "--timeout 5"))
        .env("NCCL_DOUBLE_GPUS", 2)
        .env("NCCL_DOUBLE_HANG", 1);
    assert_eq!(
        alone(&lab, program).says(&["rank 1 was stopped after", "of running all-reduce"]).json["verdict"],
        "inconclusive"
    );
    alone(&lab, pair(&lab, "--backend bootstrap --timeout 3", 1))
        .says(&["of meeting the other ranks"]);
    assert_eq!(lab.sh(0, "pgrep --ns $$ --nslist net -f 'probe-[r]ank' || true"), "");
}

#[test]
fn what_is_missing_gets_one_clear_message() {
    let lab = Lab::new(1);
    let nccl = |options| on_double(&lab, probe(&lab, &format!("--backend nccl {options}")));
    for (program, phrase) in [
        (probe(&lab, "--backend nccl"), "no NVIDIA driver"),
        (nccl("").env("NCCL_DOUBLE_GPUS", 0), "no usable GPU (CUDA_ERROR_NO_DEVICE)"),
        (nccl("").env("VIRTUAL_ENV", "/none"), "cannot load NCCL"),
        (nccl("--nccl-lib /none"), "there is no libnccl.so.2 at /none"),
        (nccl("--nccl-lib /etc/passwd"), "cannot load NCCL"),
        (nccl("--nccl-lib /lib/x86_64-linux-gnu/libm.so.6"), "is not NCCL"),
        (nccl("--world-size 5"), "at most 4 ranks can share a GPU, and this host shows 1"),
        (probe(&lab, &format!("--backend gloo --python {PYTHON}")), "has no PyTorch"),
        (probe(&lab, "--backend gloo --python /none"), "cannot run /none"),
        (probe(&lab, "--rank 1 --world-size 2"), "--master"),
    ] {
        let output = lab.spawn(0, program).ends_with(2);
        assert!(output.contains(phrase) && output.lines().count() == 1, "{output}");
    }
}

#[test]
fn the_real_root_of_each_nccl_accepts_the_imitations_check_in() {
    for library in nccl_libraries() {
        let lab = Lab::new(2);
        let options = format!("--backend bootstrap --nccl-lib {}", library.display());
        let outcomes = together(&lab, |rank| pair(&lab, &options, rank));
        passed(outcomes[0].says(&["the real root of NCCL 2.", "not NCCL itself"]), "bootstrap", 3);
        passed(&outcomes[1], "bootstrap", 3);
    }
}

#[test]
fn the_imitation_meets_the_founding_faults() {
    let lab = Lab::new(2);
    let on_loopback = |rank| {
        pair(&lab, "--backend bootstrap", rank).env("NCCL_SOCKET_IFNAME", ["eth0", "lo"][rank])
    };
    together(&lab, on_loopback)[1].names("loopback-advertised", &["node1"]);
    let _scand = lab.antivirus(0, "lose");
    alone(&lab, probe(&lab, "--backend bootstrap")).names("early-message-lost", &["node0"]);
}

#[test]
fn gloo_between_hosts_and_on_loopback() {
    let lab = Lab::new(2);
    let rank = |rank| pair(&lab, &format!("--backend gloo --python {}", torch("python")), rank);
    together(&lab, rank).iter().for_each(|outcome| passed(outcome, "gloo", 12));
    lab[1].set_hosts_file("127.0.1.1 node1\n").unwrap();
    for outcome in together(&lab, rank) {
        outcome.names("loopback-advertised", &["node1"]);
    }
}

#[test]
fn under_torchrun_slurm_and_mpi() {
    let lab = Lab::new(2);
    let gloo = format!("--backend gloo --python {}", torch("python"));
    for (options, backend, rows) in [("--backend bootstrap", "bootstrap", 3), (&gloo, "gloo", 12)] {
        let mut agents = [0, 1].map(|node| {
            let program = probe(&lab, &format!("{options} -o {}", lab.path(&format!("{node}.json"))));
            let launcher = format!("{} --nnodes 2 --nproc-per-node 2 --node-rank {node} --master-addr {MASTER} --no-python", torch("torchrun"));
            lab.spawn(node, program.under(&launcher.split(' ').collect::<Vec<_>>()))
        });
        agents.iter_mut().for_each(|agent| drop(agent.succeeds()));
        let text = std::fs::read_to_string(lab.path("1.json")).unwrap();
        passed(
            Outcome::new(serde_json::from_str(&text).unwrap(), text).says(&["\"world_size\": 4"]),
            backend,
            rows,
        );
    }
    for [rank, size, master, value] in [
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST", "node[0-1]"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "MASTER_ADDR", "node0"],
    ] {
        let program = |host| {
            probe(&lab, "--backend bootstrap").env(rank, host).env(size, 2).env(master, value)
        };
        together(&lab, program).iter().for_each(|outcome| passed(outcome, "bootstrap", 3));
    }
}

#[test]
fn without_privilege_it_runs_and_says_what_it_could_not_see() {
    let lab = Lab::new(1);
    add_user(&lab);
    for command in [&["probe", "--backend", "bootstrap"][..], &["audit"]] {
        let program =
            Program::new(&["setsid", "-w", "ranksnoop"]).args(command).args(&["--format", "json"]);
        let outcome = alone(&lab, as_ada(&lab, program));
        assert_eq!(
            (&outcome.json["verdict"], &outcome.json["lost_events"]),
            (&"inconclusive".into(), &serde_json::Value::Null)
        );
        outcome.says(&[
            "without tracing",
            "sudo did not grant it",
            if command[0] == "probe" { "\"completed\": true" } else { "all checks passed" },
        ]);
    }
}
