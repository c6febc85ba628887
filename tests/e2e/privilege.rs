//! What root is lent for, and what never reaches a capture. docs/privilege.md promises both.

use std::fs;
use std::process::Command;

use crate::support::steering::{COLLECTOR, RECORDER};
use crate::support::user::{as_ada, granting};
use crate::support::{Lab, Program, RANKSNOOP, in_tests, squatter, torch};

/// The capabilities in the table of docs/privilege.md, as a mask.
fn documented() -> u64 {
    let page = fs::read_to_string(in_tests("../docs/privilege.md")).unwrap();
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
