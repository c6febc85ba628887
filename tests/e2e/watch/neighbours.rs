//! What else runs on a node raises no alarm, and does not reach a job or its capture.

use super::{as_user, events_of, idle_watch, in_slurm_job, lone_rank, metric, wait_for_metric};
use crate::support::steering::{Stopped, churn};
use crate::support::{
    Background, Lab, Outcome, PYTHON, Program, Running, squatter, torch, wait_until,
};

const NEIGHBOUR: u32 = 4343;
const UNHOOKED: &str = "system calls are no longer hooked";

/// On the host's network, with its own name and a hosts file of 12 MiB.
fn container(lab: &Lab) -> Running {
    let hosts = lab.path("huge-hosts");
    std::fs::write(&hosts, "127.0.1.1 intruder node0\n".repeat(500_000)).unwrap();
    let enter =
        format!("hostname intruder; mount --bind {hosts} /etc/hosts; exec env RANK=0 \"$@\"");
    let code = "while True: socket.create_server(('', 0)); print('listened'); time.sleep(0.5)";
    let program = in_slurm_job(900, as_user(NEIGHBOUR, Program::python(code))).env("WORLD_SIZE", 1);
    lab.spawn(0, program.under(&["unshare", "--mount", "--uts", "sh", "-ec", &enter, "sh"]))
}

/// Programs of one user that each get a capture, and do nothing.
fn idle_programs(lab: &Lab, watch: &mut Running, count: u32) -> Vec<Running> {
    let ids = 1000..1000 + count;
    let idle = |id| lab.spawn(0, sleeper(id));
    let programs = ids.clone().map(idle).collect();
    ids.for_each(|id| _ = watch.wait_for(&format!("[slurm-{id}] found a job of user {NEIGHBOUR}")));
    programs
}

fn sleeper(id: u32) -> Program {
    let program = in_slurm_job(id, as_user(NEIGHBOUR, Program::new(&["sleep", "3600"])));
    program.env("RANK", 0).env("WORLD_SIZE", 1)
}

/// A readiness probe, three times a second.
fn probes(lab: &Lab) -> Running {
    let script = "while :; do RANK=0 WORLD_SIZE=2 cat /dev/null; sleep 0.3; done";
    lab.spawn(0, Program::new(&["sh", "-c", script]))
}

fn with_torch(code: &str) -> Program {
    Program::new(&[&torch("python"), "-uc", &format!("import torch\n{code}")])
}

fn web_server() -> Program {
    with_torch(
        "import http.server as web
server = web.HTTPServer(('', 8000), web.BaseHTTPRequestHandler); print('serving'); server.serve_forever()",
    )
}

fn web_client(lab: &Lab) -> Running {
    let code = "while True: socket.create_connection(('127.0.0.1', 8000)).close(); time.sleep(10)";
    lab.spawn(0, Program::python(code))
}

/// Ranks whose nccl.conf is leased, or in a folder that hangs. The folder is let go first, since
/// nothing that waits for it can end.
struct Stuck {
    _hung: Stopped,
    _ranks: Vec<Running>,
    _holders: [Background; 2],
}

fn stuck_processes(lab: &Lab) -> Stuck {
    let leased = lab.path("leased");
    lab.sh(0, &format!("mkdir {leased}; for n in $(seq 0 69); do echo a=b > {leased}/$n; done"));
    let take_leases = format!(
        "import fcntl; signal.signal(signal.SIGIO, signal.SIG_IGN)
for n in range(70): fcntl.fcntl(os.open(f'{leased}/{{n}}', os.O_RDWR), fcntl.F_SETLEASE, fcntl.F_WRLCK)
print('ready'); time.sleep(3600)"
    );
    let (server, lease) =
        (lab.remote_folder("homes"), lab.outsider(0, Program::python(&take_leases)));
    let hung = Stopped::new(server.pid());
    let rank = |number: u32| {
        let leasing = sleeper(901).env("NCCL_CONF_FILE", format!("{leased}/{number}"));
        [leasing, sleeper(902).env("HOME", lab.path(&format!("homes/{number}")))]
    };
    let ranks = (0..70).flat_map(rank).map(|program| lab.spawn(0, program)).collect();
    Stuck { _hung: hung, _ranks: ranks, _holders: [server, lease] }
}

