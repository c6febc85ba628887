//! The things that a case can demand to see, in a job's output or in ranksnoop's report.

use std::fmt;

use serde_json::{Value, json};

/// What a case has shown so far.
pub struct Seen {
    /// As `ranksnoop report` prints it, or null.
    pub report: Value,
    /// The output of all hosts.
    pub log: String,
    pub succeeded: bool,
}

pub enum Sign {
    /// Every command ended by itself, as it does when all is well.
    Succeeded,
    Printed(&'static str),
    /// Two ranks of the probe ran all four collectives through NCCL, with no wrong element.
    ProbeResults,
    /// Both ranks of rank.py found their results right.
    TorchResults,
    /// That verdict. Notes are allowed: a job over sockets may well be `network-bound`.
    Clean,
    /// The only fault is this error, and it blames these hosts alone.
    Named {
        code: &'static str,
        hosts: &'static [&'static str],
    },
    /// A finding has this text.
    Says(&'static str),
    /// This many ranks were recorded.
    Ranks(u64),
    /// One of this protocol carried bytes.
    Connection(&'static str),
    /// The same, through a relay.
    Relayed(&'static str),
    /// The protocol's connections carried at least this many bytes in all.
    Moved(&'static str, u64),
    RefusedOnLoopback,
}

fn rows(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

impl Seen {
    /// The summaries of the findings, the probe's failures, and the report's own summary.
    pub fn diagnosis(&self) -> impl Iterator<Item = &str> {
        let findings = rows(&self.report["findings"]).map(|finding| &finding["summary"]);
        let failures = rows(&self.report["probe"]["failures"]);
        findings.chain(failures).chain([&self.report["summary"]]).filter_map(Value::as_str)
    }

    fn connections(&self, protocol: &str) -> impl Iterator<Item = (&Value, u64)> {
        rows(&self.report["connections"]).filter(move |row| row["protocol"] == protocol).map(
            |row| {
                let bytes =
                    ["bytes_sent", "bytes_received"].map(|way| row[way].as_u64().unwrap_or(0));
                (row, bytes.iter().sum())
            },
        )
    }

    fn probe_was_right(&self) -> bool {
        let probe = &self.report["probe"];
        let ran = |name: &&str| rows(&probe["results"]).any(|row| row["collective"] == *name);
        probe["backend"] == "nccl"
            && probe["world_size"] == 2
            && probe["completed"] == true
            && ["all-reduce", "all-gather", "reduce-scatter", "broadcast"].iter().all(ran)
            && rows(&probe["results"]).all(|row| row["wrong"] == 0)
    }
}

impl Sign {
    pub fn needs_tracing(&self) -> bool {
        !matches!(
            self,
            Self::Succeeded | Self::Printed(_) | Self::ProbeResults | Self::TorchResults
        )
    }

    /// On the stub, NCCL's kernels do not run.
    pub fn needs_gpu(&self) -> bool {
        matches!(self, Self::TorchResults | Self::Moved(..))
    }

    pub fn shows_in(&self, seen: &Seen) -> bool {
        let list = |name: &str| rows(&seen.report[name]);
        match *self {
            Self::Succeeded => seen.succeeded,
            Self::Printed(text) => seen.log.contains(text),
            Self::ProbeResults => seen.probe_was_right(),
            Self::TorchResults => seen.log.matches("collectives with right results").count() == 2,
            Self::Clean => seen.report["verdict"] == "clean",
            Self::Says(text) => seen.report["findings"].to_string().contains(text),
            Self::Named { code, hosts } => {
                let faults = list("findings").filter(|finding| finding["severity"] != "note");
                let named =
                    |fault: &Value| json!([fault["severity"], fault["code"], fault["hosts"]]);
                seen.report["verdict"] == "faults"
                    && faults.map(named).eq([json!(["error", code, hosts])])
            }
            Self::Ranks(count) => (0..count).all(|rank| {
                list("ranks").any(|row| row["rank"] == rank && row["captured"] == true)
            }),
            Self::Connection(protocol) => seen.connections(protocol).any(|(_, bytes)| bytes > 0),
            Self::Relayed(protocol) => {
                seen.connections(protocol).any(|(row, bytes)| row["relayed"] == true && bytes > 0)
            }
            Self::Moved(protocol, least) => {
                seen.connections(protocol).map(|(_, bytes)| bytes).sum::<u64>() >= least
            }
            Self::RefusedOnLoopback => list("failed_connections").any(|row| {
                row["error"] == "ECONNREFUSED"
                    && row["remote"].as_str().is_some_and(|remote| remote.starts_with("127."))
            }),
        }
    }

    /// Whether the job may be stopped for its sake. A wait is only a note until the job ends.
    pub fn is_near(&self, seen: &Seen) -> bool {
        match *self {
            Self::Named { code, .. } => {
                rows(&seen.report["findings"]).any(|row| row["code"] == code)
            }
            _ => self.shows_in(seen),
        }
    }
}

impl fmt::Display for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Succeeded => write!(f, "the job's success"),
            Self::Printed(text) => write!(f, "the line `{text}`"),
            Self::ProbeResults => write!(f, "right results from the probe's four collectives"),
            Self::TorchResults => write!(f, "right results from PyTorch's collectives"),
            Self::Clean => write!(f, "the verdict clean"),
            Self::Named { code, hosts } => {
                write!(f, "error[{code}] on {}, and no other fault", hosts.join(" and "))
            }
            Self::Says(text) => write!(f, "a finding that says `{text}`"),
            Self::Ranks(count) => write!(f, "{count} recorded ranks"),
            Self::Connection(protocol) => write!(f, "{protocol} traffic"),
            Self::Relayed(protocol) => write!(f, "{protocol} traffic through the relay"),
            Self::Moved(protocol, least) => write!(f, "{least} bytes of {protocol} traffic"),
            Self::RefusedOnLoopback => write!(f, "a refused connection to a loopback address"),
        }
    }
}
