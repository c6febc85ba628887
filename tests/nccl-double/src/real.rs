//! NVIDIA's library behind the double.

use std::cell::Cell;
use std::sync::{LazyLock, Once};

use crate::patch::Patched;

pub static REAL: LazyLock<Option<Patched>> = LazyLock::new(|| {
    let path = std::env::var("NCCL_DOUBLE_REAL").ok()?;
    Some(Patched::load(&path).unwrap_or_else(|error| panic!("cannot patch {path}: {error}")))
});

thread_local! {
    /// A preloaded double also gets the calls that the real library makes of its own functions.
    pub static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Calls the real library and gives its status, or `None` if none is named.
macro_rules! real {
    ($name:ident($($argument:ident: $kind:ty),*)) => {
        crate::real::REAL.as_ref().map(|real| {
            type Function = unsafe extern "C" fn($($kind),*) -> i32;
            let function = unsafe { real.library.get::<Function>(stringify!($name)) };
            let was_inside = crate::real::IS_INSIDE.replace(true);
            let status = unsafe { function.expect("this libnccl has it")($($argument),*) };
            crate::real::IS_INSIDE.set(was_inside);
            status
        })
    };
}

pub(crate) use real;

/// From now on the real library's collectives, sends and receives return without doing anything.
pub fn take_over_work() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| REAL.iter().for_each(|real| real.skip_enqueueing().expect("a patch")));
}
