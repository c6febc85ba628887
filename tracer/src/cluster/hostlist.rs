//! Host names, from Slurm's form of a list or from a file of them.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::net::Ipv6Addr;

use anyhow::{Context, Result, bail, ensure};

use crate::terminal::inert;

/// Each takes a process, two threads and a few descriptors on this machine.
pub const MOST_HOSTS: usize = 4096;
const LARGEST_FILE: u64 = 4 << 20;
const LONGEST_NAME: usize = 255;
const MOST_SLOTS: u16 = 1023;
const PORT_REMEDY: &str = "Give a port with --ssh 'ssh -p PORT'";

/// A name that no program takes for an option, and no shell for more than a word.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostName(String);

impl HostName {
    pub fn new(name: &str) -> Result<Self> {
        ensure!(name.len() <= LONGEST_NAME, "a host's name is over {LONGEST_NAME} characters long");
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let (user, host) = name.rsplit_once('@').unwrap_or(("_", name));
        let is_address = host.parse::<Ipv6Addr>().is_ok();
        ensure!(is_address || !host.contains(':'), "`{}` has a colon. {PORT_REMEDY}", inert(name));
        // A resolver would take a bare number for an address.
        let is_host = is_address || is_word(host) && !is_number(host);
        ensure!(
            is_host && user.split('@').all(is_word),
            "`{}` is no host name. Give names such as node1, ada@10.0.0.7 or gpu[01-16]",
            inert(name)
        );
        Ok(Self(name.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::fmt::Display for HostName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// `node[0-2],gpu7` or `@FILE`. Each host comes once, in the order of its first mention.
pub fn parse(list: &str) -> Result<Vec<HostName>> {
    let mut hosts = Hosts::default();
    match list.trim().strip_prefix('@') {
        Some(path) => hosts.add_file(&read(path)?).with_context(|| format!("in {path}"))?,
        None => hosts.add_list(list)?,
    }
    ensure!(!hosts.names.is_empty(), "`{list}` names no host. Give names such as node[0-2],gpu7");
    Ok(hosts.names)
}

fn read(path: &str) -> Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text))
        .with_context(|| format!("cannot read {path} as UTF-8 text with one host on each line"))?;
    ensure!(text.len() as u64 <= LARGEST_FILE, "{path} is over 4 MiB. Give a list of hosts");
    Ok(text)
}

#[derive(Default)]
struct Hosts {
    names: Vec<HostName>,
    known: HashSet<String>,
}

impl Hosts {
    fn add_file(&mut self, text: &str) -> Result<()> {
        let text = text.replace('\u{feff}', "").replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            let line = line.split('#').next().unwrap_or_default();
            self.add_list(line).with_context(|| format!("line {number}"))?;
        }
        Ok(())
    }

    /// Open MPI's `slots=8` and MPICH's `:8` say how many ranks a host takes, and are passed over.
    fn add_list(&mut self, list: &str) -> Result<()> {
        let list = Vec::from_iter(list.split('=').map(str::trim)).join("=");
        let mut in_brackets = false;
        let separates = |c: char| {
            in_brackets = c == '[' || in_brackets && c != ']';
            !in_brackets && (c == ',' || c.is_whitespace())
        };
        let mut previous = None;
        for word in list.split(separates).filter(|word| !word.is_empty()) {
            let kind = match previous {
                // An option of ssh's is to be refused as a name.
                _ if word.starts_with('-') => self.add_pattern(word).map(|()| Word::Host)?,
                None if word.contains('=') => {
                    bail!("`{}` is a setting, and has no host", inert(word))
                }
                _ if word.contains('=') => Word::Setting,
                // The rest of a value such as `binding=user:0,1`.
                Some(Word::Setting) if is_number(&word.replace(['+', '-', ':'], "")) => {
                    Word::Setting
                }
                _ => self.add_pattern(word).map(|()| Word::Host)?,
            };
            previous = Some(kind);
        }
        Ok(())
    }

    fn add_pattern(&mut self, word: &str) -> Result<()> {
        for name in expand(&without_slots(word)?)? {
            if self.known.insert(name.to_ascii_lowercase()) {
                self.names.push(HostName::new(&name)?);
            }
        }
        within_limit(self.names.len())
    }
}

#[derive(Clone, Copy)]
enum Word {
    Host,
    Setting,
}

/// `n1:8` gives `n1`, and `[fd00::1]:8` gives `fd00::1`. A number that is too large for a count of
/// ranks is refused as a port.
fn without_slots(word: &str) -> Result<String> {
    let is_slots = |text: &str| text.parse::<u16>().is_ok_and(|slots| slots <= MOST_SLOTS);
    let word = match word.rsplit_once(':') {
        Some((host, slots)) if is_slots(slots) && (!host.contains(':') || host.ends_with(']')) => {
            host
        }
        _ => word,
    };
    match word.split_once('[').and_then(|(user, rest)| Some((user, rest.split_once(']')?))) {
        Some((user, (address, port))) if address.parse::<Ipv6Addr>().is_ok() => {
            ensure!(port.is_empty(), "`{}` has a port. {PORT_REMEDY}", inert(word));
            Ok(format!("{user}{address}"))
        }
        _ => Ok(word.into()),
    }
}

