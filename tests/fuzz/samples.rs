//! Whole inputs, to damage.

use fanin::Spec;
use fanin_onnx::test::ModelBuilder;

pub const PIPELINES: [&str; 2] =
    [include_str!("../data/format-1/local.toml"), include_str!("../data/format-2/local.toml")];

pub fn dense() -> ModelBuilder {
    let rows = || Spec::f32().dim("batch").dim(2);
    let model = ModelBuilder::new().input("x", rows()).weight("w", [2, 2], &[1.0; 4]);
    model.operator("MatMul", ["x", "w"], "m").operator("Relu", ["m"], "y").output("y", rows())
}

/// Names of one letter, so that one changed byte rewires a model. Wide numbers leave room for others.
pub fn models() -> Vec<Vec<u8>> {
    let image = || ModelBuilder::new().input("a", Spec::f32().dim("n").dim(3).dim(1 << 62).dim(8));
    let shapes = image()
        .int_weight("b", [2], &[-1, 2])
        .operator("Shape", ["a"], "c")
        .int("start", -3)
        .operator("Gather", ["c", "b"], "d")
        .int("axis", -1)
        .operator("Concat", ["b", "d"], "e")
        .int("axis", 0)
        .operator("Reshape", ["a", "e"], "f")
        .operator("Slice", ["f", "b", "d", "b", "b"], "g")
        .operator("Unsqueeze", ["g", "b"], "h")
        .operator("Expand", ["h", "e"], "i")
        .operator("Transpose", ["a"], "j")
        .ints("perm", &[0, -1, 2, 1])
        .operator("ReduceMean", ["j"], "k")
        .ints("axes", &[-1])
        .operator("Add", ["k", "i"], "l")
        .operator("Cast", ["l"], "m")
        .int("to", 1)
        .output("m", Spec::f32());
    let convolution = image()
        .weight("b", [1, 3, 1, 1], &[1.0; 3])
        .external_weight("c", 512, "w.data")
        .operator("Conv", ["a", "b"], "d")
        .ints("strides", &[1 << 62, 1])
        .ints("pads", &[0, -1, 1, 1])
        .operator("MaxPool", ["d"], "e")
        .ints("kernel_shape", &[2, 1 << 62])
        .operator("Flatten", ["e"], "f")
        .int("axis", -1)
        .operator("Gemm", ["f", "f", "c"], "g")
        .int("transB", 1)
        .output("g", Spec::f32());
    let branch = || ModelBuilder::new().operator("Neg", ["a"], "r").output("r", Spec::f32());
    let nested = image()
        .input("b", Spec::bool().scalar())
        .function("F", branch().input("a", Spec::f32()))
        .operator("If", ["b"], "c")
        .subgraph("then_branch", branch())
        .subgraph("else_branch", branch().operator("F", ["a"], "s"))
        .operator("F", ["c"], "d")
        .output("d", Spec::f32());
    [dense(), shapes, convolution, nested].iter().map(ModelBuilder::to_bytes).collect()
}

pub fn requests() -> Vec<Vec<u8>> {
    let json = [
        r#"{"id":"1","parameters":{"priority":1,"timeout":99999999},"inputs":[{"name":"x","datatype":"FP32","shape":[2,2],"data":[[1,2.5],[3,"NaN"]]}],"outputs":[{"name":"y"}]}"#,
        r#"{"inputs":[{"name":"x","datatype":"INT8","shape":[3],"data":[1,-2,3]}],"parameters":{"binary_data_output":true}}"#,
        r#"{"inputs":[{"name":"x","datatype":"BOOL","shape":[],"data":[true]}],"outputs":[{"name":"y","parameters":{"binary_data":true}}]}"#,
        "{\"inputs\":[{\"name\":\"x\",\"datatype\":\"BYTES\",\"shape\":[1,2],\"parameters\":{\"binary_data_size\":9}}]}|\x01\0\0\0a\0\0\0\0",
    ];
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let request = |datatype: &str, contents: Vec<u8>, raw: Vec<u8>| {
        let shape = [1, 130, 128, 128, 128, 128, 128, 128, 128, 128, 0];
        let tensor =
            [field(1, b"x"), field(2, datatype.as_bytes()), field(3, &shape), field(5, &contents)];
        let priority = [field(1, b"priority"), field(2, &[2 << 3, 1])].concat();
        [
            field(1, b"echo"),
            field(4, &priority),
            field(5, &tensor.concat()),
            field(6, &field(1, b"y")),
            raw,
        ]
        .concat()
    };
    let grpc = [
        request("INT16", field(2, &[1, 2]), vec![]),
        request("FP64", field(7, &[1; 16]), vec![]),
        request("BYTES", field(8, b"ab").repeat(2), vec![]),
        request("FP16", vec![], field(7, &[1; 4])),
        request("BYTES", vec![], field(7, b"\x01\0\0\0a\0\0\0\0")),
    ];
    json.map(Vec::from).into_iter().chain(grpc).collect()
}
