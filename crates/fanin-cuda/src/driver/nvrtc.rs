//! From CUDA C to machine code.
//!
//! This loads NVRTC itself. cudarc would take the newest that it finds, whose code an older driver refuses.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr;

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use parking_lot::Mutex;

use crate::Code;

const OLDEST: c_int = 12;
/// NVRTC 13 compiles for no GPU before this.
const OLDEST_GPU_OF_13: (i32, i32) = (7, 5);

/// NVRTC has no standard library. These are the types that libcu++ gives it.
const STDINT: &CStr = c"#pragma once
typedef signed char int8_t; typedef short int16_t; typedef int int32_t; typedef long long int64_t;
typedef unsigned char uint8_t; typedef unsigned short uint16_t; typedef unsigned uint32_t;
typedef unsigned long long uint64_t; typedef long long intptr_t; typedef unsigned long long uintptr_t;";
const CSTDINT: &CStr = c"#pragma once
#include <stdint.h>
namespace std {
using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::intptr_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t;
}";

type Program = *mut c_void;
type Strings = *const *const c_char;

/// Never unloaded, as it is slow to load.
pub(super) struct Nvrtc {
    library: Library,
    major: c_int,
}

impl Nvrtc {
    /// The newest that suits a driver for this major version of CUDA, and this GPU.
    pub(super) fn find(driver: c_int, capability: (i32, i32)) -> Result<&'static Self> {
        static LOADED: Mutex<Vec<&'static Nvrtc>> = Mutex::new(Vec::new());
        let versions = OLDEST..=if capability < OLDEST_GPU_OF_13 { OLDEST } else { driver };
        let mut loaded = LOADED.lock();
        if let Some(known) = loaded.iter().find(|it| versions.contains(&it.major)) {
            return Ok(known);
        }
        let name = |major| match cfg!(windows) {
            true => format!("nvrtc64_{major}0_0.dll").into(),
            false => format!("libnvrtc.so.{major}").into(),
        };
        let names = versions.clone().rev().map(name).chain([libloading::library_filename("nvrtc")]);
        let found =
            names.filter_map(|name| Self::open(&name).ok()).find(|it| versions.contains(&it.major));
        let found = found.with_context(|| {
            let versions: Vec<_> = versions.rev().map(|it| it.to_string()).collect();
            format!("CUDA C needs NVRTC {} for this driver and GPU, and no such libnvrtc can be loaded; PTX would not", versions.join(" or "))
        })?;
        Ok(loaded.push_mut(Box::leak(Box::new(found))))
    }

    fn open(name: &std::ffi::OsStr) -> Result<Self> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: its initialisers are trusted like any library's, and the function has this type.
        unsafe {
            let library = Library::new(name)?;
            check(library
                .get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut major, &mut minor,
            ))?;
            Ok(Self { library, major })
        }
    }

    /// Machine code, since a driver refuses the PTX of a newer NVRTC. An option may still ask for PTX.
    pub(super) fn compile(&self, code: &Code, capability: (i32, i32)) -> Result<Vec<u8>> {
        let options = options(code, capability)
            .into_iter()
            .map(CString::new)
            .collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let (source, name) =
            (CString::new(&*code.source)?, CString::new(format!("{}.cu", code.entry))?);
        let (headers, names) =
            ([STDINT, CSTDINT].map(CStr::as_ptr), [c"stdint.h", c"cstdint"].map(CStr::as_ptr));
        type Create = unsafe extern "C" fn(
            *mut Program,
            *const c_char,
            *const c_char,
            c_int,
            Strings,
            Strings,
        ) -> c_int;
        type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
        type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
        // SAFETY: the functions have these types, and the program and all strings live until it is destroyed.
        unsafe {
            let create = self.library.get::<Create>("nvrtcCreateProgram")?;
            let compile = self.library.get::<Compile>("nvrtcCompileProgram")?;
            let destroy = self.library.get::<Destroy>("nvrtcDestroyProgram")?;
            let mut program = ptr::null_mut();
            check(create(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                2,
                headers.as_ptr(),
                names.as_ptr(),
            ))?;
            let build = || {
                if compile(program, options.len().try_into()?, options.as_ptr()) != 0 {
                    let log = self.read(program, "ProgramLog")?;
                    let log = CStr::from_bytes_until_nul(&log)?.to_string_lossy();
                    let lacks_header = log.contains("open source file \"cuda");
                    let advice = if lacks_header {
                        "\nset CUDA_HOME to the folder that has CUDA's `include`"
                    } else {
                        ""
                    };
                    bail!("the CUDA C does not compile:\n{}{advice}", log.trim_end());
                }
                let cubin = self.read(program, "CUBIN")?;
                if cubin.is_empty() { self.read(program, "PTX") } else { Ok(cubin) }
            };
            let image = build();
            destroy(&mut program);
            image
        }
    }

    /// What `nvrtcGet{what}` gives.
    ///
    /// # Safety
    /// `program` is alive, and `what` is `ProgramLog`, `CUBIN` or `PTX`.
    unsafe fn read(&self, program: Program, what: &str) -> Result<Vec<u8>> {
        type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
        type Get = unsafe extern "C" fn(Program, *mut u8) -> c_int;
        // SAFETY: each of those has such a pair of functions, and the buffer has the size that the first gives.
        unsafe {
            let mut size = 0;
            check(self.library.get::<Size>(&*format!("nvrtcGet{what}Size"))?(program, &mut size))?;
            let mut bytes = vec![0; size];
            if size > 0 {
                check(self.library.get::<Get>(&*format!("nvrtcGet{what}"))?(
                    program,
                    bytes.as_mut_ptr(),
                ))?;
            }
            Ok(bytes)
        }
    }
}

