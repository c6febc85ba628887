//! `probe --hosts`, through real sshd.

use crate::support::site::{BOB, Site};
use crate::support::{Outcome, Program, RANKSNOOP, squatter};

fn installed(nodes: u8) -> Site {
    let site = Site::new(nodes);
    (0..nodes.into()).for_each(|node| site.install(node));
    site
}

fn probe(site: &Site, words: &str) -> Outcome {
    Outcome::printed_by(&mut site.start(&format!("probe {words}")))
}

#[test]
fn healthy_hosts_are_clean_beside_a_job_on_the_usual_port() {
    let site = installed(2);
    let _job = site.lab.outsider(0, squatter(29500));
    let report = probe(&site, "--hosts node0,bob@node1 --max-bytes 64K");
    assert_eq!(report.is_clean().column("ranks", "host"), ["node0", "node1"]);
    assert_eq!(report.column("pairs", "outcome"), ["ok"]);
    assert_eq!(crate::schema::objections(&report.json), "");
    site.wait_until_only(&["python3"]);
}

#[test]
fn root_runs_no_program_of_the_users_and_the_probe_still_finds_their_python() {
    let site = Site::new(1);
    let (own, ran) = (site.lab.path("site/ranksnoop"), "/run/bob/ran");
    site.sh(0, &format!(
        "cd /usr/local/bin; touch ranksnoop-0.2.0; mount --bind {own} ranksnoop-0.2.0
         ln -s ranksnoop-0.2.0 ranksnoop; mkdir /run/bob; cd /run/bob
         for name in sh id stat readlink python3; do
             printf '#!/bin/sh\\necho %s $(/usr/bin/id -u) >> {ran}; exec /usr/bin/%s \"$@\"' $name $name > $name
         done
         chmod 755 *; touch ran; chown -R {BOB} .
         echo 'Defaults !secure_path' >> /etc/sudoers"
    ));
    let login = format!(
        "{} setpriv --reuid {BOB} --regid {BOB} --clear-groups env -i PATH=/run/bob:/usr/bin /bin/sh",
        site.entrance(0).join(" ")
    );
    let program = Program::new(&[RANKSNOOP, "probe", "--hosts", "a", "--backend", "gloo"]).args(&[
        "--ssh",
        &format!("sh -c 'exec {login}'"),
        "--dir",
        &site.lab.path("captures"),
    ]);
    let mut probe = site.lab.spawn(0, program);
    probe.status();
    let ran = site.sh(0, &format!("sort -u {ran}"));
    assert_eq!(ran, format!("python3 {BOB}\n"));
}

mod slow {
    use nix::sys::signal::{Signal, killpg};

    use super::*;
    use crate::support::torch;

    fn wall_between_1_and_2(site: &Site) {
        let rule = "add table ip t; add chain ip t in { type filter hook input priority 0; }; \
                    add rule ip t in ip saddr 192.168.77.2 drop";
        site.lab.sh(2, &format!("nft '{rule}'"));
    }

    #[test]
    fn the_one_pair_that_cannot_talk_is_named() {
        let site = installed(3);
        wall_between_1_and_2(&site);
        let report = probe(&site, "--hosts node[0-2] --max-bytes 64K --timeout 10");
        assert_ne!(report.says(&["node1 with node2 failed"]).json["verdict"], "clean");
        assert_eq!(
            report.column("pairs", "outcome").iter().filter(|one| *one == "failed").count(),
            1
        );
    }

    #[test]
    fn the_host_with_a_slow_link_is_named() {
        let site = installed(3);
        site.lab.sh(2, "tc qdisc add dev eth0 root tbf rate 4mbit burst 16kb latency 200ms");
        probe(&site, "--hosts node[0-2] --max-bytes 256K --iterations 2")
            .says(&["every pair with node2 was slow"]);
    }

    #[test]
    fn gloo_names_a_loopback_address_and_the_callers_setting_reaches_every_host() {
        let site = installed(2);
        site.lab[1].set_hosts_file("127.0.1.1 node1\n").unwrap();
        let words = format!("--hosts node[0-1] --max-bytes 1K --python {}", torch("python"));
        let report = probe(&site, &words);
        let (name, value) = report.names("loopback-advertised", &["node1"]).setting();
        let fixed = site.command(&format!("probe --format json {words}")).env(&name, value);
        Outcome::printed_by(&mut site.lab.spawn(site.login(), fixed)).is_clean();
    }

    #[test]
    fn a_host_that_is_untraced_or_absent_is_never_clean() {
        let site = Site::new(2);
        let report = probe(&site, "--hosts node0,ada@node1,node2 --max-bytes 1K");
        assert_eq!(report.column("unreached", "host"), ["ada@node1", "node2"]);
        assert_eq!(report.is_quiet().json["verdict"], "inconclusive");
    }

    #[test]
    fn ctrl_c_ends_ranks_that_hang() {
        let site = installed(3);
        wall_between_1_and_2(&site);
        let mut probe = site.start("probe --hosts node[0-2] --timeout 1000");
        site.lab.wait_for_socket(1, "SYN-SENT");
        killpg(probe.pid(), Signal::SIGINT).unwrap();
        let report = Outcome::printed_by(&mut probe);
        assert_eq!(
            report.says(&["stopped before it had finished"]).json["verdict"],
            "inconclusive"
        );
        assert_eq!(
            report.column("unreached", "reason"),
            ["it had no result when the probe stopped"; 3]
        );
        site.wait_until_only(&[]);
    }
}
