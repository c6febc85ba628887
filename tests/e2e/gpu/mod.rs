//! The GPU check, from its bundle, with the test double as the GPU. Above all, it must be able to fail.

mod rehearsal;

use std::path::Path;

use crate::support::{
    Lab, MASTER, Outcome, PYTHON, Program, RANKSNOOP, in_tests, nccl_library, provided,
};

fn check(lab: &Lab, python: &str, options: &str) -> Program {
    let program = provided("RANKSNOOP_TEST_GPU_BUNDLE")[0].join("check");
    Program::new(&[program.to_str().unwrap(), &lab.path("results"), "--python", python])
        .args(&options.split_whitespace().collect::<Vec<_>>())
}

fn double() -> String {
    Path::new(RANKSNOOP).with_file_name("libnccl_double.so").display().to_string()
}

/// With a Python that has no PyTorch.
fn rehearse(lab: &Lab, options: &str) -> Program {
    let library = nccl_library("2.21.5");
    check(
        lab,
        PYTHON,
        &format!("--rehearse {} --nccl-lib {} {options}", double(), library.display()),
    )
}

fn without_bpf(program: Program) -> Program {
    program.under(&[PYTHON, &in_tests("programs/without_bpf.py")])
}

/// On the lab's host, as on a machine that lacks them.
fn break_programs(lab: &Lab) {
    lab.sh(0, "for name in ip nft; do mount --bind /bin/false $(command -v $name); done");
}

#[track_caller]
fn ends(lab: &Lab, program: Program, status: i32, phrases: &[&str]) {
    let output = lab.spawn(0, program).ends_with(status);
    println!("{output}");
    let summary = std::fs::read_to_string(lab.path("results/summary.txt")).unwrap();
    for phrase in phrases {
        assert!(summary.contains(phrase), "the summary does not say {phrase:?}");
    }
}

/// Unpacks the results, and gives the folder of one case's captures.
fn captures(lab: &Lab, case: &str) -> std::path::PathBuf {
    assert_eq!(lab.sh(0, &format!("ls {}", lab.path("results"))), "captures.tar.gz\nsummary.txt\n");
    lab.sh(0, &format!("cd {}; mkdir -p captures; tar -xf results/*.gz -C captures", lab.path("")));
    lab.path(&format!("captures/{case}/captures")).into()
}

#[test]
fn the_probe_passes_and_its_capture_comes_back() {
    let lab = Lab::new(1);
    break_programs(&lab);
    let phrases = ["probe: passed", "saw nccl-bootstrap traffic", "Rehearsal with no GPU: passed"];
    ends(&lab, rehearse(&lab, "--case probe"), 0, &phrases);
    let report = Outcome::of(&[captures(&lab, "probe")]);
    assert!(report.protocols().contains("nccl-bootstrap"));
    // Without the bundle's own `ip` it would have had no hosts, and run on `lo`.
    assert!(report.column("connections", "remote").iter().any(|to| to.starts_with(MASTER)));
}

#[test]
fn right_results_fail_if_no_traffic_of_nccl_was_traced() {
    let lab = Lab::new(1);
    // With no real library behind it, the double computes the collectives and opens no socket.
    lab.sh(0, &format!("ln -s {} {}", double(), lab.path("libcuda.so.1")));
    let program = check(&lab, PYTHON, &format!("--case probe --nccl-lib {}", double()));
    let phrases = [
        "saw right results",
        "DID NOT SEE nccl-bootstrap traffic",
        "DID NOT SEE 1048576 bytes of nccl-data",
        "GPU check: FAILED",
    ];
    ends(&lab, program.env("LD_LIBRARY_PATH", lab.path("")), 1, &phrases);
}

#[test]
fn no_gpu_a_wrong_element_and_a_hang_each_fail() {
    let lab = Lab::new(1);
    let missed = "DID NOT SEE right results";
    ends(&lab, check(&lab, PYTHON, ""), 1, &[missed, "no NVIDIA driver"]);
    let corrupted = rehearse(&lab, "--case probe").env("NCCL_DOUBLE_CORRUPT", 1);
    ends(&lab, without_bpf(corrupted), 1, &[missed, "1 wrong element"]);
    let hung = rehearse(&lab, "--case probe --time-limit 40").env("NCCL_DOUBLE_HANG", 1);
    ends(&lab, hung, 1, &[missed, "DID NOT SEE the job's success"]);
}

#[test]
fn an_interrupted_check_says_what_it_did_not_reach() {
    let lab = Lab::new(1);
    let mut check = lab.spawn(0, rehearse(&lab, "").env("NCCL_DOUBLE_HANG", 1));
    check.wait_for("Linux ").stop();
    let output = check.fails();
    assert!(output.contains("NOT CHECKED: the check was out of time, or interrupted"), "{output}");
}

#[test]
fn without_ebpf_the_collectives_run_and_the_rest_is_not_checked() {
    let lab = Lab::new(1);
    let phrases = [
        "probe: INCOMPLETE",
        "saw right results",
        "NOT CHECKED: nccl-bootstrap traffic",
        "ranksnoop cannot trace",
        "could not import PyTorch",
        "Cases passed: 0 of",
    ];
    ends(&lab, without_bpf(rehearse(&lab, "")), 3, &phrases);
}