pub fn within_limit(hosts: usize) -> Result<()> {
    ensure!(
        hosts <= MOST_HOSTS,
        "that is over the limit of {MOST_HOSTS} hosts. Take them in parts from several machines, \
         and join the captures with `ranksnoop report`"
    );
    Ok(())
}

fn expand(pattern: &str) -> Result<Vec<String>> {
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((plain, after)) = rest.split_once('[') {
        let Some((ranges, after)) = after.split_once(']') else {
            bail!("a `[` has no `]`. Write a range as in gpu[01-16,20]");
        };
        let numbers = numbers(ranges)?;
        within_limit(names.len() * numbers.len())?;
        ensure!(names[0].len() + plain.len() <= LONGEST_NAME, "a host's name is too long");
        let with = |name| numbers.iter().map(move |number| format!("{name}{plain}{number}"));
        (names, rest) = (names.iter().flat_map(with).collect(), after);
    }
    ensure!(rest.len() <= LONGEST_NAME, "a host's name is too long");
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// `08-10,12` gives 08, 09, 10 and 12.
fn numbers(ranges: &str) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last] = [first, last].map(str::trim);
        let number = |text: &str| text.parse::<u32>().ok().filter(|_| text.len() <= 10);
        let Some((from, to)) = number(first).zip(number(last)).filter(|(from, to)| from <= to)
        else {
            bail!("`{}` is no rising range of numbers, as in gpu[01-16,20]", inert(range));
        };
        within_limit(numbers.len() + (to - from) as usize + 1)?;
        numbers.extend((from..=to).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(numbers)
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(list: &str) -> Result<String, String> {
        let names = parse(list).map_err(|error| format!("{error:#}"))?;
        Ok(Vec::from_iter(names.iter().map(HostName::as_str)).join(" "))
    }

    fn in_file(bytes: impl AsRef<[u8]>) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        names(&format!("@{}", file.path().display()))
    }

    #[test]
    fn lists_as_slurm_and_people_write_them() {
        for (list, expected) in [
            ("node[0-2],gpu7", "node0 node1 node2 gpu7"),
            ("gpu[08-10,012]", "gpu08 gpu09 gpu10 gpu012"),
            ("r[1-2]n[9-10].ib", "r1n9.ib r1n10.ib r2n9.ib r2n10.ib"),
            (" a, b\nc,,A,", "a b c"),
            ("n1:8,n[2-3]:8 ada@n4:1", "n1 n2 n3 ada@n4"),
            ("[fd00::1],ada@[fd00::2]:8,fd00::3:8", "fd00::1 ada@fd00::2 fd00::3:8"),
            ("a slots=8, b slots=8", "a b"),
            ("ada@10.0.0.[1, 3],fd00::1", "ada@10.0.0.1 ada@10.0.0.3 fd00::1"),
        ] {
            assert_eq!(names(list).unwrap(), expected);
        }
        assert_eq!(parse("n[1-4096]").unwrap().len(), MOST_HOSTS);
    }

    #[test]
    fn files_as_editors_and_mpi_write_them() {
        for text in [
            "a\nb1\nb2",
            "\u{feff}a\r\n\r\n  b[1-2]\t\r\n",
            "# rack=1\ra # spare: c\rb1,b2\r",
            "a slots=8 max_slots=8\nb1\tslots = 8\nb2 slots=8 # new\n",
            "a slots=8, b1 slots = 8 max_slots=8,b2 slots=8\n",
            "a:8,b1:8 b2:8\n",
            "a:8\nb1:8 binding=user:0,1\nb2\nb2\n",
        ] {
            assert_eq!(in_file(text).unwrap(), "a b1 b2", "{text:?}");
        }
    }

    #[test]
    fn options_and_shell_text_are_no_names() {
        for list in ["-oProxyCommand=x", "ada@-x", "-x@a", "a;b", "$(id)", "`id`", "a'b", "a]", "8"]
        {
            assert!(names(list).unwrap_err().contains("is no host name"), "{list}");
        }
        assert!(!names("a\x1bc").unwrap_err().contains('\x1b'));
    }

    #[test]
    fn refusals_name_the_cause() {
        for (refusal, phrase) in [
            (names(" , "), "names no host"),
            (names("n[1-"), "has no `]`"),
            (names("n[3-1]"), "`3-1` is no rising range"),
            (names("n[]"), "no rising range"),
            (names("n:2222"), "ssh -p PORT"),
            (names("[fd00::1]:2222"), "ssh -p PORT"),
            (names("n[0-4294967295]"), "limit of 4096"),
            (names("a[0-99]b[0-99]"), "limit of 4096"),
            (names("a[1-4096],b"), "limit of 4096"),
            (names("@/no/such"), "cannot read /no/such"),
            (names("@/dev/zero"), "over 4 MiB"),
            (in_file("# none\n"), "names no host"),
            (in_file("a\r\nb 8\r\n"), "line 2: `8` is no host name"),
            (in_file("a\nslots=8\n"), "line 2: `slots=8` is a setting, and has no host"),
            (in_file(b"\xff\xfea\0"), "UTF-8"),
        ] {
            assert!(refusal.as_ref().unwrap_err().contains(phrase), "{refusal:?}");
        }
    }
}
