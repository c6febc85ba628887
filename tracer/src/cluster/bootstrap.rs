//! What turns a host's shell into an agent: a script, and this program for a host that lacks it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};

use super::protocol::VERSION;

pub struct Bootstrap {
    pub script: String,
    program: File,
}

impl Bootstrap {
    pub fn new() -> Result<Self> {
        let program = File::open("/proc/self/exe").context("cannot read ranksnoop's own file")?;
        let (machine, size) = (std::env::consts::ARCH, program.metadata()?.len());
        // In braces, the shell reads all of it before it runs any, and none of it if it is cut short.
        let script = format!(
            "{{ protocol={VERSION} machine={machine} size={size}\n{}}}\n",
            include_str!("bootstrap.sh")
        );
        Ok(Self { script, program })
    }

    /// The part of the program that starts at `offset`, which is empty at its end.
    pub fn piece<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        self.program.read_at(buffer, offset).map(|length| &buffer[..length])
    }
}
