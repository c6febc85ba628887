//! Kernels whose structs differ from this one's, as told by edited BTF.

use crate::command_line::refuses;
use crate::support::{Lab, PYTHON, Program, RANKSNOOP, in_tests, squatter};

fn with_changes(changes: &str) -> Lab {
    let (lab, editor) = (Lab::new(1), in_tests("programs/edit_btf.py"));
    let file = lab.path("btf");
    lab.sh(
        0,
        &format!("{PYTHON} {editor} {file} {changes}; mount --bind {file} /sys/kernel/btf/vmlinux"),
    );
    lab
}

#[test]
fn rhel_8s_bit_fields_and_older_names_are_read() {
    let lab = with_changes(
        "sock.sk_protocol=8 sock.sk_type=16 task_struct.start_boottime=real_start_time",
    );
    let _holder = lab.outsider(0, squatter(29500));
    let rank = Program::new(&[RANKSNOOP, "internal", "act", "gloo-rank", "0", "127.0.0.1:29500"]);
    lab.run(0, rank).fails();
    lab.report().names("port-in-use", &["node0"]);
}

#[test]
fn a_layout_that_would_be_misread_is_refused_by_name() {
    let release = nix::sys::utsname::uname().unwrap().release().to_str().unwrap().to_owned();
    let lab = with_changes("tcp_sock.snd_nxt=24");
    refuses(
        &lab,
        |program| program.under(&[RANKSNOOP]),
        &lab.path("captures"),
        125,
        &[&format!("the layout of Linux {release} (tcp_sock.snd_nxt is a bit-field)")],
    );
}
