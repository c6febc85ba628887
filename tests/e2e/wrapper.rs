//! The job is never harmed: it keeps its user, environment, terminal, signals and exit status.

use nix::sys::signal::{Signal, kill, killpg};

use crate::support::steering::Stopped;
use crate::support::terminal::Terminal;
use crate::support::user::{add_user, as_ada, granting};
use crate::support::{Lab, Program, RANKSNOOP, wait_until};

fn adas_shell(lab: &Lab) -> Terminal {
    add_user(lab);
    let shell = Program::new(&["bash", "--norc", "--noediting", "-i"])
        .env("PS1", "prompt> ")
        .env("CONDA_DEFAULT_ENV", "train");
    let mut terminal = Terminal::start(lab.command(0, &as_ada(lab, shell)));
    terminal.expect("prompt> ");
    terminal
}

#[test]
fn an_ordinary_user_with_sudo_runs_torchrun_in_a_terminal() {
    let lab = Lab::new(1);
    let mut terminal = adas_shell(&lab);
    terminal.send(
        "ranksnoop run -- torchrun --standalone --nproc-per-node 2 train.py; echo status=$?\n",
    );
    terminal
        .expect("password for ada: ")
        .send("open\n")
        .expect("2 ranks on 1 host started up")
        .expect("status=0");
    assert_eq!(
        lab.sh(0, &format!("stat -c %U {}/ranksnoop-captures/*", lab.path("home"))),
        "ada\n"
    );

    let probe = "echo \"$(id) $(tty) $CONDA_DEFAULT_ENV $PATH $PWD $(umask) $(cat /proc/self/cgroup) $(grep Sig[BI] /proc/self/status)\" >$1\n";
    std::fs::write(lab.path("home/probe.sh"), probe).unwrap();
    terminal.send("sh probe.sh bare; ranksnoop run -- sh probe.sh traced; diff bare traced; echo same=$?\n").expect("same=0");

    let reader = "import signal, time\ncount = []\nsignal.signal(2, lambda *_: count.append(1))\n\
                  print('got', input('first? '), input('second? '))\nwhile not count: time.sleep(0.01)\n\
                  input('last? '); print('interrupts', len(count)); exit(7)\n";
    std::fs::write(lab.path("home/reader.py"), reader).unwrap();
    terminal
        .send("ranksnoop run -- python reader.py\n")
        .expect("first? ")
        .send("one\n")
        .expect("second? ");
    terminal
        .send("\x1a")
        .expect("Stopped")
        .expect("prompt> ")
        .send("fg; echo status=$?\n")
        .expect("reader.py\r\n");
    terminal.send("two\n").expect("got one two");
    assert_eq!(lab.named("sudo"), []);
    terminal
        .send("\x03")
        .expect("last? ")
        .send("\n")
        .expect("interrupts 1")
        .expect("inconclusive")
        .expect("status=7");
    wait_until("the helpers end", || lab.named("'ranksnoop.*'").is_empty(), String::new);
}

#[test]
fn under_sudo_the_job_and_the_files_are_the_users() {
    let lab = Lab::new(1);
    let mut terminal = adas_shell(&lab);
    terminal.send("sudo bin/ranksnoop run -- sh -c 'id; echo $HOME'; stat -c 'owner=%U' ranksnoop-captures/*\n");
    terminal
        .expect("password for ada: ")
        .send("open\n")
        .expect("uid=4242(ada) gid=4242(ada) groups=4242(ada),4243(gpu)");
    terminal.expect(&lab.path("home")).expect("owner=ada");
}

#[test]
fn under_sudo_the_job_has_its_callers_environment() {
    let lab = Lab::new(1);
    let mut terminal = adas_shell(&lab);
    terminal.send(
        "export NCCL_DEBUG=INFO LD_LIBRARY_PATH=/opt/lib PYTHONPATH=/opt/py; MORE=1 env >bare
         sudo MORE=1 bin/ranksnoop run -- env >traced; diff <(sort bare | grep -v ^_=) <(sort traced | grep -v ^_=); echo same=$?\n",
    );
    terminal.expect("password for ada: ").send("open\n").expect("same=0");
    terminal.send("sudo env NCCL_DEBUG=WARN bin/ranksnoop run -- python -c 'import os, torch; print(os.environ[\"NCCL_DEBUG\"] * 2)'\n");
    terminal.expect("WARNWARN");
}

#[test]
fn ctrl_c_ends_a_loop_of_wrapped_commands() {
    let lab = Lab::new(1);
    let run = format!("{RANKSNOOP} run --dir {} --", lab.path("captures"));
    for wrapper in ["", &run, &format!("{RANKSNOOP} trace --")] {
        let script = format!(
            "for n in 1 2; do {wrapper} sh -c \"echo round $n; [ $n = 2 ] || exec sleep 3600\"; done"
        );
        let mut shell =
            lab.spawn(0, Program::new(&["env", "--default-signal", "bash", "-c", &script]));
        shell.wait_for("round 1");
        wait_until("it sleeps", || !lab.named("sleep").is_empty(), String::new);
        killpg(shell.pid(), Signal::SIGINT).unwrap();
        assert!(!shell.fails().contains("round 2"), "{wrapper}");
    }
}

