//! The floating-point mode that treats subnormal numbers as zero.

pub(crate) use register::IS_SUPPORTED;

/// Sets whether this thread flushes denormals, until it is dropped.
pub(crate) struct Mode {
    before: u64,
}

impl Mode {
    /// `flush` may be true only for a pool whose maker called the unsafe `flush_denormals`.
    pub(crate) fn set(flush: bool) -> Option<Self> {
        let before = register::read();
        let wanted = if flush { before | register::FLUSH } else { before & !register::FLUSH };
        (wanted != before).then(|| {
            register::write(wanted);
            Self { before }
        })
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        register::write(self.before);
    }
}

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code)]
mod register {
    use std::arch::asm;

    pub(crate) const IS_SUPPORTED: bool = true;
    /// MXCSR's bits for flush-to-zero and denormals-are-zero.
    pub(super) const FLUSH: u64 = 1 << 15 | 1 << 6;

    pub(super) fn read() -> u64 {
        let mut mode = 0_u32;
        // SAFETY: this stores four bytes into `mode`, and every x86-64 CPU has the instruction.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        mode.into()
    }

    pub(super) fn write(mode: u64) {
        let mode = mode as u32;
        // SAFETY: `mode` came from `read`, so no reserved bit is set. Whoever called
        // `flush_denormals` answers for the code that runs in the changed mode.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
#[expect(unsafe_code)]
mod register {
    use std::arch::asm;

    pub(crate) const IS_SUPPORTED: bool = true;
    /// FPCR's bit for flush-to-zero.
    pub(super) const FLUSH: u64 = 1 << 24;

    pub(super) fn read() -> u64 {
        let mode: u64;
        // SAFETY: user code may read FPCR, and doing so changes nothing.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack, preserves_flags)) };
        mode
    }

    pub(super) fn write(mode: u64) {
        // SAFETY: `mode` came from `read`, so no reserved bit is set. Whoever called
        // `flush_denormals` answers for the code that runs in the changed mode.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

/// Building a pool that flushes fails here, so there is nothing to do.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(crate) const IS_SUPPORTED: bool = false;
    pub(super) const FLUSH: u64 = 0;

    pub(super) fn read() -> u64 {
        0
    }

    pub(super) fn write(_: u64) {}
}
