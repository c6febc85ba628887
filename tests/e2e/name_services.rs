//! Look-ups that do not go from glibc to a name server: through systemd-resolved, nscd and sssd,
//! and musl's own.

use std::fs;

use crate::names::{by_name, with_resolver};
use crate::support::{
    Background, Lab, MASTER, Program, Running, in_tests, provided, squatter, wait_until,
};

const UNRESOLVED: &str = "name-unresolved";
/// A rank that finds its master as PyTorch does, after asking for a name that is not the job's.
const FINDS_MASTER: &str = "try: socket.getaddrinfo(os.environ['OTHER_NAME'], 80)
except (KeyError, OSError): pass
while True:
 try: found = socket.getaddrinfo(os.environ['MASTER_ADDR'], 29500)[0][4]; break
 except OSError: time.sleep(0.5)
socket.create_connection(found)";

/// node1 looks names up through one daemon, which asks node0, where something listens as the master.
struct Site {
    _daemon: Running,
    _servers: [Background; 2],
    lab: Lab,
}

impl Site {
    fn new(service: &str, answer: &str) -> Self {
        let (lab, resolver) = with_resolver(answer);
        let packages = provided("RANKSNOOP_TEST_NAME_SERVICES")[0].display().to_string();
        let script = in_tests("programs/name_service.sh");
        let daemon =
            lab.spawn(1, Program::new(&["sh", &script, &packages, &lab.path(""), service, MASTER]));
        let socket = match service {
            "nscd" => "nscd/socket",
            "sssd" => "pipes/nss",
            _ => "io.systemd.Resolve ",
        };
        let listens = || lab.sh(1, "ss -xl").contains(socket);
        wait_until("the daemon listens", listens, || daemon.output());
        Self { _daemon: daemon, _servers: [resolver, lab.outsider(0, squatter(29500))], lab }
    }
}

fn as_rank(program: Program) -> Program {
    Program { variables: by_name(1).variables, ..program }
}

/// Names the fault, and is quiet once `mend` has put it right.
fn names_the_master(lab: &Lab, rank: Program, phrases: &[&str], mend: impl FnOnce()) {
    lab.run(1, rank.clone()).wait_for("note[name-unresolved]").stop();
    lab.report().names(UNRESOLVED, &["node1"]).is("proven").says(phrases);
    assert!(!lab.capture_text(1).contains("payroll"));

    lab.forget_captures();
    mend();
    lab.run(1, rank).succeeds();
    lab.report().is_quiet();
    assert!(lab.capture_text(1).contains(r#""outcome":"found""#));
}

fn python_rank() -> Program {
    as_rank(Program::python(FINDS_MASTER)).env("OTHER_NAME", "payroll.example")
}

fn add_record(lab: &Lab) {
    fs::write(lab.path("answer"), MASTER).unwrap();
}

#[test]
fn a_name_that_systemd_resolved_does_not_find() {
    for service in ["resolved", "resolved-stub"] {
        let Site { lab, .. } = &Site::new(service, "no");
        let phrases = ["asked systemd-resolved for node0", "no such name", "`resolvectl domain`"];
        names_the_master(lab, python_rank(), &phrases, || add_record(lab));
    }
}

#[test]
fn a_name_that_nscd_does_not_find_and_the_printed_fix_works() {
    let Site { lab, .. } = &Site::new("nscd", "no");
    let phrases = ["asked nscd for node0", "no such name", "`sudo nscd -i hosts`"];
    names_the_master(lab, python_rank(), &phrases, || {
        add_record(lab);
        lab.sh(1, "nscd -i hosts");
    });
}

#[test]
fn a_name_that_sssd_does_not_find() {
    let Site { lab, .. } = &Site::new("sssd", "no");
    names_the_master(lab, python_rank(), &["asked sssd for node0", "no such name"], || {
        lab[1].set_hosts_file(&format!("192.168.77.2 node1\n{MASTER} node0\n")).unwrap();
    });
}

/// With a pod's search domains, and a second name server that is not there.
fn on_musl(answer: &str) -> (Lab, [Background; 2], Program) {
    let (lab, resolver) = with_resolver(answer);
    let settings = format!(
        "nameserver 127.0.0.1\nnameserver {MASTER}\nsearch jobs.svc.cluster.local cluster.local\n\
         options ndots:5 timeout:3\n"
    );
    fs::write(lab.path("node1.resolv.conf"), settings).unwrap();
    let program = lab.path("musl_rank");
    lab.sh(1, &format!("musl-gcc -static -o {program} {}", in_tests("programs/musl_rank.c")));
    let master = lab.outsider(0, squatter(29500));
    (lab, [resolver, master], as_rank(Program::new(&[&program])))
}

#[test]
fn a_name_that_musl_does_not_find() {
    let (lab, _servers, rank) = on_musl("no");
    names_the_master(&lab, rank, &["asked DNS for node0", "no such name"], || add_record(&lab));
}

mod slow {
    use super::*;
    use crate::support::{all_succeed, stop_all};

    #[test]
    fn a_silent_name_server_delays_musl_and_the_printed_fix_works() {
        let (lab, _servers, rank) = on_musl("silence");
        let rank = rank.env("MASTER_ADDR", MASTER);
        lab.run(1, rank.clone()).succeeds();
        let report = lab.report();
        assert_eq!(report.findings(), ["note[dns-stall]"]);
        report.says(&["the name of 192.168.77.1", "does not answer"]);

        lab[1].set_hosts_file(&report.command().replace("NAME", "node0")).unwrap();
        lab.forget_captures();
        lab.run(1, rank).succeeds();
        lab.report().is_quiet();
    }

    /// PyTorch needs the master's port for itself.
    fn for_pytorch(service: &str, answer: &str) -> (Running, Background, Lab) {
        let Site { _daemon: daemon, _servers: [resolver, _], lab } = Site::new(service, answer);
        (daemon, resolver, lab)
    }

    #[test]
    fn pytorch_lacks_its_master_through_each_daemon_and_the_printed_fix_works() {
        for service in ["resolved", "resolved-stub", "nscd", "sssd"] {
            let (_daemon, _resolver, lab) = for_pytorch(service, "no");
            let mut ranks = lab.run_each(by_name);
            ranks[1].wait_for("note[name-unresolved]");
            lab.wait_for_socket(0, "LISTEN.*:29500");
            stop_all(&mut ranks);
            let (name, value) = lab.report().names(UNRESOLVED, &["node1"]).is("proven").setting();

            lab.forget_captures();
            all_succeed(lab.run_each(|rank| by_name(rank).env(&name, &value)));
            lab.report().is_clean();
        }
    }

    #[test]
    fn a_silent_name_server_behind_a_daemon_delays_pytorch_and_the_printed_fix_works() {
        for (service, phrases) in [
            ("resolved", ["systemd-resolved on node1", "`resolvectl status`"]),
            ("resolved-stub", ["systemd-resolved on node1", "`resolvectl status`"]),
            ("nscd", ["nscd on node1", "restart nscd"]),
        ] {
            let (_daemon, _resolver, lab) = for_pytorch(service, "silence");
            all_succeed(lab.train(&[]));
            let line = lab.report().notes(&["dns-stall"]).says(&phrases).command();

            lab[1].set_hosts_file(&format!("192.168.77.2 node1\n{line}\n")).unwrap();
            lab.forget_captures();
            all_succeed(lab.train(&[]));
            lab.report().is_clean();
        }
    }
}
