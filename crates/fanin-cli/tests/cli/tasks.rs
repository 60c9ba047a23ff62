//! Models by name.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use fanin_models::test::{TinyDecoder, TinyModel};

use crate::support::{FANIN, Folder};

fn folder() -> Folder {
    let folder = Folder::new();
    for (name, model) in [
        ("embedder", TinyModel::new("BertModel")),
        ("ranker", TinyModel::new("BertForSequenceClassification")),
        ("mood", TinyModel::new("BertForSequenceClassification").labels(["bad", "good", "so-so"])),
        ("names", TinyModel::new("BertForTokenClassification").labels(["O", "B-X", "I-X"])),
    ] {
        model.write(folder.path(name)).unwrap();
    }
    folder
}

fn rows(table: &str) -> Vec<Vec<&str>> {
    table.lines().map(|line| line.split_whitespace().collect()).collect()
}

#[test]
fn run_prints_labels_and_words() {
    let folder = folder();
    let (_, mood, _) = folder.fanin("run mood --text text=cat --top-k 1");
    let [header, best] = &rows(&mood)[..] else { panic!("{mood}") };
    assert_eq!((&header[..], best[0], best[2]), (&["label", "score", "input"][..], "good", "cat"));

    let (_, names, _) = folder.fanin("run names --text text=ada --aggregation first");
    assert!(matches!(rows(&names)[1][..], ["ada", "X", _, "0..3", "ada"]), "{names}");
    let (_, ranked, _) =
        folder.fanin("run ranker --text query=who --text text=x --text text=miller");
    assert!(rows(&ranked).len() == 3 && rows(&ranked)[1][0] > rows(&ranked)[2][0], "{ranked}");

    fs::write(folder.path("texts.txt"), "cat\n\n").unwrap();
    let (code, lines, _) = folder.fanin("run mood --lines text=texts.txt --top-k 1");
    assert!(code == 0 && lines.matches(r#""label":[["good"]]"#).count() == 2, "{lines}");
    assert!(
        folder
            .fanin("run embedder --text text=cat --dimensions 2")
            .1
            .starts_with("embedding: f32[1, 2]")
    );
    let (code, _, error) =
        folder.fanin("run embedder --text text=cat --output embedder/config.json");
    assert!(code == 1 && error.contains("config.json"), "{error}");
}

#[test]
fn inspect_shows_what_was_chosen() {
    let folder = folder();
    let (_, shown, _) = folder.fanin("inspect embedder/ --pooling cls --max-length 20");
    for row in [
        &["name", "embedder"][..],
        &["pooling", "cls"],
        &["normalize", "false"],
        &["max_length", "20", "tokens,"],
    ] {
        assert!(rows(&shown).iter().any(|own| own.starts_with(row)), "{shown}");
    }
    let file = "format = 2\ninputs.text = {}\nnodes.n = { step = 'embed', model = 'embedder', inputs = ['text'] }\noutputs.y = 'n'";
    fs::write(folder.path("p.toml"), file).unwrap();
    let (_, of_file, _) = folder.fanin("inspect p.toml");
    assert!(
        of_file.contains("embed embedder  on embedded")
            && of_file.lines().last() == shown.lines().last(),
        "{of_file}"
    );
    assert_eq!(folder.fanin("inspect add.onnx --pooling cls").0, 2);
    assert!(folder.fanin("inspect owner/model-v1.5").2.contains("is named hf:owner/model-v1.5"));
    assert!(
        folder.fanin("partition ranker --parts 2 --out parts").2.contains("takes an ONNX file")
    );
    assert!(folder.fanin("inspect ranker --pooling cls").2.contains("takes no `pooling`"));
}

#[test]
fn serve_names_its_targets_and_gives_each_the_options_that_it_takes() {
    let folder = folder();
    let arguments = "serve small=embedder ranker sum=add.onnx --dimensions 2 --http 0".split(' ');
    let mut child = Command::new(FANIN)
        .current_dir(&folder.0)
        .args(arguments)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let mut reply = String::new();
    let asked =
        std::net::TcpStream::connect(line.rsplit("//").next().unwrap()).and_then(|mut stream| {
            write!(
                stream,
                "POST /v1/embeddings HTTP/1.0\r\ncontent-length: 14\r\n\r\n{{\"input\": \"a\"}}"
            )?;
            stream.read_to_string(&mut reply)
        });
    _ = (child.kill(), child.wait());
    assert!(asked.is_ok() && line.contains(r#"["small", "ranker", "sum"]"#), "{line}");
    let reply: serde_json::Value = serde_json::from_str(reply.lines().last().unwrap()).unwrap();
    assert_eq!(
        (reply["model"].as_str(), reply["data"][0]["embedding"].as_array().unwrap().len()),
        (Some("small"), 2)
    );
}

#[test]
fn a_generator_prints_its_text_by_name_and_gives_it_in_a_pipeline() {
    let folder = Folder::new();
    TinyDecoder::new("Qwen3").write(folder.path("writer")).unwrap();
    fs::write(folder.path("schema.json"), "\u{feff}{\"const\": [1, \"é\"]}").unwrap();
    let (code, text, notes) = folder.fanin("run writer --text prompt=hi --json-schema schema.json");
    assert_eq!((code, &*text, &*notes), (0, "[1, \"é\"]\n", ""));
    let (_, text, notes) =
        folder.fanin("run writer --text prompt=hi --json-schema schema.json --max-tokens 2");
    assert!(text == "[1\n" && notes.contains("cut off"), "{text} {notes}");

    let pipeline = r#"
        format = 2
        inputs.question = { type = "bytes", shape = [1] }
        outputs = { answer = "write.text" }
        nodes.write = { step = "generate", model = "writer", inputs = ["question"], json_schema = "schema.json" }
    "#;
    fs::write(folder.path("write.toml"), pipeline).unwrap();
    let (_, json, error) = folder.fanin("run write.toml --text question=why --json");
    assert!(json.contains(r#""answer":["[1, \"é\"]"]"#), "{json} {error}");
}
