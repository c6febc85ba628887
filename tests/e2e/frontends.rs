//! `firewall-blocked` on what real ufw and firewalld generate, and on rules that the kernel judges too.

use crate::firewalls::{CODE, container_rules, load, misroute, rejected, stuck, the_fix_works};
use crate::support::{Lab, MASTER, Program, Running, in_tests, provided, wait_until};

fn with_frontends() -> Lab {
    let (lab, unpacked) = (Lab::new(2), provided("RANKSNOOP_TEST_FRONTENDS").remove(0));
    let script = format!("{} {}", in_tests("programs/firewall_tools.sh"), unpacked.display());
    (0..2).for_each(|host| _ = lab.sh(host, &script));
    lab
}

/// The host's own D-Bus, and firewalld on it.
fn start_firewalld(lab: &Lab, host: usize) -> [Running; 2] {
    let bus = ["dbus-daemon", "--system", "--nofork", "--nopidfile", "--print-address"];
    let mut bus = lab.spawn(host, Program::new(&bus));
    bus.wait_for("unix:");
    let daemon = lab.spawn(host, Program::new(&["firewalld", "--nofork", "--nopid"]));
    wait_until(
        "firewalld runs",
        || lab[host].sh("firewall-cmd --state").is_ok(),
        || daemon.output(),
    );
    [daemon, bus]
}

#[test]
fn firewalld_is_blamed_until_its_printed_command_has_run() {
    let lab = with_frontends();
    let _daemons = [0, 1].map(|host| start_firewalld(&lab, host));
    for host in 0..2 {
        lab.sh(host, "firewall-cmd --zone=work --add-interface=eth0; firewall-cmd --zone=work --add-port=29500/tcp");
    }
    let report = stuck(&lab, CODE);
    report
        .names(CODE, &["node0"])
        .is("proven")
        .says(&["chain `filter_IN_work`: `reject", "`sudo firewall-cmd --zone=work "]);
    the_fix_works(&lab, &report, &[0, 1]);

    lab.forget_captures();
    misroute(&lab);
    lab.sh(1, "echo 10.99.0.2 node1 >/etc/hosts");
    stuck(&lab, "unreachable-address").names("unreachable-address", &["node1"]).is("proven");
}

#[test]
fn ufw_shuts_the_masters_port_too_and_its_printed_command_works() {
    for (setting, host, quote) in [
        ("limit 22/tcp", 0, "`-P INPUT DROP`"),
        ("reject out 29500/tcp", 1, "-A ufw-user-output -p tcp -m tcp --dport 29500 -j REJECT"),
    ] {
        let lab = with_frontends();
        lab.sh(host, &format!("ufw --force enable; ufw {setting}"));
        let report = stuck(&lab, CODE);
        report.names(CODE, &[&lab[host].name]).is("proven").says(&[quote, "`sudo ufw "]);
        the_fix_works(&lab, &report, &[host]);
    }
}

#[test]
fn twenty_thousand_of_kube_proxys_rules_are_evaluated_and_stay_small() {
    let lab = Lab::new(2);
    (0..2).for_each(|host| load(&lab, host, "iptables-nft-restore", &container_rules(5000)));
    lab.sh(0, "iptables-nft -A INPUT -p tcp --dport 40000 -j REJECT");
    rejected(&lab, MASTER).names(CODE, &["node0"]).is("proven");
    let text = lab.capture_text(0);
    let size =
        text.lines().find_map(|line| Some(line.split_once("\"rule_set\"")?.1.len())).unwrap();
    println!("the rule set takes {size} bytes");
    assert!(size < 64 << 10);
}

/// The kernel is the judge: the match either rejects with a reset, or leaves it to a later ICMP error.
#[test]
fn each_kind_of_match_is_decided_as_the_kernel_decides_it() {
    const NFT: &[&str] = &[
        "ip saddr @peers",
        "ip saddr != { 10.0.0.0/8, 192.168.77.2-192.168.77.9 }",
        "ip6 saddr != fd00::9",
        "ip saddr . meta l4proto . th dport { 192.168.77.2 . tcp . 40000, 10.0.0.1 . udp . 53 }",
        "udp dport != 53 drop; tcp dport < 1024",
        "tcp sport > 1023 tcp flags & (syn | ack) == syn",
        "iifname \"eth*\" fib daddr type local meta pkttype host",
        "fib saddr . iif oif missing",
        "meta mark & 0x10 != 0x10 ct state new",
        "ct status dnat",
        "iifname vmap { lo : accept, eth0 : goto empty }; meta l4proto tcp",
        "ct state vmap { invalid : drop, new : jump empty }; meta l4proto tcp",
    ];
    const IPTABLES: &[&str] = &[
        "-m iprange --src-range 192.168.77.2-192.168.77.3 -i eth+",
        "-m multiport ! --dports 22,39000:41000",
        "--syn -m addrtype --src-type UNICAST -m state --state NEW",
        "! -s 192.168.77.0/25",
    ];
    let nft = NFT.iter().map(|test| {
        format!(
            "nft 'table inet first {{ set peers {{ type ipv4_addr; flags interval; elements = {{ 192.168.77.0/30 }}; }}
                chain empty {{ }}
                chain in {{ type filter hook input priority 0; tcp dport 29500 accept; {test} reject with tcp reset; }}; }}'"
        )
    });
    let iptables = IPTABLES.iter().map(|test| {
        format!("iptables -A INPUT -p tcp -m tcp --dport 29500 -j ACCEPT; iptables -A INPUT -p tcp {test} -j REJECT --reject-with tcp-reset")
    });
    let over_ipv6 = nft.clone().take(3).map(|script| (script, "fd00::1"));
    let mut outcomes = Vec::new();
    for (script, address) in nft.chain(iptables).map(|script| (script, MASTER)).chain(over_ipv6) {
        println!("{script}");
        let lab = Lab::new(2);
        (0..2).for_each(|host| {
            _ = lab.sh(host, &format!("ip address add fd00::{}/64 dev eth0 nodad", host + 1))
        });
        lab.sh(0, &script);
        lab.sh(0, "nft 'table inet last { chain in { type filter hook input priority 9; tcp dport 40000 reject with icmpx admin-prohibited; }; }'");
        let report = rejected(&lab, address);
        report.names(CODE, &["node0"]).is("proven");
        let matched = report.text.contains("ECONNREFUSED");
        assert_eq!(report.text.contains("table `inet last`"), !matched);
        outcomes.push(matched);
    }
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
}
