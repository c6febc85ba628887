//! The same binary on Debian's kernels, under QEMU.

use std::time::Instant;

use crate::support::guest::{Guest, report_in};
use crate::support::ledgers::{check_linked, events_in};
use crate::support::provided;

const MODULES: &str = "crc32c_generic veth bridge nft_chain_nat nft_redir tcp_diag";

/// A part of the guest's script, and what its output must show.
struct Step {
    name: &'static str,
    script: &'static str,
    check: fn(&str),
}

const STEPS: &[Step] = &[
    Step {
        name: "demo",
        script: "ranksnoop doctor && ranksnoop demo",
        check: |output| {
            says(output, &["received 80 bytes and read 80", "table `inet av`", "\nstatus 0"]);
        },
    },
    Step {
        name: "a port that is only bound",
        script: "mkfifo ready; ranksnoop internal act bind 0.0.0.0:29500 >ready & read line <ready
                 ranksnoop run -- ranksnoop internal act gloo-rank 0 127.0.0.1:29500; kill $!",
        check: |output| says(output, &["bound to 0.0.0.0:29500, without listening"]),
    },
    Step {
        name: "a healthy run",
        script: "ip link add eth0 up type veth peer name eth1; ip link set eth1 up
                 ip address add 10.0.0.1/24 dev eth0
                 ranksnoop probe --backend bootstrap --max-bytes 16K --timeout 300 --format json",
        check: |output| {
            let report = report_in(output);
            report.is_clean();
            assert_eq!(report.column("ranks", "rank"), ["0", "1"]);
            assert!(report.protocols().contains("nccl-bootstrap"), "{:?}", report.protocols());
            assert_eq!(report.json["probe"]["completed"], true);
            says(output, &["\nstatus 0"]);
        },
    },
    Step {
        name: "trace",
        script: "ranksnoop trace -- ranksnoop internal act bind 192.0.2.1:29500",
        check: |output| says(output, &["tcp 192.0.2.1:29500) = -1 EADDRNOTAVAIL"]),
    },
    Step {
        name: "attach --all",
        script: "rank() {
                     RANK=$1 WORLD_SIZE=2 MASTER_ADDR=$2 MASTER_PORT=$3 \
                         exec $4 ranksnoop internal act gloo-rank $1 $2:$3 >>ranks.log 2>&1
                 }
                 listens() { until grep -q :$(printf %04X $1) /proc/net/tcp*; do sleep 0.2; done; }
                 echo 10.1.0.1 guest >/etc/hosts; mkdir -p /run /var/run
                 ip netns add far; ip link add near up type veth peer name eth0 netns far
                 ip address add 10.1.0.1/24 dev near
                 ip -n far address add 10.1.0.2/24 dev eth0; ip -n far link set eth0 up
                 nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; }
                      add rule inet wall in ip saddr 10.1.0.2 tcp dport 29700 drop'
                 ranksnoop internal act listen 0.0.0.0:8080 >/dev/null 2>&1 & listens 8080
                 rank 0 10.1.0.1 29700 & listens 29700
                 rank 1 10.1.0.1 29700 'ip netns exec far' &
                 rank 1 127.0.0.1 29600 &
                 ranksnoop attach --all --duration 15 --format json",
        check: |output| {
            let report = report_in(output);
            let mut codes = report.column("findings", "code");
            codes.sort();
            assert_eq!(codes, ["firewall-blocked", "no-listener"]);
            let jobs = report.column("findings", "job");
            assert_ne!(jobs[0], jobs[1]);
            let ranks_of = |job| report.column("ranks", "job").iter().filter(|of| *of == job).count();
            let mut sizes: Vec<_> = jobs.iter().map(ranks_of).collect();
            sizes.sort();
            assert_eq!(sizes, [1, 2]);
            assert!(!report.json.to_string().contains(":8080"));
            says(output, &["attached to 3 processes", "table `inet wall`", "\nstatus 1"]);
        },
    },
    Step {
        name: "attach --cgroup",
        script: "mount -t cgroup2 cgroup /sys/fs/cgroup; mkdir -p /sys/fs/cgroup/job/task
                 RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29900 \
                     ranksnoop internal act gloo-rank 1 127.0.0.1:29900 >/dev/null 2>&1 &
                 echo $! >/sys/fs/cgroup/job/task/cgroup.procs
                 ranksnoop attach --cgroup /job --duration 12 --format json",
        check: |output| {
            assert_eq!(report_in(output).column("findings", "code"), ["no-listener"]);
            says(output, &["attached to 1 process;", "127.0.0.1:29900"]);
        },
    },
    Step {
        name: "watch",
        script: "chmod 755 .; mkfifo ready
                 ranksnoop internal act bind 0.0.0.0:29400 >ready & read line <ready
                 ranksnoop watch --dir captures --ready started >log 2>&1 &
                 until [ -e started ] || ! kill -0 $!; do sleep 1; done
                 SLURM_JOB_ID=7 RANK=0 WORLD_SIZE=2 MASTER_PORT=29400 \
                     sh -c 'sleep 5; exec ranksnoop internal act gloo-rank 0 127.0.0.1:29400'
                 until grep -q 'slurm-7. ended' log || ! kill -0 $!; do sleep 1; done
                 kill $!; wait $!; cat log",
        check: |output| {
            says(output, &["[slurm-7] error[port-in-use]", "bound to 0.0.0.0:29400, without"]);
        },
    },
];

