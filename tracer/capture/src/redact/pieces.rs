//! Finds the addresses, paths, host names and users in a string.

use std::net::{IpAddr, Ipv6Addr};
use std::ops::Range;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::addresses::Block;
use super::fields::Kind;

#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    Address(Block),
    /// A MAC address, with or without its colons.
    Hardware(&'a str),
    Function(&'a str),
    Host(&'a str),
    Id(&'a str),
    JobId(&'a str),
    Key(&'a str),
    Path(&'a str),
    Program(&'a str),
    User(&'a str),
    Uid(u32),
    /// It may hold a name that is known from elsewhere.
    Words(&'a str),
    /// It stays as it is.
    Syntax(&'a str),
}

type Found<'a> = Vec<(Range<usize>, Piece<'a>)>;

macro_rules! pattern {
    ($pattern:literal) => {{
        static PATTERN: LazyLock<Regex> =
            LazyLock::new(|| Regex::new($pattern).expect("the pattern is valid"));
        &*PATTERN
    }};
}

/// All of `text`, in order.
pub fn of(text: &str, kind: Kind) -> Vec<Piece<'_>> {
    let finders: &[fn(&str) -> Found] = match kind {
        Kind::File => return vec![Piece::Path(text)],
        Kind::Function => return vec![Piece::Function(text)],
        Kind::Id => return vec![Piece::Id(text)],
        Kind::JobId => return vec![Piece::JobId(text)],
        Kind::Key | Kind::AddressKey => return vec![Piece::Key(text)],
        Kind::Program => {
            let (folder, name) = text.split_at(text.rfind('/').map_or(0, |slash| slash + 1));
            return vec![Piece::Path(folder), Piece::Program(name)];
        }
        Kind::Vocabulary => return vec![Piece::Syntax(text)],
        Kind::Hosts => &[schemes, ipv6, ipv4, hosts],
        Kind::Release => &[ipv6, ipv4],
        Kind::Label => &[paths, ipv6, ipv4, hardware],
        Kind::Text if text.starts_with('/') => return vec![Piece::Path(text)],
        Kind::Text => &[paths, ipv6, ipv4, hardware, owners, domains],
    };
    split(text, finders)
}

/// Each finder looks at what the earlier ones left.
fn split<'a>(text: &'a str, finders: &[fn(&str) -> Found]) -> Vec<Piece<'a>> {
    let Some((finder, later)) = finders.split_first() else { return vec![Piece::Words(text)] };
    let (mut pieces, mut done) = (Vec::new(), 0);
    for (range, piece) in finder(text) {
        pieces.extend(split(&text[done..range.start], later));
        pieces.push(piece);
        done = range.end;
    }
    pieces.extend(split(&text[done..], later));
    pieces
}

/// The pieces that `make` accepts among the first groups of `pattern`'s matches.
fn find<'a>(
    text: &'a str,
    pattern: &Regex,
    make: impl Fn(&'a str) -> Option<Piece<'a>>,
) -> Found<'a> {
    let groups = pattern.captures_iter(text).filter_map(|found| found.get(1));
    groups.filter_map(|group| Some((group.range(), make(group.as_str())?))).collect()
}

fn schemes(text: &str) -> Found<'_> {
    find(text, pattern!(r"((?i)\b(?:https?|socks\w*|tcp)://|%[\w.-]+\])"), |text| {
        Some(Piece::Syntax(text))
    })
}

fn paths(text: &str) -> Found<'_> {
    find(text, pattern!(r#"(?:^|[\s="',:(])(/[^/\s"',:)][^\s"',:)]*)"#), |path| {
        Some(Piece::Path(path))
    })
}

fn hosts(text: &str) -> Found<'_> {
    find(text, pattern!(r"([^\s,;:/@*\[\]]+)"), |name| Some(Piece::Host(name)))
}

fn domains(text: &str) -> Found<'_> {
    const FILES: [&str; 7] = ["conf", "py", "scope", "service", "sh", "slice", "so"];
    find(text, pattern!(r"([\w-]+(?:\.[\w-]+)+)"), |name| {
        let last = name.rsplit('.').next()?;
        let is_domain = last.bytes().all(|byte| byte.is_ascii_alphabetic());
        (is_domain && !FILES.contains(&last)).then_some(Piece::Host(name))
    })
}

/// In a firewall rule, or in the name that udev gives to a USB adapter.
fn hardware(text: &str) -> Found<'_> {
    let address = pattern!(r"(?i)(?:enx|wlx|\b)([0-9a-f]{12}|[0-9a-f]{2}(?::[0-9a-f]{2}){5})\b");
    find(text, address, |address| Some(Piece::Hardware(address)))
}

/// The user that a firewall rule matches.
fn owners(text: &str) -> Found<'_> {
    find(text, pattern!(r#"(?:skuid|--uid-owner) (?:!= )?"?([\w.-]+)"#), |owner| {
        Some(owner.parse().map_or(Piece::User(owner), Piece::Uid))
    })
}

fn ipv4(text: &str) -> Found<'_> {
    let candidates = pattern!(r"\d+\.\d+\.\d+\.\d+").find_iter(text);
    candidates
        .filter_map(|found| Some(address(text, found.range(), found.as_str().parse().ok()?)))
        .collect()
}

fn ipv6(text: &str) -> Found<'_> {
    let in_word = |word: regex_lite::Match| {
        // `to:fd00::1` starts with a label, and `fd00::1:29500` ends with a port.
        let whole = word.as_str().trim_end_matches('.');
        let starts = [Some(0), whole.find(':').map(|colon| colon + 1)];
        let ends = [Some(whole.len()), whole.rfind(':')];
        let mut spans = starts
            .into_iter()
            .flatten()
            .flat_map(|start| ends.into_iter().flatten().map(move |end| start..end));
        spans.find_map(|span| {
            let ip: Ipv6Addr = whole.get(span.clone())?.parse().ok()?;
            Some(address(text, word.start() + span.start..word.start() + span.end, ip.into()))
        })
    };
    pattern!(r"[0-9a-zA-Z.]*:[0-9a-zA-Z.]*:[0-9a-zA-Z.:]*")
        .find_iter(text)
        .filter_map(in_word)
        .collect()
}

/// A length that follows makes it a network.
fn address(text: &str, range: Range<usize>, ip: IpAddr) -> (Range<usize>, Piece<'_>) {
    let length = text[range.end..]
        .strip_prefix('/')
        .and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
    (range, Piece::Address(Block::new(ip, length)))
}
