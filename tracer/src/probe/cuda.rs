//! A GPU, its stream and its memory, through cudarc's driver binding, loaded at run time.

use anyhow::{Result, anyhow, ensure};
use cudarc::driver::{DriverError, result, sys};

/// Every driver function used here. cudarc panics on one that is missing, so they are checked.
const FUNCTIONS: [&str; 13] = [
    "cuInit",
    "cuDeviceGetCount",
    "cuDeviceGet",
    "cuDeviceGetName",
    "cuDevicePrimaryCtxRetain",
    "cuCtxSetCurrent",
    "cuCtxSynchronize",
    "cuStreamCreate",
    "cuStreamSynchronize",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemcpyHtoD_v2",
    "cuMemcpyDtoH_v2",
];
const AMD_DRIVER: &str = "/dev/kfd";
const NO_GPU: &str =
    "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use --backend gloo or bootstrap";

fn failed(doing: &str) -> impl Fn(DriverError) -> anyhow::Error {
    move |error| anyhow!("CUDA could not {doing}: {:?}", error.0)
}

/// How many GPUs this process may use; at least one.
pub fn count() -> Result<u32> {
    // SAFETY: loading runs the initialisers of NVIDIA's driver library.
    let present = unsafe { sys::is_culib_present() };
    ensure!(
        present || !std::path::Path::new(AMD_DRIVER).exists(),
        "this host has AMD's GPUs, which this backend cannot drive. Use --backend gloo or bootstrap"
    );
    ensure!(present, "there is no NVIDIA driver (libcuda.so.1). {NO_GPU}");
    for name in FUNCTIONS {
        // SAFETY: the library is present, and only the address is taken.
        let found = unsafe { sys::culib().get::<*const ()>(name) }.is_ok();
        ensure!(found, "the NVIDIA driver library has no {name}. Reinstall the driver");
    }
    let count = result::init().and_then(|()| result::device::get_count());
    let count = count.map_err(|error| {
        anyhow!("the NVIDIA driver finds no usable GPU ({:?}). {NO_GPU}", error.0)
    })?;
    ensure!(count > 0, "the NVIDIA driver finds no GPU. {NO_GPU}");
    Ok(count as u32)
}

pub struct Gpu {
    pub name: String,
    pub stream: sys::CUstream,
}

impl Gpu {
    /// Makes the rank's GPU current on this thread, for NCCL too.
    pub fn open(local_rank: u32) -> Result<Self> {
        let count = count()?;
        // A launcher may show each rank only its own GPU.
        let index = if count == 1 { 0 } else { local_rank };
        ensure!(
            index < count,
            "local rank {local_rank} has no GPU: this host shows {count}. Start one rank per GPU"
        );
        let open = || {
            let device = result::device::get(index as i32)?;
            // SAFETY: the device and the context are the driver's own, and are never released.
            unsafe { result::ctx::set_current(result::primary_ctx::retain(device)?)? };
            let stream = result::stream::create(result::stream::StreamKind::NonBlocking)?;
            Ok(Self { name: result::device::get_name(device)?, stream })
        };
        open().map_err(failed("open the GPU"))
    }

    pub fn upload(&self, values: &[f32]) -> Result<Buffer> {
        // SAFETY: the memory is written in full before anything reads it.
        let address = unsafe { result::malloc_sync(size_of_val(values)) };
        let buffer = Buffer {
            address: address.map_err(failed("allocate a buffer; lower --max-bytes"))?,
            length: values.len(),
        };
        // SAFETY: the buffer has the size of `values`.
        let copied = unsafe { result::memcpy_htod_sync(buffer.address, values) };
        // The copy may still be under way, and a non-blocking stream would not wait for it.
        copied.and_then(|()| result::ctx::synchronize()).map_err(failed("copy to the GPU"))?;
        Ok(buffer)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { result::stream::synchronize(self.stream) }.map_err(failed("finish the collective"))
    }
}

pub struct Buffer {
    pub address: sys::CUdeviceptr,
    length: usize,
}

impl Buffer {
    pub fn download(&self, values: &mut [f32]) -> Result<()> {
        // SAFETY: no more is copied than the buffer holds.
        unsafe { result::memcpy_dtoh_sync(&mut values[..self.length], self.address) }
            .map_err(failed("copy from the GPU"))
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: it was allocated by `upload` and is freed once.
        let _ = unsafe { result::free_sync(self.address) };
    }
}
