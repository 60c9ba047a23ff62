use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use fanin::{DType, Spec, Tensor, TensorMut};
use npyz::NpyFile;

use super::encode;

/// Writes a `.npy` file of any length, some rows at a time. After each [`RowWriter::append`] the
/// file is a valid array of the rows so far, so it needs no closing and survives a killed process.
#[derive(Debug)]
pub struct RowWriter {
    file: File,
    path: PathBuf,
    layout: Layout,
    rows: u64,
    /// Where the next rows go. After a failed write that is not the end of the file.
    end: u64,
}

#[derive(Debug)]
struct Layout {
    dtype: DType,
    descr: String,
    row_shape: Vec<usize>,
}

impl RowWriter {
    /// Replaces `path` with an array of no rows, each of `row_shape`.
    ///
    /// # Errors
    /// If the file cannot be written, or `dtype` is `bf16` or byte strings, whose width NumPy needs
    /// in advance.
    pub fn create(
        path: impl Into<PathBuf>,
        dtype: DType,
        row_shape: impl AsRef<[usize]>,
    ) -> anyhow::Result<Self> {
        let path = path.into();
        ensure!(dtype != DType::Bytes, "strings cannot be written a few rows at a time");
        let descr = encoded(&TensorMut::zeros(dtype, [0])?.freeze())?.0;
        let layout = Layout { dtype, descr, row_shape: row_shape.as_ref().to_vec() };
        let header = layout.header(0)?;
        let file = crate::Draft::create(&path)?.finish(|file| Ok(file.write_all(&header)?))?;
        Ok(Self { file, path, layout, rows: 0, end: header.len() as u64 })
    }

    /// Adds the rows of `tensor`, along its first axis.
    ///
    /// # Errors
    /// If they are of another type or shape, or cannot be written. The earlier rows stay readable.
    pub fn append(&mut self, tensor: &Tensor) -> anyhow::Result<()> {
        self.write(tensor).with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// How many rows the file holds.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    fn write(&mut self, tensor: &Tensor) -> anyhow::Result<()> {
        let Layout { dtype, row_shape, .. } = &self.layout;
        let spec = row_shape.iter().fold(Spec::of(*dtype).dim("rows"), |spec, &dim| spec.dim(dim));
        ensure!(spec.admits(tensor), "expected {spec}, got {tensor}");
        let (data, rows) = (encoded(tensor)?.1, self.rows + tensor.shape()[0] as u64);

        // The data goes first, so that the header never promises more than the file holds.
        for (offset, bytes) in [(self.end, &data), (0, &self.layout.header(rows)?)] {
            self.file.seek(SeekFrom::Start(offset))?;
            self.file.write_all(bytes)?;
        }
        (self.rows, self.end) = (rows, self.end + data.len() as u64);
        Ok(())
    }
}

impl Layout {
    /// Of the same length for any number of rows, which npyz offers only for one axis.
    fn header(&self, rows: u64) -> anyhow::Result<Vec<u8>> {
        const MAGIC_AND_VERSION: &[u8] = b"\x93NUMPY\x01\x00";
        const PREFIX: usize = MAGIC_AND_VERSION.len() + size_of::<u16>();
        let dims: String = self.row_shape.iter().map(|dim| format!(" {dim},")).collect();
        let descr = &self.descr;
        let text =
            format!("{{'descr': {descr}, 'fortran_order': False, 'shape': ({rows:20},{dims})}}");
        let width = (PREFIX + text.len() + 1).next_multiple_of(64) - PREFIX - 1;
        let text = format!("{text:width$}\n");
        let length = u16::try_from(text.len()).context("the rows have too many axes")?;
        Ok([MAGIC_AND_VERSION, &length.to_le_bytes(), text.as_bytes()].concat())
    }
}

/// NumPy's name for the element type, and the elements as they stand in a file.
fn encoded(tensor: &Tensor) -> anyhow::Result<(String, Vec<u8>)> {
    let mut whole = Vec::new();
    encode::array(&mut whole, tensor)?;
    let file = NpyFile::new(whole.as_slice())?;
    Ok((file.dtype().descr(), file.into_inner().to_vec()))
}