#[track_caller]
fn says(output: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(output.contains(phrase), "the guest did not say {phrase:?}");
    }
}

/// Before Linux 6.10 each probe is a perf event.
#[test]
fn each_kernel_counts_collectives() {
    for kernel in provided("RANKSNOOP_TEST_KERNELS") {
        let output = Guest::new(&kernel, "tcp_diag", &[]).with_linked_nccl().run(
            "timeout 600 ranksnoop -v run --dir . -- linked_nccl 200
             od -An -v -tu1 *.zst | sed 's/^/capture:/'",
        );
        let lines = output.lines().filter_map(|line| line.strip_prefix("capture:"));
        let bytes = lines.flat_map(str::split_whitespace).map(|byte| byte.parse::<u8>().unwrap());
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, Vec::from_iter(bytes)).unwrap();
        check_linked(&events_in(&[file.path().into()]), 200);
    }
}

#[test]
fn a_kernel_in_lockdown_is_named_with_or_without_securityfs() {
    for kernel in provided("RANKSNOOP_TEST_KERNELS") {
        let output = Guest::new(&kernel, "tcp_diag", &[]).run_with(
            "lockdown=confidentiality",
            "ranksnoop doctor; mount -t securityfs none /sys/kernel/security; ranksnoop run -- true",
        );
        assert_eq!(output.matches("this kernel is locked down").count(), 2);
        assert!(!output.contains("bug in ranksnoop"));
    }
}

mod slow {
    use super::*;

    #[test]
    fn each_kernel_tells_faults_from_a_healthy_run() {
        let in_own_folder = |Step { script, .. }: &Step| {
            format!("echo '=== step'; (cd $(mktemp -d); {script}); echo status $?\n")
        };
        let steps: String = STEPS.iter().map(in_own_folder).collect();
        let mut failures = Vec::new();
        for kernel in provided("RANKSNOOP_TEST_KERNELS") {
            let (guest, started) = (Guest::new(&kernel, MODULES, &["ip", "nft"]), Instant::now());
            let release = guest.release().to_owned();
            let output =
                guest.run(&format!("uname -rm; grep -m1 KernelPageSize /proc/1/smaps\n{steps}"));
            let mut parts = output.split("=== step");
            says(parts.next().unwrap(), &[&release]);
            for step in STEPS {
                let part = parts.next().unwrap_or_default();
                // One kernel's failure must not hide how the others fare.
                if std::panic::catch_unwind(|| (step.check)(part)).is_err() {
                    failures.push(format!("{release}: {}", step.name));
                }
            }
            println!("{release} took {:.0?}", started.elapsed());
        }
        assert_eq!(failures, [""; 0]);
    }
}
