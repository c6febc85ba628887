//! `trace` and strace, on one program at once.

use std::collections::BTreeMap;
use std::fs;

use regex_lite::Regex;
use serde_json::Value;

use crate::support::{Lab, PYTHON, Program, in_tests};
use crate::trace::{rows, traced, written};

const ON_ANY_FILE: [&str; 7] = ["read", "write", "readv", "writev", "close", "splice", "sendfile"];
/// The first of the descriptors that socket_calls.py closes without ever having opened them.
const NEVER_OPEN: i64 = 900;

/// What both tools tell of a call that has returned.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Call {
    name: String,
    descriptor: Option<i64>,
    result: i64,
    errno: Option<String>,
    payload: String,
    /// The one that it was given, or has received from.
    address: Option<String>,
}

type Threads = BTreeMap<u64, Vec<Call>>;

fn under_both(lab: &Lab, bytes: &str, program: Program) -> Program {
    let (calls, prefix) = (format!("trace=%network,{}", ON_ANY_FILE.join(",")), lab.path("strace"));
    let strace = ["strace", "-ff", "--seccomp-bpf", "-y", "-s", bytes, "-e", &calls, "-o", &prefix];
    traced(lab, &["-f", "--json", "-s", bytes], program.under(&strace))
}

fn ours(lab: &Lab) -> Threads {
    let mut threads = Threads::new();
    for row in rows(&written(lab)).iter().filter(|row| row["program"] != "strace") {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let end = if row["call"] == "bind" { "local" } else { "remote" };
        let call = || Call {
            name: text(&row["call"]).unwrap(),
            descriptor: row["fd"].as_i64(),
            result: row["result"].as_i64().unwrap(),
            errno: text(&row["errno"]),
            payload: text(&row["payload"]).unwrap_or_default(),
            address: text(&row[end]).or(text(&row[format!("{end}_path")])),
        };
        let calls = (0..row["count"].as_u64().unwrap()).map(|_| call());
        threads.entry(row["tid"].as_u64().unwrap()).or_default().extend(calls);
    }
    threads.retain(|_, calls| !calls.is_empty());
    threads
}

struct Strace {
    line: Regex,
    socket: Regex,
    data: Regex,
    address: Regex,
}

