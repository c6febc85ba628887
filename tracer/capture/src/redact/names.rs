//! Aliases for hosts, domains, users, folders and network cards.
//!
//! A host name is replaced label by label, so a short name still matches its full one, and a
//! domain still matches the end of a name.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::fields::Kind;

/// Words that name no site, and that rules or readers rely on.
const PUBLIC: &str = "arpa cluster com default distributed edu in-addr internal io ip6 \
    ip6-localhost ip6-loopback launch lo local localdomain localdomain4 localdomain6 localhost \
    localhost4 localhost6 net org python root run svc torch torchrun";
/// A folder in one of these is named after a user.
const HOMES: [&str; 4] = ["home", "homes", "users", "Users"];
/// Above the uids that distributions hand out.
const FIRST_UID: u32 = 70_001;
/// A DNS label is no longer, and it bounds the search in hostile text.
const LONGEST_NAME: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Host,
    User,
    Domain,
}

#[derive(Default)]
pub struct Names {
    /// With each name's length first, so that `node2` is numbered before `node10`.
    learned: BTreeSet<(Role, usize, String)>,
    /// By each spelling that was seen, and in lower case.
    aliases: HashMap<String, String>,
    folders: HashMap<String, usize>,
    uids: HashMap<u32, u32>,
    cards: HashMap<String, u64>,
}

impl Names {
    pub fn learn_host(&mut self, name: &str) {
        for (index, label) in name.split('.').enumerate() {
            self.learn(if index == 0 { Role::Host } else { Role::Domain }, label);
        }
    }

    pub fn learn_user(&mut self, name: &str) {
        self.learn(Role::User, name);
    }

    /// Learns the users whose home folders `text` mentions.
    pub fn learn_owners(&mut self, text: &str) {
        for (folder, name) in text.split('/').zip(text.split('/').skip(1)) {
            if HOMES.contains(&folder) {
                self.learn_user(name);
            }
        }
    }

    fn learn(&mut self, role: Role, name: &str) {
        let is_public = PUBLIC.split(' ').any(|word| word.eq_ignore_ascii_case(name));
        // A small number is a port, a rank or a prefix length.
        if !name.is_empty() && !is_public && name.parse::<u16>().is_err() {
            self.learned.insert((role, name.len(), name.into()));
        }
    }

    /// Gives each learned name its alias, which is none of the real names.
    pub fn assign(&mut self) {
        let real: HashSet<_> = self.learned.iter().map(|(.., name)| name.to_lowercase()).collect();
        let mut numbers = [1.., 1.., 1..];
        for (role, _, name) in &self.learned {
            let stem = ["host", "user", "domain"][*role as usize];
            let mut unused = (numbers[*role as usize].by_ref())
                .map(|number: u32| format!("{stem}{number}"))
                .filter(|alias| !real.contains(alias));
            let alias = (self.aliases.entry(name.to_lowercase()))
                .or_insert_with(|| unused.next().unwrap_or_default())
                .clone();
            self.aliases.insert(name.clone(), alias);
        }
    }

    pub fn host(&self, name: &str) -> String {
        let alias = |label| self.aliases.get(label).map_or(label, String::as_str);
        name.split('.').map(alias).collect::<Vec<_>>().join(".")
    }

    /// `text` with each known name replaced, where it is not part of a longer word or number.
    pub fn in_words(&self, text: &str) -> String {
        let (mut replaced, mut rest) = (String::new(), text);
        while let Some(first) = rest.chars().next() {
            let mut ends = (1..=rest.len().min(LONGEST_NAME)).rev().filter(|end| {
                rest.get(*end..).is_some_and(|after| !after.starts_with(char::is_alphanumeric))
            });
            let known = ends.find_map(|end| Some((end, self.aliases.get(&rest[..end])?)));
            let word = rest.find(|c: char| !c.is_alphanumeric()).unwrap_or(rest.len());
            let word = word.max(first.len_utf8());
            let (end, with) = known.map_or((word, &rest[..word]), |(end, alias)| (end, alias));
            replaced += with;
            rest = &rest[end..];
        }
        replaced
    }

    /// Replaces each folder. Only a program or a library keeps its own name.
    pub fn path(&mut self, path: &str, kind: Kind) -> String {
        let parts: Vec<_> = path.split('/').collect();
        let replace = |(index, part): (usize, &&str)| {
            if part.is_empty() || (index, *part) == (1, "etc") {
                (*part).into()
            } else if kind == Kind::File && index + 1 == parts.len() {
                self.in_words(part)
            } else {
                let next = self.folders.len() + 1;
                format!("dir{}", self.folders.entry((*part).into()).or_insert(next))
            }
        };
        parts.iter().enumerate().map(replace).collect::<Vec<_>>().join("/")
    }

    /// A locally administered MAC address, with colons if `address` has them.
    pub fn hardware(&mut self, address: &str) -> String {
        let next = 0x0200_0000_0001 + self.cards.len() as u64;
        let alias = self.cards.entry(address.replace(':', "").to_lowercase()).or_insert(next);
        let bytes = alias.to_be_bytes().map(|byte| format!("{byte:02x}"));
        bytes[2..].join(if address.contains(':') { ":" } else { "" })
    }

    /// Root stays root.
    pub fn uid(&mut self, uid: u32) -> u32 {
        let next = FIRST_UID + self.uids.len() as u32;
        if uid == 0 { 0 } else { *self.uids.entry(uid).or_insert(next) }
    }
}
