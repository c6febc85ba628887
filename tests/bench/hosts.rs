//! `attach --hosts`: on hosts with real sshd, and on more that a script plays from made-up captures.

use std::fs;
use std::time::Instant;

use serde_json::{Value, json};

use crate::reporting::run;
use crate::statistics::heading;
use crate::support::cluster::Cluster;
use crate::support::site::Site;
use crate::support::{Lab, Program, RANKSNOOP, nccl_library};

const REAL_HOSTS: u8 = 64;
const PLAYED_HOSTS: u32 = 1024;

/// Logs in for half a second, then speaks as an agent does. Its log shows how many start at once.
const PLAYER: &str = r#"
while [ "${1#-}" != "$1" ]; do shift; done
echo + >>"${0%/*}/log"; sleep 0.5
echo '@ranksnoop "wants-mission"'
cat "${0%/*}/$1"
echo - >>"${0%/*}/log"; echo '@ranksnoop {"attached":8}'
while read -r order && [ "$order" != '"stop"' ]; do
    [ "$order" != '"pulse"' ] || echo '@ranksnoop "pulse"'
done
echo '@ranksnoop {"event":{"t":60000000000,"event":"end"}}'
echo '@ranksnoop "finished"'
"#;

/// A rank of real NCCL on each host, of which a firewall keeps one from the root.
pub fn real() {
    let (site, nodes) = (Site::new(REAL_HOSTS), usize::from(REAL_HOSTS));
    let library = nccl_library("2.21.5");
    let rule = "add table ip t; add chain ip t in { type filter hook input priority 0; }; \
                add rule ip t in ip saddr 192.168.77.3 drop";
    site.lab.sh(0, &format!("nft '{rule}'"));
    site.lab.sh(2, "echo 99 > /proc/sys/net/ipv4/tcp_syn_retries");
    let rank = |node| {
        let variables = Program::train(node, nodes, &[]).variables;
        let mut program = site.lab.nccl(&library, "job", node, nodes);
        program.variables.extend(variables);
        // NCCL spins while it waits, and here all hosts share the cores.
        site.spawn(node, program.under(&["nice", "-n", "19"]))
    };
    let _ranks = Vec::from_iter((0..nodes).map(rank));
    (0..nodes).for_each(|node| site.lab.wait_for_socket(node, "LISTEN.*192.168"));
    heading(
        &format!("`attach --hosts` on {nodes} hosts with real sshd, all on this machine"),
        &["ranksnoop", "Hosts recorded", "Found", "Seconds to start", "In all", "Peak memory, MiB"],
    );
    for how in ["copied", "installed"] {
        let peak = site.lab.path("peak");
        let attach = site.command(&format!("attach --format json --hosts node[0-{}]", nodes - 1));
        let attach = attach.under(&["/usr/bin/time", "-q", "-f", "%M", "-o", &peak]);
        let (started, mut attach) = (Instant::now(), site.lab.spawn(site.login(), attach));
        attach.wait_for("attached to");
        let start = started.elapsed().as_secs_f64();
        attach.status();
        let (all, output) = (started.elapsed().as_secs_f64(), attach.output());
        let report: Value = serde_json::from_str(&output[output.find("\n{").unwrap()..]).unwrap();
        let recorded = nodes - report["unreached"].as_array().unwrap().len();
        let peak = fs::read_to_string(peak).unwrap().trim().parse::<f64>().unwrap() / 1024.0;
        let found = report["findings"][0]["code"].as_str().unwrap_or("nothing");
        report["unreached"].as_array().unwrap().iter().for_each(|host| eprintln!("{host}"));
        println!("| {how} | {recorded} | {found} | {start:.1} | {all:.1} | {peak:.0} |");
        (0..nodes).for_each(|node| site.install(node));
    }
}

pub fn played(lab: &Lab) {
    let (made, plays) = (lab.path("made"), lab.path("plays"));
    [&made, &plays].into_iter().for_each(|folder| fs::create_dir(folder).unwrap());
    Cluster::write(PLAYED_HOSTS, 77, made.as_ref());
    for host in 0..PLAYED_HOSTS {
        let capture = fs::read_to_string(format!("{made}/{host:04}.jsonl")).unwrap();
        let mut lines = capture.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let name = format!("gpu-{host:04}");
        let header = json!({"capture": {"host": name, "header": lines.next()}});
        let events = lines.filter(|event| event["event"] != "end").map(|one| json!({"event": one}));
        let play = [header].into_iter().chain(events).map(|line| format!("@ranksnoop {line}\n"));
        fs::write(format!("{plays}/{name}"), String::from_iter(play)).unwrap();
    }
    fs::write(format!("{plays}/ssh"), PLAYER).unwrap();

    let attach = Program::new(&[RANKSNOOP, "attach", "--dir", &lab.path("captures")])
        .args(&["--hosts", &format!("gpu-[0000-{}]", PLAYED_HOSTS - 1)])
        .args(&["--ssh", &format!("sh {plays}/ssh")]);
    let (attach, report) = (run(lab, &attach.words()), run(lab, &[RANKSNOOP, "report", &made]));
    let is_right = attach.output.contains("error[loopback-advertised]")
        && attach.output.contains("gpu-0077")
        && !attach.output.contains("not recorded");
    assert!(is_right, "{}", attach.output);
    let log = fs::read_to_string(format!("{plays}/log")).unwrap();
    let starting = log.lines().scan(0, |now, line| {
        *now += if line == "+" { 1 } else { -1 };
        Some(*now)
    });
    heading(
        &format!("`attach --hosts` on {PLAYED_HOSTS} played hosts of 8 ranks"),
        &["Measure", "Value"],
    );
    println!("| Most hosts starting at once | {} |", starting.max().unwrap());
    println!("| Seconds, with the fault named | {:.1} |", attach.seconds);
    println!("| Peak memory, MiB | {:.0} |", attach.mebibytes);
    println!("| That of `report` on the same captures | {:.0} |", report.mebibytes);
}