/// What a parent that ignores `signals` sees of a command: its output, and how it ended.
fn seen_by_parent(lab: &Lab, signals: &str, wrapper: &[&str], script: &str) -> String {
    let parent = Program::python(&format!(
        "import subprocess\n\
         ignore = lambda: [signal.signal(number, signal.SIG_IGN) for number in [{signals}]]\n\
         print(subprocess.call(sys.argv[1:], preexec_fn=ignore, stderr=subprocess.DEVNULL))"
    ));
    lab.spawn(0, parent.args(wrapper).args(&Vec::from_iter(script.split('|')))).succeeds()
}

#[test]
fn ignored_signals_and_deaths_by_signal_are_as_without_the_wrapper() {
    let lab = Lab::new(1);
    let wrapper = [RANKSNOOP, "run", "--dir", &lab.path("captures"), "--"];
    for (ignored, script) in [
        ("", "grep|Sig[BI]|/proc/self/status"),
        ("signal.SIGCHLD, signal.SIGPIPE, signal.SIGINT, 40", "grep|Sig[BI]|/proc/self/status"),
        ("signal.SIGCHLD", "sh|-c|exit 42"),
        ("", "sh|-c|exit 130"),
        ("", "sh|-c|kill -SEGV $$"),
        ("", "sh|-c|kill -PIPE $$"),
        ("", "sh|-c|kill -KILL $$"),
        ("", "sh|-c|kill -40 $$"),
    ] {
        let [bare, wrapped] = [&[][..], &wrapper].map(|w| seen_by_parent(&lab, ignored, w, script));
        assert_eq!(wrapped, bare, "{ignored}: {script}");
    }
}

#[test]
fn no_signal_that_the_job_handles_ends_the_wrapper() {
    let lab = Lab::new(1);
    let numbers =
        [libc::SIGXCPU, libc::SIGXFSZ, libc::SIGABRT, libc::SIGSEGV, libc::SIGPWR, 34, 64];
    let mut job = lab.run(0, Program::python(&format!(
        "wanted = {numbers:?} + [15]; signal.pthread_sigmask(signal.SIG_BLOCK, wanted); print('ready')\n\
         while (got := signal.sigwait(wanted)) != 15: print(int(got), end=' ')"
    )));
    let (wrapper, mut expected) = (job.wait_for("ready").pid().as_raw(), "ready\n".to_owned());
    for target in [-wrapper, wrapper] {
        for number in numbers {
            // SAFETY: the call takes only integers.
            assert_eq!(unsafe { libc::kill(target, number) }, 0);
            expected += &format!("{number} ");
            job.wait_for(&expected);
        }
    }
    job.stop();
    assert!(job.succeeds().starts_with(&(expected + "\n")), "{}", job.output());
}

#[test]
fn every_signal_at_once_does_not_end_the_wrapper() {
    let lab = Lab::new(1);
    let numbers = Vec::from_iter((libc::SIGRTMIN()..=libc::SIGRTMAX()).chain([libc::SIGXCPU]));
    let mut job = lab.run(0, Program::python(&format!(
        "left = set({numbers:?}); signal.pthread_sigmask(signal.SIG_BLOCK, left); print('ready')\n\
         while left: left.remove(signal.sigwait(left))"
    )));
    let wrapper = job.wait_for("ready").pid();
    let stopped = Stopped::new(wrapper);
    for number in numbers {
        // SAFETY: the call takes only integers.
        assert_eq!(unsafe { libc::killpg(wrapper.as_raw(), number) }, 0);
    }
    drop(stopped);
    job.succeeds();
}

#[test]
fn exit_statuses() {
    let lab = Lab::new(1);
    let status = |arguments: &[&str]| lab.run(0, Program::new(arguments)).status();
    assert_eq!(status(&["sh", "-c", "exit 42"]), 42);
    assert_eq!(status(&["no-such-program"]), 127);
    assert_eq!(status(&["/etc/passwd"]), 126);
}

#[test]
fn standard_streams_descriptors_and_ignored_signals_reach_the_job() {
    let lab = Lab::new(1);
    let run = format!("{RANKSNOOP} run --dir {} --", lab.path("captures"));
    assert_eq!(
        lab.sh(0, &format!("echo in | {run} sh -c 'cat; echo five >&5' 5>&1")),
        "in\nfive\n"
    );
    assert_eq!(lab.sh(0, &format!("{run} ls /proc/self/fd")), lab.sh(0, "ls /proc/self/fd"));
    assert_eq!(lab.sh(0, &format!("nohup {run} sh -c 'kill -HUP $$; echo alive'")), "alive\n");
}

#[test]
fn a_signal_arrives_once_whether_it_is_sent_to_the_wrapper_or_the_group() {
    let lab = Lab::new(1);
    let mut job = lab.run(0, Program::python(
        "wanted = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM}; signal.pthread_sigmask(signal.SIG_BLOCK, wanted); print('ready')\n\
         while (got := signal.sigwait(wanted)) != signal.SIGTERM: print(got.name)",
    ));
    killpg(job.wait_for("ready").pid(), Signal::SIGUSR1).unwrap();
    // Signals are handled in order, so a second copy of the first would come before this one.
    kill(job.wait_for("SIGUSR1").pid(), Signal::SIGUSR2).unwrap();
    job.wait_for("SIGUSR2").stop();
    assert!(job.succeeds().starts_with("ready\nSIGUSR1\nSIGUSR2\n\n"), "{}", job.output());
}

