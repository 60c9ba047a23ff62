//! Whole inputs, to damage.

use std::path::PathBuf;

use fanin::Spec;
use fanin_models::test::TinyModel;
use fanin_onnx::test::ModelBuilder;

pub const PIPELINES: [&str; 2] =
    [include_str!("../data/format-1/local.toml"), include_str!("../data/format-2/local.toml")];

pub const PICTURE: &[u8] = include_bytes!("../../crates/fanin-models/tests/task/data/pattern.png");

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

fn with_files<const N: usize>(folder: PathBuf, files: [(&str, &[u8]); N]) -> PathBuf {
    for (name, contents) in files {
        let path = folder.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }
    folder
}

pub fn sentence_model(folder: PathBuf) -> PathBuf {
    let modules = br#"[{"path":"","type":"sentence_transformers.models.Transformer"},{"path":"1","type":"sentence_transformers.models.Pooling"},{"path":"2","type":"sentence_transformers.models.Normalize"}]"#;
    let prompts = br#"{"prompts":{"q":"ask "},"default_prompt_name":"q","truncate_dim":4}"#;
    let files: [(_, &[u8]); _] = [
        ("modules.json", modules),
        ("1/config.json", br#"{"pooling_mode_cls_token":true,"include_prompt":true}"#),
        ("sentence_bert_config.json", br#"{"max_seq_length":30,"do_lower_case":true}"#),
        ("config_sentence_transformers.json", prompts),
    ];
    with_files(TinyModel::new("MPNetModel").write(folder).unwrap(), files)
}

pub fn image_model(folder: PathBuf) -> PathBuf {
    let model = ModelBuilder::new().input("pixels", Spec::f32());
    let model = model.operator("Flatten", ["pixels"], "logits").output("logits", Spec::f32());
    let preparation = br#"{"size":{"shortest_edge":2},"do_center_crop":true,"crop_size":{"height":1,"width":1},"resample":3,"rescale_factor":0.5,"image_mean":[0.5,0.5,0.5],"image_std":[2,2,2]}"#;
    let files: [(_, &[u8]); _] = [
        ("model.onnx", &model.to_bytes()),
        (
            "config.json",
            br#"{"model_type":"vit","architectures":["ViTForImageClassification"],"num_labels":3}"#,
        ),
        ("preprocessor_config.json", preparation),
    ];
    with_files(folder, files)
}

pub fn with_generation_config(folder: PathBuf) -> PathBuf {
    let config = br#"{"eos_token_id":[257,3],"do_sample":true,"temperature":0.7,"top_k":20,"top_p":0.8,"repetition_penalty":1.1}"#;
    with_files(folder, [("generation_config.json", config)])
}

pub fn api_requests() -> Vec<Vec<u8>> {
    let json = [
        (
            "/v1/embeddings",
            r#"{"model":"e","input":["a cat","é"],"dimensions":2,"encoding_format":"base64"}"#,
        ),
        ("/v1/embeddings", r#"{"input":[[2,7,3],[5]]}"#),
        (
            "/embed",
            r#"{"inputs":"a","normalize":false,"truncate":true,"truncation_direction":"Left","prompt_name":"q"}"#,
        ),
        ("/similarity", r#"{"inputs":{"source_sentence":"a","sentences":["b",""]}}"#),
        ("/rerank", r#"{"query":"a","texts":["b","c"],"raw_scores":true,"return_text":true}"#),
        (
            "/v2/rerank",
            r#"{"query":"a","documents":["b",{"text":"c"}],"top_n":1,"max_tokens_per_doc":2}"#,
        ),
        ("/models/c/predict", r#"{"inputs":[["a","b"],["c",""]],"raw_scores":false}"#),
        ("/tokenize?model=e", r#"{"inputs":["a é"],"add_special_tokens":false}"#),
        ("/models/n", r#"{"inputs":"a cat","parameters":{"aggregation_strategy":"first"}}"#),
        (
            "/v1/completions",
            r#"{"prompt":[[1,2],[3]],"max_tokens":2,"n":2,"seed":1,"top_p":0.5,"temperature":1.5,"frequency_penalty":1}"#,
        ),
        (
            "/v1/chat/completions",
            r#"{"messages":[{"role":"system","content":"a"},{"role":"user","content":[{"type":"text","text":"<|end|>"}]}],"max_tokens":3,"stop":["é","ab"],"stream":true,"stream_options":{"include_usage":true}}"#,
        ),
        (
            "/v1/chat/completions",
            r#"{"messages":[{"role":"user","content":"a"}],"max_tokens":9,"response_format":{"type":"json_schema","json_schema":{"name":"a","schema":{"type":"array","maxItems":2,"items":{"type":"string","pattern":"^a{1,3}$"}}}}}"#,
        ),
    ];
    let parent = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";
    let all = json
        .map(|(path, body)| (path, body.as_bytes()))
        .into_iter()
        .chain([("/models/i", PICTURE)]);
    all.map(|(path, body)| [format!("{path} {parent} ").as_bytes(), body].concat()).collect()
}