impl Strace {
    fn threads(lab: &Lab) -> Threads {
        let pattern = |text| Regex::new(text).unwrap();
        let strace = Self {
            line: pattern(r"^(\w+)\(((-?\d+)?.*)\) += (-?\d+)(?: (E\w+))?"),
            socket: pattern(r"(\d+)<socket:\["),
            data: pattern(r#"(?:^\S+, |iov_base=)"((?:[^"\\]|\\.)*)""#),
            address: pattern(r#"sun_path=(@?)"(.*?)"|_port=htons\((\d+)\).*?"(.*?)""#),
        };
        let files = fs::read_dir(lab.path("")).unwrap().map(|entry| entry.unwrap().path());
        let threads = files.filter(|path| path.file_stem().unwrap() == "strace").map(|path| {
            let text = fs::read_to_string(&path).unwrap();
            let thread = path.extension().unwrap().to_str().unwrap().parse().unwrap();
            (thread, Vec::from_iter(text.lines().filter_map(|line| strace.call(line))))
        });
        threads.filter(|(_, calls)| !calls.is_empty()).collect()
    }

    /// `None` unless it is a socket call that returned.
    fn call(&self, line: &str) -> Option<Call> {
        let found = self.line.captures(line)?;
        let (name, arguments, result) = (&found[1], &found[2], found[4].parse().unwrap());
        let errno = found.get(5).map(|errno| errno.as_str().to_owned());
        let mut descriptor = found.get(3).map(|first| first.as_str().parse().unwrap());
        if ON_ANY_FILE.contains(&name) {
            match self.socket.captures(arguments) {
                Some(socket) => descriptor = socket[1].parse().ok(),
                None if errno.as_deref() == Some("EBADF") && descriptor < Some(NEVER_OPEN) => {}
                None => return None,
            }
        }
        let parts = self.data.captures_iter(arguments).map(|part| part[1].to_owned());
        let address = self.address.captures(arguments).map(|found| match found.get(3) {
            None => format!("{}{}", &found[1], &found[2]),
            Some(port) => {
                std::net::SocketAddr::new(found[4].parse().unwrap(), port.as_str().parse().unwrap())
                    .to_string()
            }
        });
        Some(Call {
            name: name.into(),
            descriptor,
            result,
            errno,
            payload: if result > 0 { parts.collect() } else { String::new() },
            address: address.filter(|_| name != "getsockname"),
        })
    }
}

#[test]
fn each_form_of_call_has_the_same_descriptor_result_address_and_bytes() {
    let lab = Lab::new(1);
    let program = Program::new(&[PYTHON, &in_tests("programs/socket_calls.py"), &lab.path("")]);
    lab.spawn(0, under_both(&lab, "4096", program)).succeeds();
    let [ours, theirs] =
        [ours(&lab), Strace::threads(&lab)].map(|threads| threads.into_values().next().unwrap());
    for (ours, theirs) in ours.iter().zip(&theirs) {
        // strace shows no peer where the call itself names none.
        let address = theirs.address.clone().or(ours.address.clone());
        assert_eq!(*ours, Call { address, ..theirs.clone() });
    }
    assert_eq!(ours.len(), theirs.len());
    let count = |wanted: &dyn Fn(&Call) -> bool| theirs.iter().filter(|call| wanted(call)).count();
    let failures = |errno| count(&|call| call.errno.as_deref() == Some(errno));
    assert_eq!((failures("ENOTSOCK"), failures("EBADF")), (15, 35));
    assert!(count(&|call| call.address.is_some()) >= 30);
    assert_eq!(count(&|call| call.payload == "inthreeparts"), 6);
}

#[test]
fn a_line_has_both_ends_and_points_the_way_that_the_bytes_went() {
    let lab = Lab::new(1);
    let program = Program::new(&[PYTHON, &in_tests("programs/socket_calls.py"), &lab.path("")]);
    lab.spawn(0, traced(&lab, &["-s", "8"], program)).succeeds();
    let (text, long) = (written(&lab), "s".repeat(107));
    for pattern in [
        r"splice\(\d+ tcp 127.0.0.1:7006 <- \S+ = 7 .*\n.*splice\(\d+ tcp 127.0.0.1:7006 -> ",
        r#"sendmmsg\(\d+ udp 0.0.0.0:\d+ -> 127.0.0.1:7005\) = 2 .*"onetwoth"\.\.\.\n"#,
        r#"recvfrom\(\d+ unix @far <- near\) = 5 .*"plain"\n"#,
        r#"recvfrom\(\d+ udp 127.0.0.2:7002\) = 9 .*"conn"\.\.\.\n"#,
        r"close\(\d+ unix near -> @far\) = 0",
        &format!(r"writev\(\d+ unix -> {long}\) = 190"),
        r"socketpair\(\) = 0 .* descriptors \d+ and \d+",
        r"sendto\(-1\) = -1 EBADF",
    ] {
        assert!(Regex::new(pattern).unwrap().is_match(&text), "{pattern}\n{text}");
    }
}

#[test]
fn real_pytorch_makes_the_same_calls_with_the_same_results() {
    let lab = Lab::new(2);
    let mut master = lab.spawn(0, under_both(&lab, "0", Program::train(0, 2, &[])));
    lab.spawn(1, Program::train(1, 2, &[])).succeeds();
    master.succeeds();

    let [ours, theirs] = [ours(&lab), Strace::threads(&lab)].map(|mut threads| {
        // A count of spins is given when they end, so the order can differ.
        for calls in threads.values_mut() {
            calls.iter_mut().for_each(|call| call.address = None);
            calls.sort();
        }
        threads
    });
    assert!(theirs.len() >= 3, "{theirs:?}");
    assert_eq!(ours, theirs);
    for message in ["store WAIT /default_pg/0//cpu//0/1", "Gloo address 192.168.77.1:"] {
        assert!(written(&lab).contains(message), "{message}");
    }
}
