//! A program on a pseudo-terminal, with somebody typing at it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::{Arc, Mutex};

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};

use super::{Background, wait_until};

/// So many that nothing scrolls away.
const ROWS: u16 = 500;

pub struct Terminal {
    columns: u16,
    keyboard: File,
    screen: Arc<Mutex<String>>,
    /// How much of the screen has been matched.
    seen: usize,
    _program: Background,
}

impl Terminal {
    /// On a terminal that does not tell its size.
    pub fn start(command: Command) -> Self {
        Self::of_width(0, command)
    }

    pub fn of_width(columns: u16, mut command: Command) -> Self {
        let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
        grantpt(&master).and_then(|()| unlockpt(&master)).unwrap();
        let slave = File::from(
            nix::fcntl::open(
                &*ptsname_r(&master).unwrap(),
                OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC,
                nix::sys::stat::Mode::empty(),
            )
            .unwrap(),
        );
        let size = libc::winsize { ws_row: ROWS, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the descriptor is open, and the call only reads `size`.
        assert_eq!(unsafe { libc::ioctl(slave.as_raw_fd(), libc::TIOCSWINSZ, &size) }, 0);
        command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).stderr(slave);
        // SAFETY: both calls are async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY, 0);
                Ok(())
            })
        };
        let _program = Background(command.spawn().unwrap());
        let keyboard = File::from(std::os::fd::OwnedFd::from(master));
        let screen = Arc::<Mutex<String>>::default();
        let (mut output, shown) = (keyboard.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                shown.lock().unwrap().push_str(&String::from_utf8_lossy(&bytes[..length]));
            }
        });
        Self { columns, keyboard, screen, seen: 0, _program }
    }

    /// All that was written, with its escape codes.
    pub fn written(&self) -> String {
        self.screen.lock().unwrap().clone()
    }

    /// The rows that a person sees, down to the last that is not blank.
    pub fn rows(&self) -> Vec<String> {
        let mut emulator = vt100::Parser::new(ROWS, self.columns, 0);
        emulator.process(self.written().as_bytes());
        let rows: Vec<_> = emulator.screen().rows(0, self.columns).collect();
        rows.join("\n").trim_end().lines().map(|row| row.trim_end().into()).collect()
    }

    pub fn send(&mut self, keys: &str) -> &mut Self {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
        self
    }

    /// Waits for `text` to appear after what was last expected.
    pub fn expect(&mut self, text: &str) -> &mut Self {
        let find = || self.screen.lock().unwrap()[self.seen..].find(text);
        wait_until(text, || find().is_some(), || self.screen.lock().unwrap().clone());
        self.seen += find().unwrap() + text.len();
        self
    }
}
