//! Whatever happens to the recorder, its folder or its reader, the job goes on.

use std::io::Read;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::steering::{COLLECTOR, RECORDER, Stopped, churn, descriptor_numbers};
use crate::support::{Background, Lab, Program, RANKSNOOP, squatter, wait_until};

/// Kills a helper, and waits until no program or map of the recorder is left in the kernel.
fn kill_and_find_nothing_left(lab: &Lab, victim: Pid) {
    let recorder = lab.helper(RECORDER);
    let [programs, maps] = ["prog_id", "map_id"].map(|id| descriptor_numbers(recorder, id, id));
    let left = || {
        let loaded = aya::programs::loaded_programs().flatten();
        loaded.filter(|program| programs.contains_key(&program.id())).count()
            + maps.keys().filter(|id| aya::maps::MapInfo::from_id(**id).is_ok()).count()
    };
    assert!(left() > 0);
    kill(victim, Signal::SIGKILL).unwrap();
    wait_until("its BPF objects are gone", || left() == 0, String::new);
}

/// Makes connections until `end` opens, then exits with 9.
fn busy_job(lab: &Lab) -> Program {
    Program::python(&format!(
        "{}while not os.path.exists('{}'):\n time.sleep(0.02)\n {}exit(9)",
        lab.gate("start"),
        lab.path("end"),
        churn(20)
    ))
}

#[test]
fn a_kill_before_or_amid_the_traffic_leaves_the_job_a_capture_and_no_bpf_object() {
    for (victim, connections) in [(RECORDER, 0), (RECORDER, 200), (COLLECTOR, 200)] {
        let lab = Lab::new(1);
        let mut job = lab.run(0, busy_job(&lab));
        lab.wait_at("start");
        if connections > 0 {
            lab.open("start");
            let written = || lab.events("change", "accept").len() >= connections;
            wait_until("connections are written", written, String::new);
        }
        kill_and_find_nothing_left(&lab, lab.helper(victim));
        ["start", "end"].into_iter().for_each(|gate| lab.open(gate));
        job.ends_with(9);
        let report = lab.report();
        assert_eq!(report.json["partial"], true);
        assert!(report.is_quiet().column("connections", "job").len() >= connections);
    }
}

#[test]
fn a_kill_of_the_wrapper_leaves_the_job_running_and_the_capture_whole() {
    let lab = Lab::new(1);
    let job = lab.run(0, Program::python(&(lab.gate("first") + &lab.gate("second"))));
    lab.wait_at("first");
    kill_and_find_nothing_left(&lab, job.pid());
    lab.open("first");
    lab.wait_at("second");
    lab.open("second");
    assert_eq!(lab.report().json["partial"], false);
}

#[test]
fn a_kill_while_the_programs_load_is_a_failure_to_trace() {
    for call in [1, 40] {
        let lab = Lab::new(1);
        let kill = format!("--inject=bpf:signal=KILL:when={call}");
        let job = Program::new(&["sh", "-c", "exit 9"])
            .under(&[RANKSNOOP, "run", "--best-effort", "--dir", &lab.path("captures"), "--"])
            .under(&["strace", "-f", "-o", "/dev/null", "--trace=bpf", &kill]);
        let output = lab.spawn(0, job).ends_with(9);
        assert!(output.contains("running untraced: the recorder ended as it started"), "{output}");
        assert!(lab.captures_of(0).is_empty());
    }
}

#[test]
fn a_kill_while_the_wrapper_waits_for_its_report_keeps_the_jobs_status() {
    let lab = Lab::new(1);
    let mut job = lab.run(0, Program::python(&(lab.gate("end") + "exit(9)")));
    lab.wait_at("end");
    let recorder = lab.helper(RECORDER);
    let _stopped = Stopped::new(recorder);
    lab.open("end");
    wait_until("the job ends", || lab.named("python3").is_empty(), String::new);
    kill_and_find_nothing_left(&lab, recorder);
    job.ends_with(9);
    assert_eq!(lab.report().json["partial"], true);
}

/// After `start` it makes traffic, and after `end` it fails to bind a port that an outsider holds.
fn job_with_a_fault(lab: &Lab) -> (Background, Program) {
    let steps = [lab.gate("start"), churn(500), lab.gate("end")].concat();
    let job = Program::python(&(steps + "socket.create_server(('', 7000))"));
    (lab.outsider(0, squatter(7000)), job)
}