fn check(status: c_int) -> Result<()> {
    ensure!(status == 0, "NVRTC has failed with the code {status}");
    Ok(())
}

/// The code's own come first, so that its folders are searched first.
fn options(code: &Code, (major, minor): (i32, i32)) -> Vec<String> {
    let has_target =
        code.options.iter().any(|it| it.starts_with("-arch") || it.starts_with("--gpu-arch"));
    let target = (!has_target).then(|| format!("--gpu-architecture=sm_{major}{minor}"));
    let headers = toolkit_headers().map(|folder| format!("--include-path={}", folder.display()));
    let own = code.options.iter().cloned();
    own.chain(target).chain(headers).chain(["--pre-include=stdint.h".into()]).collect()
}

/// The folder that has `cuda_fp16.h` and its kin.
fn toolkit_headers() -> Option<PathBuf> {
    let named =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let roots = named.chain(["/usr/local/cuda", "/opt/cuda", "/usr"].map(PathBuf::from));
    roots.map(|root| root.join("include")).find(|folder| folder.join("cuda_fp16.h").exists())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs NVRTC 12 and 13, and CUDA's headers"]
    fn with_nvrtc_halves_and_sized_integers_compile_in_the_version_that_the_driver_takes() {
        let kernel = r#"extern "C" __global__ void pick(const __half* x, const int64_t* at, float* y) { *y = x[*at]; }"#;
        for (driver, capability, major) in [(13, (9, 0), 13), (12, (9, 0), 12), (13, (7, 0), 12)] {
            let nvrtc = Nvrtc::find(driver, capability).unwrap();
            assert_eq!(nvrtc.major, major);
            for start in
                ["", "#include <cstdint>\ntypedef std::uint8_t byte;", "typedef long long int64_t;"]
            {
                let code = Code::cuda(format!("#include <cuda_fp16.h>\n{start}\n{kernel}"), "pick");
                assert!(nvrtc.compile(&code, capability).unwrap().starts_with(b"\x7fELF"));
            }
            let error = nvrtc
                .compile(&Code::cuda("#include <cuda_none.h>", "pick"), capability)
                .unwrap_err();
            assert!(error.to_string().contains("CUDA_HOME"), "{error}");
        }
    }
}
