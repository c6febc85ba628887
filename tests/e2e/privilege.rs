//! What root is lent for, and what never reaches a capture.
//! docs/reference/privilege.md promises both.

use std::fs;
use std::process::Command;

use crate::support::steering::{COLLECTOR, RECORDER, churn};
use crate::support::user::{add_user, as_ada, granting};
use crate::support::{Background, Lab, PYTHON, Program, RANKSNOOP, in_tests, squatter, torch};

/// The capabilities in the table of docs/reference/privilege.md, as a mask.
fn documented() -> u64 {
    let page = fs::read_to_string(in_tests("../docs/reference/privilege.md")).unwrap();
    let names = page.lines().filter_map(|line| line.strip_prefix("| `CAP_")?.split('`').next());
    names.map(|name| format!("CAP_{name}").parse::<caps::Capability>().unwrap().bitmask()).sum()
}

#[test]
fn the_recorder_keeps_the_documented_capabilities_and_the_rest_have_none() {
    let lab = granting("internal elevate *");
    lab.sh(0, &format!("mkdir -m 777 {}", lab.path("gates")));
    let program = Program::python(&lab.gate("gates/end")).under(&["ranksnoop", "run", "--"]);
    let mut job = lab.spawn(0, as_ada(&lab, program));
    lab.wait_at("gates/end");
    let process = |pid: nix::unistd::Pid| procfs::process::Process::new(pid.as_raw()).unwrap();
    let recorder = process(lab.helper(RECORDER));
    let threads: Vec<_> =
        recorder.tasks().unwrap().flatten().flat_map(|task| task.status()).collect();
    assert!(threads.len() > 1);
    // A container may withhold some from the test itself.
    let kept = documented() & procfs::process::Process::myself().unwrap().status().unwrap().capeff;
    for thread in threads {
        assert_eq!([thread.capeff, thread.capprm, thread.capbnd.unwrap()], [kept; 3]);
        assert_eq!((thread.capinh, thread.capamb, thread.nonewprivs), (0, Some(0), Some(1)));
    }
    assert!(recorder.environ().unwrap().is_empty());
    for pid in [job.pid(), lab.helper(COLLECTOR), lab.named("python3")[0]] {
        let status = process(pid).status().unwrap();
        assert_eq!((status.ruid, status.euid, status.suid, status.capprm), (4242, 4242, 4242, 0));
    }
    lab.open("gates/end");
    job.succeeds();
}

/// strace follows the recorder through a run in which it has to name a firewall rule.
#[test]
fn the_recorder_runs_only_system_programs_and_changes_no_file() {
    let lab = Lab::new(1);
    let (bin, log) = (lab.path("bin"), lab.path("calls"));
    lab.sh(
        0,
        &format!(
            "mkdir {bin}; for name in nft iptables-save iptables-nft-save ip6tables-nft-save ip; do ln -s /bin/true {bin}/$name; done"
        ),
    );
    let _scand = lab.antivirus(0, "none");
    let job = Program::python(
        "s = socket.create_server(('127.0.0.1', 7000)); socket.create_connection(('127.0.0.1', 7000)).send(b'x'); s.accept()[0].recv(1)",
    );
    let traced = job
        .under(&[RANKSNOOP, "run", "--dir", &lab.path("captures"), "--"])
        .under(&["/usr/bin/strace", "-ff", "-qq", "-e", "trace=%file,%process", "-o", &log])
        .env("PATH", format!("{bin}:/usr/bin"));
    lab.spawn(0, traced).succeeds();
    lab.report().says(&["nftables table `inet av`"]);

    let first = lab.sh(0, &format!("grep -l '\"internal\", \"record\"' {log}.*"));
    let (mut files, mut calls) = (vec![first.trim().to_owned()], String::new());
    while let Some(file) = files.pop() {
        let text = fs::read_to_string(file).unwrap();
        let forks = text.lines().filter(|line| line.starts_with("clone") || line.contains("fork("));
        files.extend(forks.filter_map(|line| Some(format!("{log}.{}", line.rsplit_once("= ")?.1))));
        calls += &text;
    }
    let programs =
        calls.lines().filter_map(|line| line.strip_prefix("execve(\"")?.split('"').next());
    let programs: Vec<_> = programs.filter(|program| *program != "/proc/self/exe").collect();
    assert!(programs.contains(&"/usr/sbin/nft"), "{programs:?}");
    assert!(programs.iter().all(|program| program.starts_with("/usr/sbin/")), "{programs:?}");
    for line in calls.lines().filter(|line| !line.contains("\"/dev/null\"")) {
        let writes = ["O_WRONLY", "O_RDWR", "O_CREAT"].iter().any(|flag| line.contains(flag));
        let changes = ["mkdir", "rename", "unlink", "link", "symlink", "chmod", "chown", "mknod"]
            .iter()
            .any(|call| line.trim_start_matches('f').starts_with(call));
        assert!(!writes && !changes && !line.contains(&lab.path("captures")), "{line}");
    }
}

