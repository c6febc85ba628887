//! `stray-connection`.

use crate::support::{
    Background, Lab, MASTER, Program, Running, all_succeed, nccl_library, stop_all,
};

const CODE: &str = "stray-connection";

/// Starts two ranks of real NCCL, and has a scanner call the root between their check-ins.
fn scanned(lab: &Lab, version: &str, from: usize, deed: &str) -> (Background, [Running; 2]) {
    let rank = |rank| lab.run(rank, lab.nccl(&nccl_library(version), "job", rank, 2));
    let root = rank(0);
    lab.wait_for_check_in(0, "nccl-check-in", 2);
    let id = std::fs::read(lab.path("job/id0")).unwrap();
    let port = u16::from_be_bytes([id[10], id[11]]);
    let scanner = format!(
        "s = socket.create_connection(('{MASTER}', {port})); {deed}; print('ready'); time.sleep(3600)"
    );
    (lab.outsider(from, Program::python(&scanner)), [root, rank(1)])
}

#[test]
fn an_empty_connection_ends_an_older_root() {
    let lab = Lab::new(2);
    let (scanner, mut ranks) = scanned(&lab, "2.21.5", 0, "s.close()");
    ranks[0].wait_for_live(CODE);
    stop_all(&mut ranks);
    lab.report().names(CODE, &["node0"]).is("proven").says(&[
        &format!("pid {}", scanner.0.id()),
        "closed without a byte",
        "closed its listener",
    ]);
}

#[test]
fn a_silent_connection_holds_up_any_root() {
    let lab = Lab::new(3);
    let (_scanner, mut ranks) = scanned(&lab, "2.32", 2, "pass");
    lab.wait_for_finding("error[stray-connection]");
    stop_all(&mut ranks);
    lab.report()
        .names(CODE, &["192.168.77.3"])
        .says(&["stayed silent", "left other callers waiting"]);
}

#[test]
fn a_metrics_scraper_that_a_newer_root_shrugs_off_is_a_note() {
    let lab = Lab::new(3);
    let (_scanner, ranks) =
        scanned(&lab, "2.32", 2, "s.send(b'GET /metrics HTTP/1.1\\r\\n\\r\\n')");
    all_succeed(ranks);
    lab.report().notes(&[CODE]).says(&["192.168.77.3, which is no rank", "spoke HTTP"]);
}