#[test]
fn a_timeout_reports_and_then_stops_the_whole_tree() {
    let lab = Lab::new(1);
    let stubborn = Program::new(&["sh", "-c", "trap '' TERM; setsid sleep 3600 & wait"]);
    let options = [RANKSNOOP, "run", "--dir", &lab.path("captures"), "--timeout", "0.5", "--"];
    let output = lab.spawn(0, stubborn.under(&options)).ends_with(124);
    assert!(output.find("inconclusive").unwrap() < output.find("stopping sh").unwrap());
    wait_until("the tree is gone", || lab.named("sleep").is_empty(), String::new);
}

#[test]
fn the_job_outlives_its_recorder_and_its_collector() {
    for helper in ["ranksnoop-rec", "ranksnoop-col"] {
        let lab = Lab::new(1);
        let mut job = lab.run(
            0,
            Program::new(&[
                "sh",
                "-c",
                &format!(
                    "echo ready; until [ -e {} ]; do sleep 0.02; done; exit 9",
                    lab.path("go")
                ),
            ]),
        );
        job.wait_for("ready");
        kill(lab.named(helper)[0], Signal::SIGKILL).unwrap();
        wait_until("both helpers end", || lab.named("'ranksnoop-.*'").is_empty(), String::new);
        std::fs::write(lab.path("go"), "").unwrap();
        assert!(job.ends_with(9).contains("the recording was cut short"));
        assert_eq!(lab.report().json["partial"], true);
    }
}

#[test]
fn the_first_wrapper_leaves_without_waiting_for_its_siblings() {
    let lab = Lab::new(1);
    let sleeper = || Program::python("print('ready'); time.sleep(3600)");
    let mut first = lab.run(0, sleeper());
    first.wait_for("ready");
    let mut second = lab.run(0, sleeper());
    second.wait_for("ready");
    first.stop();
    second.stop();
    assert_eq!(first.output(), "ready\n");
    assert!(second.output().contains("ranksnoop: capture:"));
    assert_eq!(lab.captures_of(0).len(), 1);
}

#[test]
fn a_recorder_in_a_pid_namespace_gives_the_pids_seen_there() {
    let lab = Lab::new(1);
    let outside = lab.outsider(0, Program::python(&format!(
        "print('ready')\nwhile not os.path.exists('{0}'): time.sleep(0.02)\ns = socket.create_server(('', 7000)); os.remove('{0}'); time.sleep(3600)",
        lab.path("go")
    )));
    let job = Program::python(&format!(
        "print('I am', os.getpid()); open('{0}', 'w')\nwhile os.path.exists('{0}'): time.sleep(0.02)\nsocket.create_server(('', 7000))",
        lab.path("go")
    ));
    let wrapper = [
        "unshare",
        "--pid",
        "--fork",
        "--mount-proc",
        RANKSNOOP,
        "run",
        "--dir",
        &lab.path("captures"),
        "--",
    ];
    let output = lab.spawn(0, job.under(&wrapper)).fails();
    let pid = output.lines().next().unwrap().strip_prefix("I am ").unwrap();
    lab.report().names("port-in-use", &["node0"]).says(&[
        &format!("(pid {pid}) could not"),
        &format!("host pid {}, /usr/bin/python3", outside.0.id()),
    ]);
}

#[test]
fn a_namespace_that_the_job_enters_becomes_a_host() {
    let lab = Lab::new(2);
    let _holder = lab.outsider(
        1,
        Program::python("s = socket.create_server(('', 7000)); print('ready'); time.sleep(3600)"),
    );
    let job = Program::train(0, 1, &[])
        .env("MASTER_PORT", 7000)
        .under(&["nsenter", &format!("--net={}", lab[1].netns_path())]);
    lab.run(0, job).fails();
    lab.report().names("port-in-use", &["node0@192.168.77.2"]).says(&["was already listening"]);
}

#[test]
fn a_scheduler_that_signals_every_process_still_gets_the_report() {
    let lab = Lab::new(1);
    let mut job = lab.run(0, Program::python("print('ready'); time.sleep(3600)"));
    job.wait_for("ready");
    lab.named("'ranksnoop-.*'")
        .into_iter()
        .for_each(|helper| kill(helper, Signal::SIGTERM).unwrap());
    job.stop();
    assert_eq!(lab.report().json["partial"], false);
}

#[test]
fn the_documented_sudoers_rule_is_enough_without_a_terminal() {
    let lab = granting("internal elevate *");
    let job = Program::new(&["setsid", "-w", "ranksnoop", "run", "--", "id", "-un"]);
    let output = lab.spawn(0, as_ada(&lab, job)).succeeds();
    assert!(output.starts_with("ada\n") && output.contains("ranksnoop: capture:"), "{output}");
}
