//! NumPy's `.npy` files and `.npz` archives. All of these functions block.
//!
//! Every fanin element type but `bf16`, which NumPy lacks, is read and written. Files may have
//! either byte order and either axis order. Pickled and structured arrays are refused.

mod decode;
mod encode;
mod header;
mod memory;
mod rows;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::path::Path;

use anyhow::{Context, ensure};
use fanin::Tensor;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

pub use rows::RowWriter;

use self::memory::Memory;
use crate::Draft;

/// Reads a `.npy` file.
///
/// # Errors
/// If it cannot be read, holds no array that a tensor can be, or does not fit in memory. The error names the file.
pub fn read(path: impl AsRef<Path>) -> anyhow::Result<Tensor> {
    let path = path.as_ref();
    let read = || {
        let file = File::open(path)?;
        let size = Some(file.metadata()?).filter(|it| it.is_file()).map_or(u64::MAX, |it| it.len());
        decode::array(BufReader::new(file), size, &mut Memory::new())
    };
    read().with_context(|| format!("cannot read {} as a .npy file", path.display()))
}

/// Reads each array of a `.npz` archive, with its name, in order.
///
/// # Errors
/// As [`read`]. The error names the array too.
pub fn read_archive(path: impl AsRef<Path>) -> anyhow::Result<Vec<(String, Tensor)>> {
    let path = path.as_ref();
    let read = || {
        let mut archive = ZipArchive::new(BufReader::new(File::open(path)?))
            .context("it is no zip archive, or is cut short")?;
        let (mut arrays, mut memory) = (Vec::new(), Memory::new());
        for index in 0..archive.len() {
            let entry = archive.by_index(index)?;
            let name = entry.name()?;
            let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
            let array = checked_array(entry.size(), BufReader::new(entry), &mut memory)
                .with_context(|| format!("array {name:?}"))?;
            arrays.push((name, array));
        }
        anyhow::Ok(arrays)
    };
    read().with_context(|| format!("cannot read {} as a .npz archive", path.display()))
}

/// An entry's checksum is compared only when it is read to its end.
fn checked_array(
    size: u64,
    mut entry: impl io::Read,
    memory: &mut Memory,
) -> anyhow::Result<Tensor> {
    let array = decode::array(&mut entry, size, memory)?;
    io::copy(&mut entry, &mut io::sink())?;
    Ok(array)
}

/// Writes a `.npy` file. It appears whole or not at all.
///
/// # Errors
/// If the file cannot be written, or NumPy cannot hold the tensor.
pub fn write(path: impl AsRef<Path>, tensor: &Tensor) -> anyhow::Result<()> {
    Draft::create(path)?.finish(|file| encode::array(file, tensor)).map(drop)
}

/// Writes a `.npz` archive with one array for each name. It appears whole or not at all.
///
/// # Errors
/// As [`write()`], or if a name is repeated or holds a NUL.
pub fn write_archive<'a>(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> anyhow::Result<()> {
    Draft::create(path)?
        .finish(|file| {
            let options =
                SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
            let mut file = ErrorKeeper { file, error: None };
            let mut archive = ZipWriter::new(&mut file);
            let mut names = HashSet::new();
            for (name, tensor) in arrays {
                ensure!(names.insert(name), "two arrays are named {name:?}");
                ensure!(!name.contains('\0'), "NumPy would cut the name {name:?} short");
                archive.start_file(format!("{name}.npy"), options.large_file(true))?;
                encode::array(&mut archive, tensor).with_context(|| format!("array {name:?}"))?;
            }
            archive.finish()?;
            file.error.map_or(Ok(()), |error| Err(error.into()))
        })
        .map(drop)
}

/// Keeps the first error of a write from a `ZipWriter`, which would try again when it is dropped, and print that error.
struct ErrorKeeper<'a> {
    file: &'a mut File,
    error: Option<io::Error>,
}

impl io::Write for ErrorKeeper<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.error.is_none() {
            self.error = self.file.write_all(bytes).err();
        }
        if self.error.is_some() {
            self.file.seek_relative(bytes.len() as i64)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for ErrorKeeper<'_> {
    fn seek(&mut self, position: io::SeekFrom) -> io::Result<u64> {
        self.file.seek(position)
    }
}
