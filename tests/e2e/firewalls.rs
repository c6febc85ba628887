//! `firewall-blocked`.

use crate::support::network::Host;
use crate::support::{Lab, MASTER, Program, all_succeed, nccl_library, stop_all};

const CODE: &str = "firewall-blocked";

/// Lets new TCP connections pass on the master's port only.
pub fn filter(host: &Host, family: &str, hook: &str, action: &str) {
    host.sh(&format!(
        "nft 'add table {family} fw; add chain {family} fw wall {{ type filter hook {hook} priority 0; }}
              add rule {family} fw wall tcp dport != 29500 tcp flags & (syn | ack) == syn {action}'"
    ))
    .unwrap();
}

#[test]
fn only_the_master_port_is_open_and_opening_the_printed_range_works() {
    for (action, outcome) in [
        ("drop", "got no answer for"),
        ("reject with icmp host-prohibited", "rejected with EHOSTUNREACH"),
    ] {
        let lab = Lab::new(2);
        filter(&lab[0], "ip", "input", action);
        let mut ranks = lab.train(&[]);
        ranks[1].wait_for("error[firewall-blocked] (likely)");
        stop_all(&mut ranks);
        lab.report().names(CODE, &["node0"]).is("proven").says(&[
            outcome,
            "table `ip fw`, chain `wall`",
            "ports 32768-60999",
        ]);
        lab.report_of(1).names(CODE, &[MASTER]);
        lab.forget_captures();
        lab.sh(0, "nft insert rule ip fw wall tcp dport 32768-60999 accept");
        all_succeed(lab.train(&[]));
    }
}

#[test]
fn a_filter_at_the_diallers_end_or_in_between() {
    for (in_between, host, phrase) in
        [(false, "node1", "on node1, nftables"), (true, "node0", "probably between them")]
    {
        let lab = Lab::new(2);
        if in_between {
            filter(&lab.network.switch, "bridge", "forward", "drop")
        } else {
            filter(&lab[1], "ip", "output", "drop")
        }
        let mut ranks = lab.train(&[]);
        ranks[1].wait_for_live(CODE);
        stop_all(&mut ranks);
        lab.report().names(CODE, &[host]).says(&[phrase]);
    }
}

#[test]
fn nccls_root_cannot_call_back() {
    let (lab, library) = (Lab::new(2), nccl_library("2.32"));
    filter(&lab[1], "ip", "input", "drop");
    let mut ranks = [0, 1].map(|rank| lab.run(rank, lab.nccl(&library, "job", rank, 2)));
    ranks[0].wait_for_live(CODE);
    stop_all(&mut ranks);
    lab.report().names(CODE, &["node1"]).is("proven");
}

#[test]
fn a_firewall_on_the_host_that_only_dials_out_is_harmless() {
    let lab = Lab::new(2);
    filter(&lab[1], "ip", "input", "drop");
    all_succeed(lab.train(&[]));
    lab.report().is_clean();
}

#[test]
fn a_host_that_is_down_is_no_firewall() {
    let lab = Lab::new(2);
    lab.sh(0, "ip link set eth0 down");
    lab.run(1, Program::train(1, 2, &[]).env("TRAIN_TIMEOUT", 4)).fails();
    lab.report().is_quiet().says(&["the host is down"]);
}
