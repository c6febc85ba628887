//! RCCL. Without a GPU it gets only through its bootstrap, so for the rest NVIDIA's library plays it,
//! with RCCL's file name, banner and settings files.

use std::fs;
use std::path::PathBuf;

use ranksnoop_capture::Body;

use crate::support::{Lab, Program, all_succeed, nccl_library, stop_all};

/// Where PyTorch's ROCm wheels have it.
fn disguised(lab: &Lab) -> PathBuf {
    let (real, copy) = (nccl_library("2.21.5"), lab.path("torch/lib/librccl.so"));
    let code = format!(
        "os.makedirs(os.path.dirname('{copy}')); code = open('{}', 'rb').read()
code = code.replace(b'nccl.conf', b'rccl.conf').replace(b'NCCL version 2', b'RCCL version 2')
open('{copy}', 'wb').write(code)",
        real.display()
    );
    lab.spawn(0, Program::python(&code)).succeeds();
    copy.into()
}

/// Makes the lab's folder root's home on node1.
fn move_home(lab: &Lab) {
    let script = "echo root:x:0:0::$PWD:/bin/sh > passwd; mount --bind passwd /etc/passwd";
    lab.sh(1, &format!("cd {}; {script}", lab.path("")));
}

#[test]
fn its_own_settings_file_is_blamed_and_nccls_is_not() {
    let lab = Lab::new(2);
    let library = disguised(&lab);
    move_home(&lab);
    let start =
        |job| lab.run_each(|rank| lab.nccl(&library, job, rank, 2).env("RCCL_MSCCL_ENABLE", 0));

    fs::write(lab.path(".rccl.conf"), "NCCL_SOCKET_IFNAME=lo\n").unwrap();
    let mut ranks = start("job");
    lab.wait_for_finding("error[loopback-advertised]");
    stop_all(&mut ranks);
    let report = lab.report();
    report.names("loopback-advertised", &["node1"]).is("proven").says(&[".rccl.conf on node1"]);
    assert!(lab.capture_text(1).contains(r#""RCCL_MSCCL_ENABLE":"0""#));
    assert!(lab.capture_text(1).contains(r#""version":"2.21.5","vendor":"amd""#));

    fs::rename(lab.path(".rccl.conf"), lab.path(".nccl.conf")).unwrap();
    lab.forget_captures();
    all_succeed(start("again"));
    lab.report().is_clean();
    let last = lab.recorded_events(1).into_iter().rev().find_map(|event| match event.body {
        Body::Process(facts) => facts.libraries.is_some().then_some(facts),
        _ => None,
    });
    assert_eq!(last.unwrap().nccl_conf, Default::default());
}

#[test]
fn its_collectives_are_counted_and_a_replayed_hip_graph_is_progress() {
    let lab = Lab::new(1);
    let (library, hip) = (disguised(&lab), lab.path("libamdhip64.so.6"));
    lab.sh(0, &format!("echo 'int hipGraphLaunch() {{ return 0; }}' | gcc -shared -o {hip} -xc -"));
    let code = format!(
        "import ctypes; launch = ctypes.CDLL('{hip}').hipGraphLaunch
while ctypes.string_at(launch, 1) != b'\\xcc': time.sleep(0.01)
double.await_probes(); world = double.join('world', 0, 1)
world.all_reduce(1024); launch(); os._exit(0)"
    );
    lab.run(0, Program::on_double(&library, 0, &code)).succeeds();
    let world = &lab.communicators(0)[0];
    assert_eq!(world.calls(), ["AllReduce 1024 F32"]);
    let last_call = world.last().map(|call| call.at);
    assert!(lab.recorded_events(0).iter().any(
        |event| matches!(event.body, Body::Activity(now) if now.last_graph_launch > last_call)
    ));
}

/// Debian's RCCL, on a stub of HIP.
mod slow {
    use super::*;
    use crate::support::{in_tests, provided};

    fn real(lab: &Lab, rank: usize, world_size: usize) -> Program {
        let folder = provided("RANKSNOOP_TEST_RCCL")[0].join("usr/lib/x86_64-linux-gnu");
        let (library, stub) = (folder.join("librccl.so.1"), lab.path(&format!("hip{rank}.so")));
        lab.sh(0, &format!("gcc -shared -fPIC -o {stub} {}", in_tests("programs/hip_stub.c")));
        let folder = folder.display();
        let (loader, path) = (format!("{folder}/ld-linux-x86-64.so.2"), format!("{folder}"));
        lab.nccl(&library, "job", rank, world_size).env("NCCL_DOUBLE", library.display()).under(&[
            &loader,
            "--preload",
            &stub,
            "--library-path",
            &path,
        ])
    }

    #[test]
    fn real_rccl_takes_loopback_from_its_own_file_and_not_from_nccls() {
        let lab = Lab::new(2);
        move_home(&lab);
        fs::write(lab.path(".rccl.conf"), "NCCL_SOCKET_IFNAME=lo\n").unwrap();
        let mut ranks = lab.run_each(|rank| real(&lab, rank, 2));
        lab.wait_for_finding("error[loopback-advertised]");
        stop_all(&mut ranks);
        lab.report().names("loopback-advertised", &["node1"]).says(&[".rccl.conf on node1"]);
        assert!(lab.capture_text(1).contains(r#""version":"2.13.4","vendor":"amd""#));

        fs::rename(lab.path(".rccl.conf"), lab.path(".nccl.conf")).unwrap();
        fs::remove_dir_all(lab.path("job")).unwrap();
        lab.forget_captures();
        // Past its bootstrap, it finds no GPU.
        lab.run_each(|rank| real(&lab, rank, 2)).iter_mut().for_each(|rank| drop(rank.fails()));
        assert!(lab.report().is_quiet().protocols().contains("nccl-bootstrap"));
    }

    #[test]
    fn real_rccl_is_probed_and_a_rank_that_never_comes_is_named() {
        let lab = Lab::new(2);
        let mut ranks = lab.run_each(|rank| real(&lab, rank, 3));
        lab.wait_for_finding("rank 2 of 3 not here yet");
        stop_all(&mut ranks);
        lab.report().names_all(&["rank-missing"]).says(&["rank 2 of 3"]);
        let is_probed = |event: &ranksnoop_capture::Event| {
            matches!(event.body, Body::Probed { refused: None, .. })
        };
        assert!(lab.recorded_events(1).iter().any(is_probed));
    }
}
