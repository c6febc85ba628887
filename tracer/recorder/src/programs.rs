//! The machine's BPF programs that can see or steer a socket's traffic.

use std::collections::BTreeMap;

use ranksnoop_capture::SocketProgram;

/// By the numbers of the kernel's `bpf_prog_type`.
const KINDS: [(u32, &str); 13] = [
    (3, "tc"),
    (6, "xdp"),
    (8, "cgroup/skb"),
    (9, "cgroup/sock"),
    (13, "sockops"),
    (14, "sk_skb"),
    (16, "sk_msg"),
    (18, "cgroup/sock_addr"),
    (21, "sk_reuseport"),
    (25, "cgroup/sockopt"),
    (29, "lsm"),
    (30, "sk_lookup"),
    (32, "netfilter"),
];

pub fn loaded() -> Vec<SocketProgram> {
    let mut counts = BTreeMap::new();
    // Without privilege the list yields the same error for ever.
    for program in aya::programs::loaded_programs().take(100_000).flatten() {
        if let Some((_, kind)) =
            KINDS.iter().find(|(number, _)| *number == program.program_type() as u32)
        {
            *counts
                .entry((*kind, program.name_as_str().unwrap_or_default().to_owned()))
                .or_insert(0) += 1;
        }
    }
    counts
        .into_iter()
        .map(|((kind, name), count)| SocketProgram { kind: kind.into(), name, count })
        .collect()
}
