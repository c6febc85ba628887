//! The wheels link the CUDA runtime statically but keep their symbol table, so each runtime
//! function can be found and overwritten with a jump.

use std::error::Error;
use std::fs::File;
use std::io;

use libloading::Library;
use object::{Object, ObjectSymbol, ReadCache, SymbolKind};

use crate::runtime;

const PAGE: usize = 4096;
/// Every collective, send and receive hands its work to this.
const ENQUEUE: &str = "_Z16ncclEnqueueCheckP8ncclInfo";

pub struct Patched {
    pub library: Library,
    enqueue: usize,
}

impl Patched {
    pub fn load(path: &str) -> Result<Self, Box<dyn Error>> {
        let library = unsafe { Library::new(path)? };
        let cache = ReadCache::new(File::open(path)?);
        let file = object::read::elf::ElfFile64::<object::Endianness, _>::parse(&cache)?;
        let anchor = file.dynamic_symbols().find(|symbol| symbol.name() == Ok("ncclGetUniqueId"));
        let loaded_anchor = unsafe { *library.get::<*const u8>("ncclGetUniqueId")? };
        let base = loaded_anchor as usize - anchor.ok_or("no ncclGetUniqueId")?.address() as usize;
        let (mut patched, mut enqueue) = (0, None);
        let functions = file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text);
        for symbol in functions.filter(ObjectSymbol::is_definition) {
            let (name, address) = (symbol.name()?, base + symbol.address() as usize);
            if name == ENQUEUE {
                enqueue = Some(address);
            } else if let Some(name) = name.strip_prefix("cuda")
                && name.starts_with(char::is_uppercase)
            {
                jump(address, runtime::replacement(name) as usize)?;
                patched += 1;
            }
        }
        let enqueue = enqueue.filter(|_| patched > 0).ok_or("it lacks its internal symbols")?;
        Ok(Self { library, enqueue })
    }

    pub fn skip_enqueueing(&self) -> io::Result<()> {
        jump(self.enqueue, runtime::returns::<0> as *const () as usize)
    }
}

fn jump(from: usize, to: usize) -> io::Result<()> {
    // mov rax, to; jmp rax
    let code = [&[0x48, 0xb8][..], &to.to_le_bytes(), &[0xff, 0xe0]].concat();
    let page = from / PAGE * PAGE;
    let protect = |more| {
        let access = libc::PROT_READ | libc::PROT_EXEC | more;
        match unsafe { libc::mprotect(page as *mut _, from + code.len() - page, access) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    protect(libc::PROT_WRITE)?;
    unsafe { (from as *mut u8).copy_from(code.as_ptr(), code.len()) };
    // A writable page takes no uprobe.
    protect(0)
}
