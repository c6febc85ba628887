//! Reads kernel and user memory. Offsets come from the loader, since rustc emits no CO-RE.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated;
use aya_ebpf::programs::BtfTracePointContext;
use ranksnoop_ebpf::{CALL_NUMBERS, Call, Config, Field};
use zerocopy::FromBytes;

#[unsafe(no_mangle)]
static CONFIG: MaybeUninit<Config> = MaybeUninit::zeroed();

/// One value of the load-time [`Config`]. The verifier sees it as a constant.
#[inline(always)]
pub fn setting<T: Copy>(pick: impl FnOnce(&Config) -> &T) -> T {
    // SAFETY: any bytes are a valid `Config`. The read is volatile because the loader replaces
    // the zeroes that the compiler sees.
    unsafe { core::ptr::read_volatile(pick(CONFIG.assume_init_ref())) }
}

/// The registers of a system call. The verifier knows their type and the offsets are constants to
/// it, so they are read directly, which keeps the cost to unrelated calls low.
#[derive(Clone, Copy)]
pub struct Registers(*const u8);

impl Registers {
    #[inline(always)]
    pub fn of(context: &BtfTracePointContext) -> Self {
        Self(context.arg(0))
    }

    #[inline(always)]
    fn read<T: FromBytes + Copy>(self, offset: u32) -> T {
        // SAFETY: the verifier refuses the program unless the offset is a member's.
        unsafe { self.0.add(offset as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        self.read(setting(|config| &config.number_register))
    }

    #[inline(always)]
    pub fn call(self) -> Call {
        let number = self.number() as usize;
        let call = if number < CALL_NUMBERS { setting(|config| &config.calls[number]) } else { 0 };
        zerocopy::try_transmute!(call).unwrap_or(Call::Other)
    }

    #[inline(always)]
    pub fn argument<const N: usize>(self) -> u64 {
        self.read(setting(|config| &config.argument_registers[N]))
    }

    /// A 32-bit process numbers its calls differently.
    #[inline(always)]
    pub fn is_native(self) -> bool {
        let mode = u32::from(self.read::<u8>(setting(|config| &config.mode_register)));
        mode & setting(|config| &config.mode_mask) == setting(|config| &config.native_mode)
    }
}

#[inline(always)]
pub fn offset(field: Field) -> u64 {
    setting(|config| &config.offsets[field as usize]).into()
}

/// The address of a kernel object. Reading through a bad one gives zeroes.
#[derive(Clone, Copy, PartialEq)]
pub struct Object(pub u64);

impl Object {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: the helper takes no arguments and is valid in every tracing program.
        Self(unsafe { generated::bpf_get_current_task() })
    }

    #[inline(always)]
    pub fn at<T: FromBytes>(self, offset: u64) -> T {
        let mut value = T::new_zeroed();
        self.copy_at(offset, &mut value);
        value
    }

    #[inline(always)]
    pub fn get<T: FromBytes>(self, field: Field) -> T {
        self.at(offset(field))
    }

    /// Reads straight into `place`, which keeps large values off the 512-byte stack.
    #[inline(always)]
    pub fn copy<T: FromBytes>(self, field: Field, place: &mut T) {
        self.copy_at(offset(field), place);
    }

    #[inline(always)]
    fn copy_at<T: FromBytes>(self, offset: u64, place: &mut T) {
        let source = self.0.wrapping_add(offset) as *const _;
        // SAFETY: the helper checks the source and writes exactly the bytes of `place`.
        unsafe {
            generated::bpf_probe_read_kernel(
                (&raw mut *place).cast(),
                size_of::<T>() as u32,
                source,
            )
        };
    }

    #[inline(always)]
    pub fn follow(self, field: Field) -> Self {
        Self(self.get(field))
    }
}

/// A value in the calling process's memory, or zeroes.
///
/// Not an `Option`: the compiler would move its undefined half about, which the verifier refuses.
#[inline(always)]
pub fn user<T: FromBytes>(address: u64) -> T {
    let mut value = T::new_zeroed();
    // SAFETY: the helper checks the source and writes exactly the bytes of `value`.
    unsafe {
        generated::bpf_probe_read_user((&raw mut value).cast(), size_of::<T>() as u32, address as _)
    };
    value
}

/// Fills the start of `place` with `length` bytes of the calling process's memory.
#[inline(always)]
pub fn copy_from_user<const N: usize>(place: &mut [u8; N], address: u64, length: u64) -> bool {
    // Without the barrier the compiler drops a bound that it can prove and the verifier cannot.
    // SAFETY: `length` is a live local.
    let length = unsafe { core::ptr::read_volatile(&raw const length) };
    if length > N as u64 {
        return false;
    }
    // SAFETY: the helper checks the source, and `length` fits `place`.
    unsafe {
        generated::bpf_probe_read_user(place.as_mut_ptr().cast(), length as u32, address as _) == 0
    }
}
