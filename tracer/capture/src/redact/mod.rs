//! Captures to captures with the same diagnosis and none of the site's names or addresses.
//!
//! One pass over the [`fields`] learns what there is to hide, and a second replaces it.

mod addresses;
mod fields;
mod job_names;
mod names;
mod pieces;

use std::collections::BTreeSet;
use std::path::Path;

use sha2::{Digest, Sha256};

use self::addresses::{Addresses, Block};
use self::fields::{Field, Fields, Kind};
use self::job_names::JobNames;
use self::names::Names;
use self::pieces::Piece;
use crate::{Body, Capture, Readers, Writer};

pub fn redact(captures: &mut Vec<Capture>) {
    let mut survey = Survey::default();
    captures.visit(&mut |field| survey.learn(field));
    let mut aliases = survey.aliases();
    captures.visit(&mut |field| aliases.replace(field));
}

/// What there is to hide.
#[derive(Default)]
struct Survey {
    blocks: BTreeSet<Block>,
    names: Names,
    job_names: JobNames,
}

impl Survey {
    fn learn(&mut self, field: Field) {
        match field {
            Field::Block(block) => self.blocks.extend([*block]),
            Field::Uid(_) => {}
            Field::Text(kind, text) => self.learn_text(text, kind),
        }
    }

    fn learn_text(&mut self, text: &str, kind: Kind) {
        self.names.learn_owners(text);
        match kind {
            Kind::AddressKey => self.job_names.learn_address_key(text),
            Kind::Key => self.job_names.learn_key(text),
            _ => {}
        }
        for piece in pieces::of(text, kind) {
            match piece {
                Piece::Address(block) => self.blocks.extend([block]),
                Piece::Host(name) => self.names.learn_host(name),
                Piece::User(name) => self.names.learn_user(name),
                _ => {}
            }
        }
    }

    fn aliases(mut self) -> Aliases {
        self.names.assign();
        Aliases {
            addresses: Addresses::of(&self.blocks),
            names: self.names,
            job_names: self.job_names,
        }
    }
}

struct Aliases {
    addresses: Addresses,
    names: Names,
    job_names: JobNames,
}

impl Aliases {
    fn replace(&mut self, field: Field) {
        match field {
            Field::Block(block) => *block = self.addresses.alias(*block),
            Field::Uid(uid) => *uid = self.names.uid(*uid),
            Field::Text(kind, text) => *text = self.text(text, kind),
        }
    }

    fn text(&mut self, text: &str, kind: Kind) -> String {
        let replace = |piece| match piece {
            Piece::Address(block) => self.addresses.alias(block).address.to_string(),
            Piece::Function(name) => self.job_names.function(name),
            Piece::Hardware(address) => self.names.hardware(address),
            Piece::Host(name) => self.names.host(name),
            Piece::Id(id) => digest(id),
            Piece::JobId(id) => self.job_names.id(id),
            Piece::Key(key) => self.job_names.key(key),
            Piece::Program(name) => self.job_names.program(name),
            Piece::Path(path) => self.names.path(path, kind),
            Piece::Uid(uid) => self.names.uid(uid).to_string(),
            Piece::User(words) | Piece::Words(words) => self.names.in_words(words),
            Piece::Syntax(text) => text.into(),
        };
        pieces::of(text, kind).into_iter().map(replace).collect()
    }
}

/// Ids are random, so a digest tells nothing, and keeps two redactions' machines apart.
fn digest(id: &str) -> String {
    Sha256::digest(id).iter().take(8).map(|byte| format!("{byte:02x}")).collect()
}

/// Writes each capture into `dir`, under the name that a recorder would give it.
pub fn save(captures: &[Capture], dir: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(dir)?;
    captures.iter().try_for_each(|capture| {
        let host = capture.events.iter().find_map(|event| match &event.body {
            Body::Host(facts) => Some(facts.name.as_str()),
            _ => None,
        });
        let host = host.unwrap_or("host");
        let mut writer = Writer::create(dir, host, &capture.header, u64::MAX, Readers::ByFolder)?;
        writer.write(&mut match capture.events.split_last() {
            // The damaged lines are gone, and the copy must not pass for whole.
            Some((last, rest)) if capture.cut_off && last.body == Body::End => rest,
            _ => &capture.events,
        })
    })
}

#[cfg(test)]
mod tests;