#[test]
fn a_containers_name_and_hosts_file_stay_its_own() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &[]);
    let mut job = lab.spawn(0, lone_rank(7, "s = socket.create_server(('', 0)); time.sleep(3600)"));
    watch.wait_for("[slurm-7] found a job");
    let mut container = container(&lab);
    let has_its_own = || events_of(&lab, 900).contains(r#""name":"intruder""#);
    wait_until("the container's host is recorded", has_its_own, || watch.output());
    job.stop();
    container.stop();
    watch.wait_for("[slurm-7] ended; ").wait_for("[slurm-900] ended; ");
    let events = events_of(&lab, 7);
    assert!(events.contains(r#""names":["node0"]"#) && !events.contains("intruder"));
    let own = Outcome::of(&[lab.path(&format!("captures/users/{NEIGHBOUR}")).into()]);
    assert_eq!((&own.json["partial"], &own.json["hosts"][0]), (&false.into(), &"intruder".into()));
}

/// A rank that serves itself on port 29500, and leaves a connection in TIME_WAIT there.
fn user_of_the_port(lab: &Lab, id: u32, script: &str) -> Program {
    let code = "import socket, time; time.sleep(0.5); server = socket.create_server(('', 29500))
client = socket.create_connection(('127.0.0.1', 29500)); server.accept()[0].close(); time.sleep(0.5)";
    std::fs::write(lab.path(script), code).unwrap();
    let program = in_slurm_job(id, Program::new(&[PYTHON, &lab.path(script)]));
    program.env("RANK", 0).env("WORLD_SIZE", 1)
}

#[test]
fn a_port_that_is_used_again_shows_nothing_of_its_earlier_user() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &[]);
    lab.spawn(0, as_user(NEIGHBOUR, user_of_the_port(&lab, 900, "moonshot.py"))).succeeds();
    watch.wait_for("[slurm-900] ended; ");
    lab.spawn(0, as_user(4242, user_of_the_port(&lab, 7, "mine.py"))).succeeds();
    watch.wait_for("[slurm-7] ended; ");
    let events = events_of(&lab, 7);
    assert!(events.contains(":29500") && events.contains("mine.py"));
    assert!(!events.contains("moonshot") && !events.contains(&format!(r#""uid":{NEIGHBOUR}"#)));
}

#[test]
fn idle_programs_take_no_room_from_a_jobs_capture() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &[]);
    let _idle = idle_programs(&lab, &mut watch, 50);
    lab.spawn(0, lone_rank(7, &format!("time.sleep(1)\n{}", churn(3000)))).succeeds();
    watch.wait_for("[slurm-7] ended; ");
    let events = events_of(&lab, 7);
    assert_eq!(events.matches(r#""change":"established""#).count(), 6000);
    assert!(!events.contains(r#""event":"lost""#));
}

#[test]
fn files_that_cannot_be_read_hold_up_no_other_job() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &[]);
    let _stuck = stuck_processes(&lab);
    std::fs::write(lab.path(".nccl.conf"), "NCCL_SOCKET_IFNAME=ib7\n").unwrap();
    // It has no rank's variables, and so is found in /proc.
    let library = crate::support::nccl_library("2.21.5");
    let code = format!(
        "import ctypes; ctypes.CDLL({library:?})\ns = socket.create_server(('', 0)); time.sleep(3600)"
    );
    let _job = lab.spawn(0, in_slurm_job(7, Program::python(&code)).env("HOME", lab.path("")));
    watch.wait_for("[slurm-7] found a job");
    for fact in
        [r#""names":["node0"]"#, r#""value":"ib7""#, r#""version":"2.21.5""#, r#""refused":null"#]
    {
        wait_until(fact, || events_of(&lab, 7).contains(fact), || events_of(&lab, 7));
    }
}

#[test]
fn a_probe_with_a_ranks_variables_does_not_keep_system_calls_hooked() {
    let lab = Lab::new(1);
    let watch = idle_watch(&lab, 0, &[]);
    let _probes = probes(&lab);
    let unhookings = || watch.output().matches(UNHOOKED).count();
    wait_until("the hook comes off between probes", || unhookings() > 5, || watch.output());
    assert!(!watch.output().contains("found a job"), "{}", watch.output());
}

#[test]
fn a_taken_port_is_a_fault_of_training_for_a_store_and_not_for_a_web_server() {
    let lab = Lab::new(1);
    let _squatter = lab.outsider(0, squatter(8000));
    let mut watch = idle_watch(&lab, 0, &[]);
    let errors = r#"ranksnoop_findings_total{code="port-in-use",severity="error"}"#;
    lab.spawn(0, in_slurm_job(900, web_server())).fails();
    watch.wait_for("[slurm-900] ended; ");
    wait_for_metric(&lab, "ranksnoop_jobs", 0.0);
    assert!(!watch.output().contains("error[") && metric(&lab, errors) == Some(0.0));

    let store =
        "torch.distributed.init_process_group('gloo', 'tcp://node0:8000', rank=0, world_size=2)";
    lab.spawn(0, in_slurm_job(7, with_torch(store))).fails();
    watch.wait_for("[slurm-7] error[port-in-use]");
    wait_for_metric(&lab, errors, 1.0);
}

#[test]
fn a_stalled_rank_is_named_beside_all_of_them() {
    let lab = Lab::new(1);
    let mut watch = idle_watch(&lab, 0, &[]);
    let _idle = idle_programs(&lab, &mut watch, 50);
    let mut server = lab.spawn(0, in_slurm_job(903, web_server()));
    server.wait_for("serving");
    lab.spawn(0, in_slurm_job(904, web_server())).fails();
    let library = crate::support::nccl_library("2.21.5").display().to_string();
    let checked =
        lab.nccl_user(&library, &["loop", &lab.path("end")]).under(&["valgrind", "--tool=none"]);
    let mut checked = lab.spawn(0, in_slurm_job(905, checked));
    lab.open("end.calls");
    let _others = [container(&lab), probes(&lab), web_client(&lab)];
    let _stuck = stuck_processes(&lab);
    lab.spawn(0, as_user(NEIGHBOUR, user_of_the_port(&lab, 906, "moonshot.py"))).succeeds();

    let steps = ["init", "reduce", "gate_on_rank_1", "reduce", "finish"];
    let mut job = lab.spawn(0, in_slurm_job(7, Program::torchrun("--nproc-per-node 2", &steps)));
    watch.wait_for("[slurm-7] note[rank-stalled]: 1 rank waits for rank 1 on node0");
    wait_for_metric(&lab, "ranksnoop_stalled_ranks", 2.0);
    job.stop();
    watch.wait_for("[slurm-7] ended; faults");
    let report = Outcome::of(&[lab.path("captures/users/0/slurm-7").into()]);
    report.names_ranks("rank-stalled", &["node0"], "rank 1").is("proven").says(&["train.py:"]);
    assert_eq!(metric(&lab, "ranksnoop_lost_events_total"), Some(0.0));
    let (events, log) = (events_of(&lab, 7), watch.output());
    assert!(!events.contains("intruder") && !events.contains("moonshot"));
    assert!(
        log.lines().all(|line| !line.contains("error[") || line.contains("[slurm-7]")),
        "{log}"
    );
    lab.open("end");
    assert!(checked.succeeds().contains("called"));
}

mod slow {
    use super::*;

    #[test]
    fn a_web_server_that_gets_requests_does_not_keep_system_calls_hooked() {
        let lab = Lab::new(1);
        let watch = idle_watch(&lab, 0, &[]);
        let mut server = lab.spawn(0, web_server());
        server.wait_for("serving");
        let _client = web_client(&lab);
        let unhookings = || watch.output().matches(UNHOOKED).count();
        let before = unhookings();
        wait_until("the hook comes off", || unhookings() > before, || watch.output());
    }
}