#[test]
fn root_writes_to_no_path_that_the_user_names() {
    let lab = granting("*");
    let roots = lab.path("roots");
    lab.sh(0, &format!("mkdir {roots}; ln -s {roots} {}", lab.path("home/link")));
    let own_copy = lab.path("home/bin/ranksnoop");
    for prefix in [&[&*own_copy][..], &["sudo", &own_copy]] {
        for arguments in [
            "run --dir link -- true",
            "run --dir link/below -- true",
            "trace -o link/file -- true",
            "attach --pid PID --duration 0.1 --dir link",
            "attach --pid PID --duration 0.1 -o link/file",
        ] {
            let script = format!("\"$@\" {}", arguments.replace("PID", "$$"));
            let program = Program::new(&["sh", "-c", &script, "sh"]).args(prefix);
            let output = lab.spawn(0, as_ada(&lab, program)).ends_with(2);
            assert!(output.contains("link"), "{arguments}: {output}");
            assert_eq!(fs::read_dir(&roots).unwrap().count(), 0, "{arguments}");
        }
    }
}

#[test]
fn another_users_process_is_not_traced() {
    let lab = granting("internal elevate *");
    let roots = lab.outsider(0, Program::python("print('ready'); time.sleep(3600)"));
    for subcommand in ["attach", "trace"] {
        let program = Program::new(&["ranksnoop", subcommand, "--pid", &roots.0.id().to_string()]);
        let output = lab.spawn(0, as_ada(&lab, program)).ends_with(2);
        assert!(output.contains("is another user's"), "{output}");
    }
}

#[test]
fn a_secret_in_a_store_value_the_environment_or_the_command_line_is_in_no_capture_or_report() {
    let lab = Lab::new(1);
    let _holder =
        lab.outsider(0, squatter(7000).args(&["--password=hunter2"]).env("RANK", "hunter2"));
    let script = lab.path("job.py");
    let code = "import os, socket, torch.distributed as dist\n\
        store = dist.TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))\n\
        secret = os.environ['HF_TOKEN']\n\
        for value in secret, secret * 2000: store.set('token', value); store.get('token')\n\
        store.compare_set('token', secret, secret); store.append('token', secret); store.multi_set(['a', 'b'], [secret] * 2); store.multi_get(['a', 'b'])\n\
        socket.create_server(('', 7000))";
    fs::write(&script, code).unwrap();
    let torchrun = [&*torch("torchrun"), "--standalone", "--rdzv-conf", "token=hunter2", &script];
    let job = Program::new(&torchrun)
        .args(&["--master-addr", "hunter2"])
        .env("HF_TOKEN", "hunter2")
        .env("NCCL_TOKEN", "hunter2")
        .env("https_proxy", "http://ada:hunter2@192.168.77.1:3128/?key=hunter2");
    lab.run(0, job).fails();

    let capture = lab.capture_text(0);
    assert!(capture.contains("/token") && capture.contains("192.168.77.1:3128"));
    assert!(!capture.contains("hunter2"));
    for format in ["text", "json", "markdown", "html"] {
        let report = ["report", "--format", format, &lab.path("captures")];
        let output = Command::new(RANKSNOOP).args(report).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(text.contains("job.py") && !text.contains("hunter2"), "{text}");
    }
}

