//! Whether a GPU is lost to this process.
//!
//! The engines report that as they do any other failure. Their messages may repeat a client's text, so the driver is asked.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use anyhow::anyhow;
use libloading::Library;

const DRIVER: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

type Context = *mut c_void;

/// The fault, such as an illegal address, after which all work on this GPU fails until the process restarts. This waits
/// for the GPU.
pub(crate) fn sticky_fault(ordinal: usize) -> Option<anyhow::Error> {
    let cause = synchronize(ordinal.try_into().ok()?).ok()??;
    Some(anyhow!("GPU {ordinal} has failed: {cause}"))
}

/// The error of the primary context, which both engines use, if it has one.
#[expect(unsafe_code, reason = "the driver is a C library")]
fn synchronize(ordinal: c_int) -> Result<Option<String>, libloading::Error> {
    // SAFETY: the engine has loaded and started the driver already. Its functions have these types, the context is used only
    // while it is retained, and the driver's messages are static.
    unsafe {
        let driver = Library::new(DRIVER)?;
        let get =
            driver.get::<unsafe extern "system" fn(*mut c_int, c_int) -> c_int>("cuDeviceGet")?;
        let retain = driver.get::<unsafe extern "system" fn(*mut Context, c_int) -> c_int>(
            "cuDevicePrimaryCtxRetain",
        )?;
        let release = driver
            .get::<unsafe extern "system" fn(c_int) -> c_int>("cuDevicePrimaryCtxRelease_v2")?;
        let current =
            driver.get::<unsafe extern "system" fn(*mut Context) -> c_int>("cuCtxGetCurrent")?;
        let bind = driver.get::<unsafe extern "system" fn(Context) -> c_int>("cuCtxSetCurrent")?;
        let wait = driver.get::<unsafe extern "system" fn() -> c_int>("cuCtxSynchronize")?;
        let describe = driver
            .get::<unsafe extern "system" fn(c_int, *mut *const c_char) -> c_int>(
                "cuGetErrorString",
            )?;

        let (mut device, mut context, mut before) = (0, ptr::null_mut(), ptr::null_mut());
        if get(&mut device, ordinal) != 0 {
            return Ok(None);
        }
        let mut status = retain(&mut context, device);
        if status == 0 {
            current(&mut before);
            bind(context);
            status = wait();
            bind(before);
            release(device);
        }
        const OUT_OF_MEMORY: c_int = 2;
        let mut text = ptr::null();
        Ok((status != 0 && status != OUT_OF_MEMORY).then(|| match describe(status, &mut text) {
            0 => CStr::from_ptr(text).to_string_lossy().into(),
            _ => format!("error {status}"),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs the emulator of the driver"]
    #[expect(unsafe_code, reason = "the emulator is a C library")]
    fn with_emulator_a_trap_is_a_sticky_fault() {
        // SAFETY: the emulator has this function.
        unsafe {
            let driver = Library::new(DRIVER).unwrap();
            assert!(sticky_fault(1).is_none());
            driver.get::<unsafe extern "C" fn()>("emulateTrap").unwrap()();
            assert_eq!(sticky_fault(1).unwrap().to_string(), "GPU 1 has failed: an emulated error");
        }
    }
}
