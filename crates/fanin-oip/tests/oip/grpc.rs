//! The gRPC service, given messages that are written by hand.

use axum::body::Body;
use fanin::Tensor;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tonic::{Code, Status};
use tower::ServiceExt;

use crate::support::*;

pub async fn call(rig: &Rig, method: &str, body: impl Into<Body>) -> Result<(), Status> {
    let request = http::Request::post(format!("/inference.GRPCInferenceService/{method}"));
    let response = rig.server.grpc().oneshot(request.body(body.into()).unwrap()).await.unwrap();
    Status::from_header_map(response.headers()).map_or(Ok(()), Err)
}

async fn infer(rig: &Rig, fields: &[u8]) -> Result<(), Status> {
    call(rig, "ModelInfer", framed(&[&field(1, "echo"), fields].concat())).await
}

const MINUS_ONE: [u8; 10] = [255, 255, 255, 255, 255, 255, 255, 255, 255, 1];

#[tokio::test]
async fn typed_contents_are_read_packed_or_one_by_one() {
    let rig = Rig::new().await;
    let cases: [(_, _, Tensor); 8] = [
        ("BOOL", field(1, [1, 0]), [true, false].into()),
        ("INT8", field(2, [&MINUS_ONE[..], &[5]].concat()), [-1_i8, 5].into()),
        ("INT64", vec![3 << 3, 7, 3 << 3, 8], [7_i64, 8].into()),
        ("UINT16", field(4, [0x80, 2, 1]), [256_u16, 1].into()),
        ("UINT64", field(5, MINUS_ONE), [u64::MAX].into()),
        ("FP32", field(6, 1.5_f32.to_le_bytes()), [1.5_f32].into()),
        ("FP64", field(7, 1e300_f64.to_le_bytes()), [1e300].into()),
        ("BYTES", [field(8, "é"), field(8, "")].concat(), ["é", ""].into()),
    ];
    for (datatype, contents, expected) in cases {
        infer(&rig, &tensor("x", datatype, expected.len() as u8, &contents)).await.unwrap();
        assert_eq!(rig.mock.calls().pop().unwrap().inputs[0].get(), Some(&expected));
    }
}

#[tokio::test]
async fn a_bad_request_says_why_and_reaches_no_device() {
    let (rig, good) = (Rig::new().await, tensor("x", "BOOL", 1, &field(1, [1])));
    let raw = |datatype, bytes: &[u8]| [tensor("x", datatype, 1, &[]), field(7, bytes)].concat();
    for (fields, cause) in [
        (tensor("x", "INT8", 1, &field(2, [0x80, 1])), "128 is out of the range of INT8"),
        (tensor("x", "INT8", 2, &field(2, [1])), "needs 2 elements, and it has 1"),
        (tensor("x", "INT8", 1, &field(2, [1; 9])), "needs 1 elements, and it has more"),
        (tensor("x", "INT8", 1, &field(3, [1])), "not in the field for INT8"),
        (tensor("x", "FP16", 1, &[]), "FP16 can only be sent as raw"),
        (tensor("x", "FP8", 1, &[]), r#"there is no data type "FP8""#),
        (raw("FP32", &[0; 3]), "needs 4 bytes, and it has 3"),
        (raw("BOOL", &[2]), "which bool cannot hold"),
        (raw("BYTES", &[255; 6]), "string 0 is cut short"),
        ([good.clone(), field(7, [1])].concat(), "both raw and typed"),
        ([good.clone(), good.clone()].concat(), r#"input "x" is named twice"#),
        (tensor("inner", "BOOL", 1, &field(1, [1])), r#"there is no input "inner""#),
        ([good.clone(), field(6, field(1, "x"))].concat(), r#"there is no output "x""#),
        (field(5, []).repeat(2000), "over 1024 tensors"),
        (field(4, []).repeat(5000), "over 4096 fields"),
        (field(5, field(3, vec![1; 2 << 20])), "bytes beside its tensors"),
        (good[..5].to_vec(), "cut short"),
        (vec![], r#"input "x" is missing"#),
    ] {
        let status = infer(&rig, &fields).await.unwrap_err();
        assert!(
            status.code() == Code::InvalidArgument && status.message().contains(cause),
            "{status}"
        );
    }
    assert!(rig.mock.calls().is_empty());
    assert_eq!(
        call(&rig, "ModelInfer", framed(&field(1, "../echo"))).await.unwrap_err().code(),
        Code::NotFound
    );
    assert_eq!(
        call(&rig, "RepositoryModelLoad", framed(&[])).await.unwrap_err().code(),
        Code::Unimplemented
    );
}

#[tokio::test]
async fn damaged_messages_are_answered_or_refused() {
    let (rig, mut random) = (Rig::new().await, StdRng::seed_from_u64(1));
    let samples = [
        tensor("x", "INT32", 3, &field(2, [1, 2, 3])),
        [tensor("x", "BYTES", 1, &[]), field(7, [1, 0, 0, 0, 9])].concat(),
    ];
    for mut fields in samples.into_iter().cycle().take(2000) {
        let at = random.random_range(0..fields.len());
        fields[at] = random.random();
        let code = infer(&rig, &fields).await.map_or_else(|status| status.code(), |()| Code::Ok);
        assert!([Code::Ok, Code::InvalidArgument, Code::NotFound].contains(&code), "{fields:?}");
    }
}