#[test]
fn a_secret_in_the_place_of_a_script_or_a_program_is_in_no_capture() {
    let lab = Lab::new(1);
    fs::write(lab.path("train.py"), "import socket; socket.create_server(('', 7000))").unwrap();
    let job = Program::new(&[PYTHON, "-mtrain", "--api-key", "hunter2"]);
    lab.run(0, job.env("PYTHONPATH", lab.path(""))).succeeds();
    assert!(lab.capture_text(0).contains(r#""script":"train""#));
    assert!(!lab.capture_text(0).contains("hunter2"));
    for word in ["TOKEN=hunter2", "URL=http://host/hunter2", "hunter2", "python --key hunter2"] {
        lab.forget_captures();
        lab.run(0, Program::new(&[word, "python"])).ends_with(127);
        assert!(!lab.capture_text(0).contains("hunter2"), "{word}");
    }
}

#[test]
fn root_takes_no_mode_bytes_or_path_from_a_capture_that_is_a_users() {
    for (meddling, goes_on) in [
        ("chmod 4750 $file", true),
        ("mv captures moved; mkdir roots; ln -s roots captures", true),
        ("printf PLANTED | dd of=$file conv=notrunc 2>/dev/null", false),
    ] {
        let lab = Lab::new(1);
        let job = Program::python(&(lab.gate("start") + &churn(4000)));
        let wrapper =
            [RANKSNOOP, "run", "--dir", &lab.path("captures"), "--max-size", "256K", "--"];
        let mut job = lab.spawn(0, job.env("RANKSNOOP_RING_BYTES", 32 << 20).under(&wrapper));
        lab.wait_at("start");
        let here = |script: &str| lab.sh(0, &format!("cd {}; {script}", lab.path("")));
        let mode = here("stat -c %a captures/*");
        here(&format!("file=$(echo captures/*); chown 4242 $file; {meddling}"));
        lab.open("start");
        assert_eq!(job.succeeds().contains("something else has changed it"), !goes_on);
        let roots = here("find captures/ moved -type f -uid 0 -printf '%m\\n' 2>/dev/null || true");
        assert_eq!(roots, if goes_on { mode } else { String::new() }, "{meddling}");
        assert_eq!(here("ls -A roots 2>/dev/null || true"), "");
    }
}

#[test]
fn the_next_holder_of_a_job_processs_pid_is_not_read() {
    let lab = Lab::new(1);
    let script = format!(
        "cd $TMPDIR; mkfifo ready start pid end
         {RANKSNOOP} run --dir captures -- sh -c 'echo >ready; read _ <start; sleep 0.05 & wait; echo $! >pid; read _ <end' &
         job=$!; read _ <ready; recorder=$(pgrep -xo {RECORDER}); kill -STOP $recorder
         until grep -q '(stopped)' /proc/$recorder/status; do :; done
         echo >start; read pid <pid
         until [ $! = $pid ]; do echo $((pid - 1)) >/proc/sys/kernel/ns_last_pid; RANK=hunter2 sleep 3600 & done
         until grep -q hunter2 /proc/$pid/environ; do :; done
         kill -CONT $recorder; echo >end; wait $job"
    );
    let namespace = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", &script];
    lab.spawn(0, Program::new(&namespace)).succeeds();
    assert!(!lab.capture_text(0).contains("hunter2"));
}

#[test]
fn a_setting_is_read_only_from_a_file_that_the_user_can_reach() {
    let lab = granting("internal elevate *");
    let folder = lab.path("private");
    lab.sh(
        0,
        &format!(
            "mkdir {folder}; echo NCCL_IB_HCA=hunter2 >{folder}/conf; mkdir -m 777 {}",
            lab.path("captures")
        ),
    );
    for (mode, is_read) in [("700", false), ("750", true)] {
        lab.sh(
            0,
            &format!("chgrp gpu {folder}; chmod {mode} {folder}; rm -f {}/*", lab.path("captures")),
        );
        let job = Program::python("socket.create_server(('', 7000)); time.sleep(0.5)");
        let job = job.under(&["ranksnoop", "run", "--dir", &lab.path("captures"), "--"]);
        lab.spawn(0, as_ada(&lab, job.env("NCCL_CONF_FILE", format!("{folder}/conf")))).succeeds();
        assert_eq!(lab.capture_text(0).contains("hunter2"), is_read, "{mode}");
    }
}

#[test]
fn the_payload_of_a_privileged_program_is_not_its_callers_to_trace() {
    let lab = granting("internal elevate *");
    let python = lab.path("python");
    let job = Program::python(
        "s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname()).send(b'hunter2')",
    );
    for (mode, is_shown) in [("755", true), ("4755", false), ("2755", false)] {
        lab.sh(0, &format!("install -m {mode} {PYTHON} {python}"));
        let trace = Program::new(&["ranksnoop", "trace", "-s", "99", "--", &python]);
        let output = lab.spawn(0, as_ada(&lab, trace.args(&job.words()[1..]))).succeeds();
        assert!(output.contains("sendto"), "{output}");
        assert_eq!(output.contains("hunter2"), is_shown, "{mode}: {output}");
    }
}

#[test]
fn the_documented_rule_serves_a_wheels_copy_and_the_demo() {
    let lab = Lab::new(1);
    add_user(&lab);
    let page = fs::read_to_string(in_tests("../docs/reference/privilege.md")).unwrap();
    let rule = page.lines().find(|line| line.contains("NOPASSWD")).unwrap();
    let (rule, dir) = (rule.replace("%training", "%gpu"), lab.path("usr"));
    lab.sh(0, &format!(
        "mkdir -p {dir}/bin; cp {RANKSNOOP} {dir}/bin; mount -t overlay -o lowerdir={dir}/bin:/usr/bin none /usr/bin
         echo '{rule}' >/etc/sudoers"
    ));
    let recorder = format!("ls -l /proc/$(pgrep --ns $$ --nslist net -xo {RECORDER})/exe");
    let mut job = lab.spawn(
        0,
        as_ada(
            &lab,
            Program::new(&["ranksnoop", "run", "--", "sh", "-c", "echo ready; sleep 3600"]),
        ),
    );
    job.wait_for("ready");
    assert!(lab.sh(0, &recorder).ends_with("-> /usr/bin/ranksnoop\n"));
    let demo =
        lab.spawn(0, as_ada(&lab, Program::new(&["ranksnoop", "demo", "antivirus"]))).succeeds();
    assert!(demo.contains("1 of 1 planted faults named"), "{demo}");
}

#[test]
fn attach_for_a_user_sees_only_that_users_processes_and_writes_as_that_user() {
    let lab = Lab::new(1);
    add_user(&lab);
    let rank = || squatter(0).env("RANK", 0).env("WORLD_SIZE", 2);
    let _ranks = [rank(), as_ada(&lab, rank())].map(|rank| lab.outsider(0, rank));
    let (netns, home) = (lab[0].netns_path(), lab.path("home"));
    let attach = Program::new(&[RANKSNOOP, "attach", "--netns", &netns, "--user", "ada"]).args(&[
        "--duration",
        "1",
        "--dir",
        &format!("{home}/out"),
        "--log",
        &format!("{home}/out/log"),
    ]);
    assert_eq!(lab.spawn(0, attach).ends_with(3), "");
    let log = fs::read_to_string(format!("{home}/out/log")).unwrap();
    assert!(log.contains("attached to 1 process;") && log.contains("\ninconclusive: "), "{log}");
    assert_eq!(lab.sh(0, &format!("stat -c %U {home}/out {home}/out/*")), "ada\n".repeat(3));
}

#[test]
fn only_its_owner_can_read_a_capture_and_another_user_is_told_how_to_get_it() {
    let lab = granting("internal elevate *");
    let wrapper = [RANKSNOOP, "run", "--dir", &lab.path("captures"), "--max-size", "256K", "--"];
    // It is cut to its size through a copy.
    lab.spawn(0, Program::python(&churn(4000)).under(&wrapper)).succeeds();
    assert!(lab.capture_text(0).contains("size-limit"));
    lab.spawn(0, lab.attachment(&["--netns", &lab[0].netns_path(), "--duration", "1"])).status();
    assert_eq!(lab.sh(0, &format!("stat -c %a {}/*", lab.path("captures"))), "600\n600\n");
    let report = as_ada(&lab, Program::new(&["ranksnoop", "report", &lab.path("captures")]));
    assert!(lab.spawn(0, report).ends_with(2).contains("chmod g+r"));
}

#[test]
fn the_environment_of_another_users_process_is_not_read() {
    let lab = granting("internal elevate *");
    let rank =
        Program::python("print('ready'); time.sleep(3600)").env("RANK", 0).env("WORLD_SIZE", 2);
    let (theirs, hers) = (lab.outsider(0, rank.clone()), lab.outsider(0, as_ada(&lab, rank)));
    let (log, dir) = (lab.path("calls"), lab.path("home/captures"));
    let attach = [RANKSNOOP, "attach", "--netns", &lab[0].netns_path(), "--duration", "1"];
    let attach = Program::new(&attach).args(&["--user", "ada", "--dir", &dir]);
    lab.spawn(0, attach.under(&["strace", "-fy", "--trace=openat", "-o", &log])).status();
    let calls = fs::read_to_string(log).unwrap();
    let is_read =
        |process: &Background| calls.contains(&format!("</proc/{}/environ>", process.pid()));
    assert_eq!([is_read(&theirs), is_read(&hers)], [false, true]);
}
