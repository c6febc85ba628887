//! `bond-imbalance`, in a guest, since not every kernel that runs the tests has bonding.

use crate::support::guest::{Guest, report_in};
use crate::support::provided;

#[test]
fn one_flow_leaves_a_member_idle_in_each_mode_and_the_printed_fix_works() {
    let script = format!(
        r#"{}
        bond balance-alb; send 1
        bond 802.3ad; send 1
        bond balance-xor; send 4
        ip netns exec near $(ranksnoop report captures | sed -n 's/.*run `sudo \([^`]*\)`.*/\1/p'); send 16
        bond active-backup; send 1"#,
        include_str!("../programs/bond.sh")
    );
    let output = Guest::new(
        &provided("RANKSNOOP_TEST_KERNELS")[0],
        "veth bridge bonding sch_tbf tcp_diag",
        &["ip", "tc"],
    )
    .run(&script);
    let reports: Vec<_> = output.split("=== report").skip(1).map(report_in).collect();
    let [alb, lacp, xor, cured, backup] = &reports[..] else { panic!("a part did not run") };
    for (report, phrases) in [
        (alb, ["(balance-alb)", "whatever the hash policy", "rebuilt as 802.3ad"]),
        (lacp, ["(802.3ad)", "over 1 connection;", "xmit_hash_policy layer3+4"]),
        (xor, ["(balance-xor)", "hash policy layer2 puts", "NCCL_NSOCKS_PERTHREAD=4"]),
    ] {
        report
            .warns("bond-imbalance", &["guest"])
            .says(&phrases)
            .says(&["the members carried: eth0"]);
    }
    for report in [cured, backup] {
        report.names_all(&[]);
        assert_eq!(report.column("traffic", "interface"), ["bond0"]);
    }
}
