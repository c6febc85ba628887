//! An ordinary user, on the first host.

use super::{Lab, Program, RANKSNOOP, in_tests, torch};

/// Adds the user `ada` (uid 4242, password `open`) to a private copy of /etc on the first host.
pub fn add_user(lab: &Lab) {
    let (etc, home) = (lab.path("etc"), lab.path("home"));
    lab.sh(
        0,
        &format!(
            "cp -a /etc {etc}; mount --bind {etc} /etc; mount -t tmpfs run /run
             echo 'ada:x:4242:4242::{home}:/bin/bash' >> /etc/passwd
             printf 'ada:x:4242:\\ngpu:x:4243:ada\\n' >> /etc/group
             echo 'ada:*:19000::::::' >> /etc/shadow; echo ada:open | chpasswd
             printf 'Defaults env_reset, use_pty, lecture=never, !syslog, secure_path=/usr/bin:/bin\\nada ALL=(ALL) ALL\\n' > /etc/sudoers
             mkdir -p {home}/bin; cp {RANKSNOOP} {home}/bin; cp {} {home}; chown ada: {home}",
            in_tests("programs/train.py")
        ),
    );
}

pub fn as_ada(lab: &Lab, program: Program) -> Program {
    let home = lab.path("home");
    program
        .under(&[
            "/usr/bin/setpriv",
            "--reuid=ada",
            "--regid=ada",
            "--init-groups",
            "/usr/bin/env",
            "-C",
            &home,
        ])
        .env("HOME", &home)
        .env("TMPDIR", &home)
        .env("PATH", format!("{}:{home}/bin:/usr/bin:/bin", torch("")))
}

/// A lab where `ada` may run `granted` as root without a password.
pub fn granting(granted: &str) -> Lab {
    let lab = Lab::new(1);
    add_user(&lab);
    let program = lab.path("home/bin/ranksnoop");
    lab.sh(0, &format!("echo 'ada ALL=(root) NOPASSWD: {program} {granted}' > /etc/sudoers"));
    lab
}
