//! A QEMU guest that boots Debian with systemd. Its only link is to a host of its own lab, whose
//! folder it has at /lab.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ranksnoop_capture::Event;

use crate::support::guest::Guest;
use crate::support::ledgers::events_in;
use crate::support::{Lab, Outcome, Program, Running, provided, wait_until};

pub const LAB_ADDRESS: &str = "10.9.0.1";
pub const NODE_ADDRESS: &str = "10.9.0.2";
/// Emulation on a busy machine is slow. Only a test that is already failing waits this long.
const PATIENCE: Duration = Duration::from_secs(300);
const MODULES: &str =
    "crc32c_generic ext4 virtio_pci virtio_blk virtio_net virtio_console 9p 9pnet_virtio";
const STATUS: &str = "@status ";

/// Each guest keeps two cores busy.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

pub struct Node {
    shell: UnixStream,
    emulator: Running,
    pub lab: Lab,
    _turn: MutexGuard<'static, ()>,
}

/// Mounts the disk, gives it a unit with a shell on a serial port, and hands over to systemd.
fn first_process() -> String {
    format!(
        "mkdir /disk; until mount -t ext4 /dev/vda /disk; do sleep 0.2; done; cd /disk
         mkdir -p lab usr/lib/modules
         mount -t 9p -o trans=virtio,msize=512000,cache=mmap lab lab
         mount -t 9p -o trans=virtio,msize=512000,cache=loose,ro modules usr/lib/modules
         ip address add {NODE_ADDRESS}/24 dev eth0; ip link set eth0 up
         echo node >etc/hostname; echo {NODE_ADDRESS} node >etc/hosts; : >etc/resolv.conf
         rm etc/systemd/system/*.wants/*
         printf '%s\\n' [Service] 'ExecStart=sh -c \"exec sh <>/dev/vport2p1 >&0\"' Restart=always \
             >etc/systemd/system/shell.service
         exec switch_root /disk /sbin/init"
    )
}

impl Node {
    pub fn newest_kernel() -> PathBuf {
        provided("RANKSNOOP_TEST_NODE_KERNEL").remove(0)
    }

    pub fn boot(kernel: &Path) -> Self {
        let turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let (lab, guest) = (Lab::new(1), Guest::new(kernel, MODULES, &[]));
        lab.sh(0, &format!(
            "ip tuntap add tap0 mode tap; ip address add {LAB_ADDRESS}/24 dev tap0; ip link set tap0 up"
        ));
        let (dir, socket) = (lab.path(""), lab.path("shell"));
        let command = format!(
            "exec {} -m 3072 -smp 2 -drive file={},format=raw,if=none,id=disk,snapshot=on \
             -netdev tap,id=lab,ifname=tap0,script=no,downscript=no -device virtio-net,netdev=lab,romfile= \
             -device virtio-blk,drive=disk -device virtio-serial -device virtserialport,chardev=shell \
             -chardev socket,id=shell,path={socket},server=on,wait=off \
             -virtfs local,path={dir},mount_tag=lab,security_model=none \
             -virtfs local,path={}/lib/modules,mount_tag=modules,security_model=none,readonly=on",
            guest.emulator("net.ifnames=0 systemd.unit=shell.service", &first_process()),
            provided("RANKSNOOP_TEST_NODE_DISK")[0].display(),
            kernel.display()
        );
        let emulator = lab.spawn(0, Program::new(&["sh", "-c", &command]));
        wait_until("QEMU starts", || Path::new(&socket).exists(), || emulator.output());
        let shell = UnixStream::connect(&socket).unwrap();
        shell.set_read_timeout(Some(PATIENCE)).unwrap();
        let node = Self { shell, emulator, lab, _turn: turn };
        assert_eq!(node.sh("uname -r").trim(), guest.release());
        node
    }

    /// Whether a script succeeds there as root, and what it printed.
    fn try_sh(&self, script: &str) -> (bool, String) {
        let script = shlex::try_quote(script).unwrap();
        writeln!(&self.shell, "sh -ec {script} </dev/null 2>&1; printf '\\n{STATUS}%s\\n' $?")
            .unwrap();
        let mut output = String::new();
        for line in BufReader::new(&self.shell).lines().map_while(Result::ok) {
            if let Some(status) = line.strip_prefix(STATUS) {
                return (status == "0", output);
            }
            output += &(line + "\n");
        }
        panic!("the guest did not finish {script}\n{output}\n{}", self.emulator.output());
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let started = Instant::now();
        let (has_succeeded, output) = self.try_sh(script);
        println!("node# {script}\n{}\n({:.0?})", output.trim_end(), started.elapsed());
        assert!(has_succeeded, "{}", self.journal(""));
        output
    }

    pub fn journal(&self, options: &str) -> String {
        self.try_sh(&format!("journalctl --output=cat --lines=200 {options}")).1
    }

    /// Waits until what `look` gives has `sign` in it, and gives that.
    #[track_caller]
    pub fn wait_for(&self, sign: &str, look: impl Fn() -> String) -> String {
        let started = Instant::now();
        loop {
            let seen = look();
            if seen.contains(sign) {
                println!("{seen}\n({sign:?} after {:.0?})", started.elapsed());
                return seen;
            }
            assert!(started.elapsed() < PATIENCE, "no {sign:?} in:\n{seen}\n{}", self.journal(""));
            std::thread::sleep(Duration::from_secs(2));
        }
    }

    /// Gives the file's path there.
    pub fn put(&self, file: impl AsRef<Path>) -> String {
        let name = file.as_ref().file_name().unwrap().to_str().unwrap();
        std::fs::copy(&file, self.lab.path(name)).unwrap();
        format!("/lab/{name}")
    }

    pub fn install_ranksnoop(&self) {
        self.sh(&format!("dpkg --install {}", self.put(&provided("RANKSNOOP_TEST_DEB")[0])));
    }

    /// A copy, as of now, of the folders there that `pattern` matches.
    fn fetch(&self, pattern: &str) -> [PathBuf; 1] {
        self.try_sh(&format!(
            "rm -rf /lab/captures; mkdir /lab/captures; cp -r --parents {pattern} /lab/captures"
        ));
        [self.lab.path("captures").into()]
    }

    pub fn events(&self, pattern: &str) -> Vec<Event> {
        events_in(&self.fetch(pattern))
    }

    /// The report on those folders, once its text has `sign` in it.
    pub fn report(&self, pattern: &str, sign: &str) -> Outcome {
        let report = || {
            let [folder] = self.fetch(pattern);
            crate::support::ranksnoop(&["report", folder.to_str().unwrap()]).1
        };
        self.wait_for(sign, report);
        Outcome::of(&[self.lab.path("captures").into()])
    }
}
