//! Hosts with a real sshd and a pid namespace each, and a login host from which they are reached.

use std::fs;

use super::{Background, Lab, Program, RANKSNOOP, Running, provided, wait_until};

/// She may run nothing as root, except an installed ranksnoop's recorder.
pub const ADA: &str = "4242";
/// He may run anything as root, as a cloud image's first user may.
pub const BOB: &str = "4243";

pub struct Site {
    /// Each is the parent of its host's first process.
    servers: Vec<Background>,
    pub lab: Lab,
}

impl Site {
    /// `node0` and so on, and one more as the login host.
    pub fn new(nodes: u8) -> Self {
        let lab = Lab::new(nodes + 1);
        let (dir, sshd) = (lab.path("site"), provided("RANKSNOOP_TEST_SSHD").remove(0));
        let sshd = sshd.display();
        lab.sh(0, &format!(
            "mkdir {dir}; cd {dir}; cp {RANKSNOOP} .; ssh-keygen -q -t ed25519 -N '' -f key
             printf '%s:x:%s:%s::/:/bin/sh\\n' root 0 0 sshd 99 99 ada {ADA} {ADA} bob {BOB} {BOB} > passwd
             printf '%s:*:19000::::::\\n' root sshd ada bob > shadow
             printf 'Defaults env_reset, use_pty, !syslog, secure_path=/usr/bin:/bin\\nbob ALL=(ALL) NOPASSWD: ALL
                 ada ALL=(root) NOPASSWD: /usr/local/bin/ranksnoop internal elevate *\\n' > sudoers
             printf 'HostKey {dir}/key\\nAuthorizedKeysFile {dir}/key.pub\\nStrictModes no\\nPidFile none\\n' > sshd_config
             printf 'IdentityFile {dir}/key\\nUserKnownHostsFile {dir}/known\\nKexAlgorithms curve25519-sha256\\n' > ssh_config
             echo \"* $(cat key.pub)\" > known"
        ));
        let script = format!(
            "for file in passwd shadow sudoers; do mount --bind {dir}/$file /etc/$file; done
             mount --bind {sshd}/usr/lib/openssh /usr/lib/openssh
             for folder in /run /usr/local/bin; do mount -t tmpfs -o mode=755 none $folder; done
             mkdir /run/sshd; echo ready; exec {sshd}/usr/sbin/sshd -D -E {dir}/log -f {dir}/sshd_config"
        );
        let server = Program::new(&[
            "unshare",
            "--pid",
            "--kill-child",
            "--mount-proc",
            "sh",
            "-ec",
            &script,
        ]);
        let servers = (0..nodes.into()).map(|node| lab.outsider(node, server.clone())).collect();
        (0..nodes.into()).for_each(|node| lab.wait_for_socket(node, "LISTEN.*:22 "));
        Self { servers, lab }
    }

    pub fn login(&self) -> usize {
        self.servers.len()
    }

    /// The words before a command that is to be among the node's processes.
    pub fn entrance(&self, node: usize) -> [String; 3] {
        let namespaces = format!("/proc/{}/ns", self.servers[node].0.id());
        [
            "nsenter".into(),
            format!("--pid={namespaces}/pid_for_children"),
            format!("--mount={namespaces}/mnt"),
        ]
    }

    pub fn spawn(&self, node: usize, program: Program) -> Running {
        self.lab.spawn(node, program.under(&self.entrance(node).each_ref().map(String::as_str)))
    }

    pub fn sh(&self, node: usize, script: &str) -> String {
        self.spawn(node, Program::new(&["sh", "-ec", script])).succeeds()
    }

    /// Puts ranksnoop where an administrator would.
    pub fn install(&self, node: usize) {
        let (own, installed) = (self.lab.path("site/ranksnoop"), "/usr/local/bin/ranksnoop");
        self.sh(node, &format!("touch {installed}; mount --bind {own} {installed}"));
    }

    /// `ranksnoop` with these words, reaching hosts through the site's ssh.
    pub fn command(&self, words: &str) -> Program {
        let ssh = format!("ssh -F {}", self.lab.path("site/ssh_config"));
        Program::new(&[RANKSNOOP]).args(&Vec::from_iter(words.split(' '))).args(&[
            "--ssh",
            &ssh,
            "--dir",
            &self.lab.path("captures"),
        ])
    }

    /// Starts that on the login host, to print JSON.
    pub fn start(&self, words: &str) -> Running {
        self.lab.spawn(self.login(), self.command(words).args(&["--format", "json"]))
    }

    /// Until no process but `expected` is on any node or the login host. Each node has its sshd too.
    pub fn wait_until_only(&self, expected: &[&str]) {
        let strays = || {
            let mut names = Vec::from_iter(self.lab.network.hosts.iter().flat_map(|host| {
                let netns = fs::read_link(host.netns_path()).unwrap();
                let is_here = move |folder: &std::path::PathBuf| {
                    fs::read_link(folder.join("ns/net")).is_ok_and(|own| own == netns)
                };
                let folders = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().path());
                folders.filter(is_here).flat_map(|folder| fs::read_to_string(folder.join("comm")))
            }));
            names.retain(|name| {
                ![&["unshare", "nsenter"], expected].concat().contains(&name.trim())
            });
            names
        };
        let servers = vec!["sshd\n"; self.servers.len()];
        wait_until("nothing is left", || strays() == servers, || strays().concat());
    }
}
