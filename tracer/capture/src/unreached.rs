//! The hosts that a command for many could not record. The list lies beside the captures, so that a
//! later report does not take those for the whole job.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};

const SUFFIX: &str = ".unreached.json";
const LARGEST_FILE: u64 = 16 << 20;

#[derive(Clone, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Unreached {
    /// As it was named to `attach` or `probe`.
    pub host: String,
    pub reason: String,
}

impl Unreached {
    /// Writes a new file in `dir`, unless there are none.
    pub fn save(hosts: &[Self], dir: &Path) -> io::Result<()> {
        if hosts.is_empty() {
            return Ok(());
        }
        let time = jiff::Timestamp::now().strftime("hosts-%Y%m%dT%H%M%SZ-").to_string();
        let made = tempfile::Builder::new()
            .prefix(&time)
            .suffix(SUFFIX)
            .make_in(dir, |path| File::create_new(path))?;
        made.keep()?.0.write_all(&serde_json::to_vec_pretty(hosts)?)
    }

    pub(crate) fn is_at(path: &Path) -> bool {
        path.to_string_lossy().ends_with(SUFFIX)
    }

    pub(crate) fn load(path: &Path) -> io::Result<Vec<Self>> {
        Ok(serde_json::from_reader(io::BufReader::new(File::open(path)?.take(LARGEST_FILE)))?)
    }

    /// The reason is another program's free text, in which no name can be told from a word.
    pub fn redact(&mut self) {
        (self.host, self.reason) = ("a host".into(), "its name and the reason are redacted".into());
    }
}