#[test]
fn a_full_disk_stops_neither_the_job_nor_its_diagnosis() {
    let lab = Lab::new(1);
    let dir = lab.path("captures");
    lab.sh(0, &format!("mkdir {dir}; mount -t tmpfs -o size=64k none {dir}"));
    let (_squatter, program) = job_with_a_fault(&lab);
    let mut job = lab.run(0, program);
    lab.wait_at("start");
    lab.sh(0, &format!("! cat /dev/zero > {dir}/filler"));
    lab.open("start");
    job.wait_for("No space left on device");
    lab.open("end");
    assert!(job.ends_with(1).contains("error[port-in-use]"), "{}", job.output());
    let report = lab.sh(0, &format!("{RANKSNOOP} report --format json {dir} || true"));
    assert!(report.contains("\"partial\": true"), "{report}");

    let before = lab.sh(0, &format!("ls {dir}"));
    assert!(lab.run(0, Program::new(&["true"])).fails().contains("No space left on device"));
    assert_eq!(lab.sh(0, &format!("ls {dir}")), before);
}

#[test]
fn a_folder_that_hangs_stops_neither_the_job_nor_its_diagnosis() {
    let lab = Lab::new(1);
    let server = lab.remote_folder("captures");
    let (_squatter, program) = job_with_a_fault(&lab);
    let mut job = lab.run(0, program);
    lab.wait_at("start");
    let _hung = Stopped::new(server.pid());
    let mut latecomer = lab.spawn(
        0,
        Program::new(&[
            RANKSNOOP,
            "run",
            "--best-effort",
            "--dir",
            &lab.path("captures/more"),
            "echo",
            "started",
        ]),
    );
    ["start", "end"].into_iter().for_each(|gate| lab.open(gate));
    let output = job.ends_with(1);
    assert!(
        output.contains("does not respond") && output.contains("error[port-in-use]"),
        "{output}"
    );
    assert!(latecomer.succeeds().ends_with("Name a local folder with --dir\nstarted\n"));
}

#[test]
fn a_home_folder_that_hangs_does_not_stop_the_recording() {
    let lab = Lab::new(1);
    let (home, server) = (lab.path("home"), lab.remote_folder("home"));
    let _hung = Stopped::new(server.pid());
    let (_squatter, program) = job_with_a_fault(&lab);
    ["start", "end"].into_iter().for_each(|gate| lab.open(gate));
    // Python itself would look for packages there.
    let output = lab.run(0, program.env("HOME", home).env("PYTHONNOUSERSITE", 1)).ends_with(1);
    assert!(output.contains("error[port-in-use]") && !output.contains("cut short"), "{output}");
}

#[test]
fn a_reader_that_has_gone_or_does_not_read_holds_up_no_job() {
    for (subcommand, gone) in [("run", true), ("run", false), ("trace", true), ("trace", false)] {
        let lab = Lab::new(1);
        let code = [churn(3000), lab.gate("end"), "exit(9)".into()].concat();
        let wrapper = ["env", "-C", &lab.path(""), RANKSNOOP, "-v", subcommand, "--"];
        let (mut reader, writer) = std::io::pipe().unwrap();
        let mut command =
            lab.command(0, &Program::python(&(lab.gate("start") + &code)).under(&wrapper));
        command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap());
        let mut job = Background(command.stderr(writer.try_clone().unwrap()).spawn().unwrap());
        drop(command);
        lab.wait_at("start");
        // It fills the pipe, and ends when the reader does.
        let filler = Background(lab[0].command("yes").stdout(writer).spawn().unwrap());
        reader.read_exact(&mut [0; 8192]).unwrap();
        let reader = (!gone).then_some(reader);
        lab.open("start");
        lab.wait_at("end");
        lab.open("end");
        drop(filler);
        if let Some(mut reader) = reader {
            std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
        }
        wait_until("it ends", || job.0.try_wait().unwrap().is_some(), String::new);
        assert_eq!(job.0.wait().unwrap().code(), Some(9), "{subcommand}, reader gone: {gone}");
    }
}
