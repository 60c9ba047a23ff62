//! Tensors share memory where they say so, and refuse what does not fit.

use std::sync::Arc;

use fanin_tensor::{DType, Dim, Spec, Tensor, TensorMut, f16};

fn address(tensor: &Tensor) -> *const f32 {
    tensor.as_slice::<f32>().unwrap().as_ptr()
}

fn grid() -> Tensor {
    Tensor::new([3, 2], vec![0.0_f32, 1.0, 2.0, 3.0, 4.0, 5.0]).unwrap()
}

#[test]
fn wrapping_viewing_and_unwrapping_copy_nothing() {
    let elements = vec![0.0_f32; 6];
    let start = elements.as_ptr();
    let tensor = Tensor::new([3, 2], elements).unwrap();
    assert_eq!(address(&tensor.clone()), start);
    assert_eq!(address(&tensor.reshape([6]).unwrap()), start);
    assert_eq!(address(&tensor.rows(1..3).unwrap().rows(1..2).unwrap()), start.wrapping_add(4));
    let elements = tensor.into_vec::<f32>().unwrap();
    assert_eq!(elements.as_ptr(), start);
    assert_eq!(size_of::<Tensor>(), size_of::<usize>());
}

#[test]
fn a_foreign_owner_lives_as_long_as_its_views_and_is_never_written() {
    let owner: Arc<[f32]> = Arc::from([1.0, 2.0]);
    let tensor = Tensor::from_owner([2], owner.clone()).unwrap();
    assert_eq!(address(&tensor), owner.as_ptr());
    let row = tensor.try_into_mut().unwrap_err().rows(1..2).unwrap();
    assert_eq!(Arc::strong_count(&owner), 2);
    assert_eq!(row.into_vec::<f32>().unwrap(), [2.0]);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn only_an_unshared_tensor_is_written_in_place() {
    let tensor = grid();
    let row = tensor.rows(0..1).unwrap();
    let tensor = tensor.try_into_mut().unwrap_err();
    tensor.clone().into_mut().unwrap().as_mut_slice::<f32>().unwrap().fill(9.0);
    assert_eq!(tensor, grid());

    drop(row);
    let start = address(&tensor);
    assert_eq!(address(&tensor.try_into_mut().unwrap().freeze()), start);
}

#[test]
fn a_view_of_a_view_of_a_view_drops_without_recursion() {
    let deep = (0..200_000).fold(grid(), |tensor, _| tensor.rows(0..3).unwrap());
    assert_eq!(deep, grid());
}

#[test]
fn scalars_and_empty_tensors() {
    let scalar = Tensor::scalar(f16::ONE);
    assert_eq!((scalar.shape(), scalar.len()), (&[][..], 1));
    let empty = Tensor::new([2, 0], Vec::<bool>::new()).unwrap();
    assert!(empty.is_empty());
    assert_eq!(empty.rows(1..2).unwrap().shape(), [1, 0]);
}

#[test]
fn mistakes_say_what_was_expected_and_what_came() {
    let errors = [
        (Tensor::new([2, 2], vec![1_u8]).unwrap_err(), "shape [2, 2] needs 4 elements, got 1"),
        (grid().as_slice::<i64>().unwrap_err(), "expected i64 elements, got f32"),
        (grid().into_vec::<u8>().unwrap_err(), "expected u8 elements, got f32"),
        (grid().dims::<3>().unwrap_err(), "expected a tensor of rank 3, got shape [3, 2]"),
        (grid().rows(2..4).unwrap_err(), "shape [3, 2] has no rows 2..4"),
        (Tensor::scalar(1_u8).rows(0..1).unwrap_err(), "shape [] has no rows 0..1"),
        (grid().reshape([4]).unwrap_err(), "shape [4] needs 4 elements, got 6"),
    ];
    for (error, message) in errors {
        assert_eq!(error.to_string(), message);
    }
}

#[test]
fn absurd_sizes_are_errors() {
    for shape in [vec![usize::MAX, 2], vec![0, usize::MAX, usize::MAX]] {
        let error = Tensor::new(shape, Vec::<u8>::new()).unwrap_err();
        assert!(error.to_string().ends_with("overflows"), "{error}");
    }
    let error = TensorMut::zeros(DType::F64, [usize::MAX / 4]).unwrap_err();
    assert!(error.to_string().starts_with("not enough memory"), "{error}");
}

#[test]
fn strings_are_bytes_until_read_as_text() {
    assert_eq!(Tensor::from(["é", ""]).strings().unwrap(), ["é", ""]);
    let error = Tensor::from([b"ok".to_vec(), vec![0xff]]).strings().unwrap_err();
    assert!(error.to_string().starts_with("string 1 is not UTF-8"), "{error}");
}

#[test]
fn a_buffer_keeps_its_capacity_through_smaller_shapes() {
    let mut buffer = TensorMut::from(vec![7.0_f32; 6]);
    buffer.reset(DType::F32, [2]).unwrap();
    assert_eq!(buffer.as_slice::<f32>().unwrap(), [0.0, 0.0]);

    let mut buffer = buffer.freeze().try_into_mut().unwrap();
    buffer.copy_from(&grid()).unwrap();
    let error = buffer.reset(DType::F32, [7]).unwrap_err();
    assert_eq!(error.to_string(), "shape [7] needs 7 elements, the buffer holds 6");
    assert!(buffer.reset(DType::I32, [1]).is_err());
    assert_eq!(buffer.freeze(), grid());
}

#[test]
fn specs_constrain_only_what_they_say() {
    for spec in [Spec::any(), Spec::f32(), Spec::any().dim("n").dim(2), Spec::from(&grid())] {
        assert!(spec.admits(&grid()), "{spec}");
        assert!(spec.overlaps(&Spec::f32().dim(3).dim(Dim::Free)), "{spec}");
    }
    for spec in [Spec::i64(), Spec::f32().scalar(), Spec::f32().dim("n"), Spec::any().shape([2, 3])]
    {
        assert!(!spec.admits(&grid()), "{spec}");
        assert!(!spec.overlaps(&Spec::from(&grid())), "{spec}");
    }
}

#[test]
fn pasting_pads_and_trims_every_axis_but_the_first() {
    let mut wide = TensorMut::zeros(DType::F32, [4, 3]).unwrap();
    wide.fill(&Tensor::scalar(9.0_f32)).unwrap();
    wide.paste(1, &grid()).unwrap();
    let padded = [9.0, 9.0, 9.0, 0.0, 1.0, 9.0, 2.0, 3.0, 9.0, 4.0, 5.0, 9.0];
    assert_eq!(wide.as_slice::<f32>().unwrap(), padded);

    let mut cube = TensorMut::zeros(DType::F32, [1, 2, 3]).unwrap();
    cube.paste(0, &grid().reshape([1, 3, 2]).unwrap()).unwrap();
    assert_eq!(cube.as_slice::<f32>().unwrap(), [0.0, 1.0, 0.0, 2.0, 3.0, 0.0]);
}

#[test]
fn what_does_not_fit_is_neither_pasted_nor_filled_in() {
    let mut target = TensorMut::zeros(DType::F32, [3, 2]).unwrap();
    assert!(target.paste(1, &grid()).is_err() && target.paste(usize::MAX, &grid()).is_err());
    assert!(target.paste(0, &Tensor::from([1.0_f32])).is_err());
    assert!(target.paste(0, &Tensor::new([1, 1], vec![1_i64]).unwrap()).is_err());
    assert!(target.fill(&grid()).is_err() && target.fill(&Tensor::scalar(1_i64)).is_err());
    assert_eq!(target.as_slice::<f32>().unwrap(), [0.0; 6]);
}

#[test]
fn numbers_convert_only_if_they_fit() {
    let cases: [(Tensor, DType, Option<Tensor>); 12] = [
        ([0.1, f64::INFINITY].into(), DType::F32, Some([0.1, f32::INFINITY].into())),
        ([1e300].into(), DType::F32, None),
        ([7e4_f32].into(), DType::F16, None),
        ([-3_i32].into(), DType::I64, Some([-3_i64].into())),
        ([-1_i64].into(), DType::U8, None),
        ([u64::MAX].into(), DType::I64, None),
        ([2.0].into(), DType::I64, Some([2_i64].into())),
        ([2.5].into(), DType::I64, None),
        ([f64::NAN].into(), DType::I64, None),
        ([(1_i64 << 24) + 1].into(), DType::F32, None),
        ([0_i64, 1].into(), DType::Bool, Some([false, true].into())),
        ([2_i64].into(), DType::Bool, None),
    ];
    for (given, dtype, expected) in cases {
        assert_eq!(given.cast(dtype).ok(), expected, "{given:?} as {dtype}");
    }
}
