//! NumPy files: what is written reads back, and what cannot be read says why.

use std::fs;

use fanin::{Tensor, bf16, f16};
use fanin_pipeline::npy;
use tempfile::TempDir;

/// A version 1 file made of these header fields and `data`.
fn raw(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    let length = u16::try_from(header.len()).unwrap().to_le_bytes();
    [b"\x93NUMPY\x01\x00", &length[..], header.as_bytes(), data].concat()
}

fn read_raw(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> anyhow::Result<Tensor> {
    let folder = TempDir::new()?;
    let path = folder.path().join("raw.npy");
    fs::write(&path, raw(descr, fortran, shape, data))?;
    npy::read(path)
}

fn samples() -> Vec<Tensor> {
    vec![
        Tensor::new([2, 1, 2], vec![1.5_f32, -0.0, f32::INFINITY, 4.0]).unwrap(),
        Tensor::scalar(i64::MIN),
        Tensor::new([0, 3], Vec::<f64>::new()).unwrap(),
        [true, false].into(),
        [f16::MAX].into(),
        [-1_i8].into(),
        [-1_i16].into(),
        [-1_i32].into(),
        [u8::MAX].into(),
        [u16::MAX].into(),
        [u32::MAX].into(),
        [u64::MAX].into(),
        ["naïve", ""].into(),
        [vec![0xff_u8, 0, 1]].into(),
    ]
}

#[test]
fn arrays_and_archives_read_back() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("arrays");
    for sample in samples() {
        npy::write(&path, &sample).unwrap();
        assert_eq!(npy::read(&path).unwrap(), sample);
    }

    let names = ["/layer.0/out:0", "../up", "naïve", "x.npy", "a\\b"].into_iter().map(String::from);
    let named: Vec<_> = names.chain((0..).map(|n: u8| n.to_string())).zip(samples()).collect();
    for arrays in [&named[..], &[]] {
        npy::write_archive(&path, arrays.iter().map(|(name, tensor)| (name.as_str(), tensor)))
            .unwrap();
        assert_eq!(npy::read_archive(&path).unwrap(), arrays);
    }
}

#[test]
fn other_byte_and_axis_orders_read_as_the_same_numbers() {
    assert_eq!(read_raw("'>i2'", "False", "(1,)", &[1, 2]).unwrap(), Tensor::from([258_i16]));
    assert_eq!(read_raw("'|u1'", "False", "(1L, 2L)", &[1, 2]).unwrap().shape(), [1, 2]);
    let stored = [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11];
    let expected = Tensor::new([2, 3, 2], (0..12_u8).collect()).unwrap();
    assert_eq!(read_raw("'|u1'", "True", "(2, 3, 2)", &stored).unwrap(), expected);
    assert_eq!(read_raw("'|u1'", "True", "(0, 3)", &[]).unwrap().shape(), [0, 3]);
}

#[test]
fn bad_files_name_the_file_and_the_cause() {
    let cases = [
        ("'<f4'", "(3,)", "shape [3] needs 12 bytes, but it holds 8"),
        ("'<f4'", "(1000000000000,)", "but it holds 8"),
        ("'<f4'", "(4294967296, 4294967296)", "overflows"),
        ("'<f4'", "(-1,)", "it has no valid header"),
        ("'|O'", "(1,)", "pickled"),
        ("'<c8'", "(1,)", "elements of type '<c8' are not supported"),
        ("'|S0'", "(1000000000000,)", "elements of type '|S0' are not supported"),
        ("'|S1000000000000'", "(1,)", "but it holds 8"),
        ("[('a', '<f4')]", "(1,)", "structured"),
        ("'<f4'", &"(".repeat(5000), "structured"),
        ("'<f4'", &" ".repeat(20_000), "its header claims 20"),
    ];
    for (descr, shape, cause) in cases {
        let error = format!("{:#}", read_raw(descr, "False", shape, &[0; 8]).unwrap_err());
        assert!(error.contains("raw.npy") && error.contains(cause), "{error}");
    }
}

/// The file is sparse, so it takes no room on the disk.
#[cfg(unix)]
#[test]
fn an_array_that_does_not_fit_in_memory_is_refused_unread() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("huge.npy");
    fs::write(&path, raw("'|u1'", "False", "(4398046511104,)", &[])).unwrap();
    fs::File::options().write(true).open(&path).unwrap().set_len(5 << 40).unwrap();
    let error = format!("{:#}", npy::read(&path).unwrap_err());
    assert!(error.contains("huge.npy") && error.contains("takes 8.0 TiB of memory"), "{error}");
}

#[test]
fn a_damaged_archive_is_an_error_not_a_wrong_number() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("damaged.npz");
    npy::write_archive(&path, [("x", &Tensor::from(*b"payload"))]).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    let payload = bytes.windows(7).position(|window| window == b"payload").unwrap();
    bytes[payload] ^= 1;
    fs::write(&path, bytes).unwrap();
    let error = format!("{:#}", npy::read_archive(&path).unwrap_err());
    assert!(error.contains("damaged.npz") && error.contains("array \"x\""), "{error}");
}

#[test]
fn a_failed_write_leaves_the_old_file_and_nothing_else() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("out.npz");
    fs::write(&path, "old").unwrap();
    let (fine, no_such_type, nul) =
        (Tensor::scalar(1_u8), Tensor::scalar(bf16::ONE), Tensor::from(["a\0"]));
    for (second, cause) in [
        (("b", &no_such_type), "NumPy has no type for bf16"),
        (("b", &nul), "NumPy drops the NUL"),
        (("a", &fine), "two arrays are named \"a\""),
    ] {
        let error = format!("{:#}", npy::write_archive(&path, [("a", &fine), second]).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    let error = format!("{:#}", npy::write(folder.path(), &fine).unwrap_err());
    assert!(error.ends_with("it is not a regular file"), "{error}");
}

#[test]
fn a_file_of_appended_rows_is_valid_after_every_step() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("rows.npy");
    let all = Tensor::new([12, 2], (0..24).collect::<Vec<i64>>()).unwrap();
    let mut writer = npy::RowWriter::create(&path, all.dtype(), [2]).unwrap();
    for rows in [0..0, 0..1, 1..12] {
        writer.append(&all.rows(rows.clone()).unwrap()).unwrap();
        let refused = writer.append(&Tensor::from([1_i64, 2])).unwrap_err();
        assert_eq!(refused.root_cause().to_string(), "expected i64[rows, 2], got i64[2]");
        assert_eq!(writer.rows(), rows.end as u64);
        assert_eq!(npy::read(&path).unwrap(), all.rows(0..rows.end).unwrap());
    }
}
