//! Finds functions by name in an ELF file that the job chose.
//!
//! Any size in it may be a lie, so tables are read in pieces, and only up to a limit.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use memchr::memmem;
use object::elf::{self, FileHeader64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, SectionHeader, Sym};
use object::{LittleEndian, ReadCache, SectionIndex};

const MOST_SECTIONS: u16 = 4096;
/// PyTorch's largest is 80 MB.
const LARGEST_TABLE: u64 = 512 << 20;
const PIECE: usize = 1024 * size_of::<Sym64<LittleEndian>>();
const LONGEST_NAME: usize = 512;
const MOST_NAMES: usize = 1024;

type Section = SectionHeader64<LittleEndian>;

pub struct Symbol {
    pub name: String,
    /// In the file.
    pub offset: u64,
    pub size: u64,
}

pub struct Elf<'a> {
    file: &'a File,
    sections: Vec<Section>,
    pub has_gpu_code: bool,
}

#[derive(Clone, Copy)]
pub enum Table {
    Exported,
    /// With the hidden ones, unless the file is stripped.
    All,
}

impl<'a> Elf<'a> {
    pub fn parse(file: &'a File) -> Option<Self> {
        let cache = ReadCache::new(file);
        let header = FileHeader64::<LittleEndian>::parse(&cache).ok()?;
        // 0 stands for a count that does not fit.
        if !(1..=MOST_SECTIONS).contains(&header.e_shnum(header.endian().ok()?)) {
            return None;
        }
        let table = header.sections(LittleEndian, &cache).ok()?;
        let has = |name: &str| table.section_by_name(LittleEndian, name.as_bytes()).is_some();
        let has_gpu_code = has(".nv_fatbin") || has(".hip_fatbin");
        Some(Self { file, sections: table.iter().copied().collect(), has_gpu_code })
    }

    /// The functions whose names begin with one of `prefixes` and are `wanted`.
    pub fn functions(
        &self,
        table: Table,
        prefixes: &[&str],
        wanted: impl Fn(&str) -> bool,
    ) -> Vec<Symbol> {
        let Some((symbols, strings)) = self.table(table) else { return Vec::new() };
        let (mut names, mut found) = (self.names(strings, prefixes, wanted), Vec::new());
        if names.is_empty() {
            return found;
        }
        let mut places: Vec<u32> = names.keys().copied().collect();
        places.sort_unstable();
        self.read(symbols, 0, |_, bytes| {
            let count = bytes.len() / size_of::<Sym64<LittleEndian>>();
            let parsed = object::slice_from_bytes::<Sym64<LittleEndian>>(bytes, count);
            for symbol in parsed.map_or(&[][..], |(symbols, _)| symbols) {
                let place = symbol.st_name(LittleEndian);
                if places.binary_search(&place).is_ok()
                    && let Some(offset) = self.offset_of(symbol)
                    && let Some(name) = names.remove(&place)
                {
                    found.push(Symbol { name, offset, size: symbol.st_size(LittleEndian) });
                }
            }
        });
        found
    }

    /// Whether it imports or exports a symbol of this name.
    pub fn uses(&self, symbol: &str) -> bool {
        let names = |(_, strings)| self.names(strings, &[symbol], |name| name == symbol);
        self.table(Table::Exported).is_some_and(|table| !names(table).is_empty())
    }

    /// The sections of its symbols and of their names.
    fn table(&self, table: Table) -> Option<(&Section, &Section)> {
        let kind = match table {
            Table::Exported => elf::SHT_DYNSYM,
            Table::All => elf::SHT_SYMTAB,
        };
        let symbols = self.sections.iter().find(|section| section.sh_type(LittleEndian) == kind)?;
        Some((symbols, self.section(symbols.link(LittleEndian))?))
    }

    /// The start of a function's code.
    pub fn code(&self, symbol: &Symbol) -> Vec<u8> {
        let mut code = vec![0; symbol.size.min(256) as usize];
        self.file.read_exact_at(&mut code, symbol.offset).map_or(Vec::new(), |()| code)
    }

    fn section(&self, index: SectionIndex) -> Option<&Section> {
        self.sections.get(index.0).filter(|_| index.0 != 0)
    }

    fn offset_of(&self, symbol: &Sym64<LittleEndian>) -> Option<u64> {
        let section = self.section(SectionIndex(symbol.st_shndx(LittleEndian).0.into()))?;
        let within = symbol.st_value(LittleEndian).checked_sub(section.sh_addr(LittleEndian))?;
        let is_code = symbol.st_type() == elf::STT_FUNC && within < section.sh_size(LittleEndian);
        section.sh_offset(LittleEndian).checked_add(within).filter(|_| is_code)
    }

    /// By their place in the table. A name may be the tail of another.
    fn names(
        &self,
        strings: &Section,
        prefixes: &[&str],
        wanted: impl Fn(&str) -> bool,
    ) -> HashMap<u32, String> {
        let finders: Vec<_> = prefixes.iter().map(memmem::Finder::new).collect();
        let mut names = HashMap::new();
        self.read(strings, LONGEST_NAME, |start, bytes| {
            for at in finders.iter().flat_map(|finder| finder.find_iter(bytes)) {
                let rest = &bytes[at..bytes.len().min(at + LONGEST_NAME)];
                if let Some(length) = memchr::memchr(0, rest)
                    && let Ok(name) = str::from_utf8(&rest[..length])
                    && names.len() < MOST_NAMES
                    && wanted(name)
                {
                    names.insert(start as u32 + at as u32, name.to_owned());
                }
            }
        });
        names
    }

    /// Gives `take` each piece of a section with its position, and `overlap` bytes of the next.
    fn read(&self, section: &Section, overlap: usize, mut take: impl FnMut(u64, &[u8])) {
        let size = section.sh_size(LittleEndian).min(LARGEST_TABLE);
        let mut buffer = vec![0; PIECE + overlap];
        for start in (0..size).step_by(PIECE) {
            let piece = &mut buffer[..(size - start).min((PIECE + overlap) as u64) as usize];
            let offset = section.sh_offset(LittleEndian).saturating_add(start);
            // No real table has so many zeroes, and a sparse file can have any number.
            if self.file.read_exact_at(piece, offset).is_err() || piece.starts_with(&[0; 4096]) {
                return;
            }
            take(start, piece);
        }
    }
}
