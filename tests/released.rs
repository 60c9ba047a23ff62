//! Files as users stored them with a release, which every later one must open. Never edit those in `data/format-*`.

use fanin::{Request, Tensor};
use fanin_pipeline::Pipeline;

async fn read(name: &str) -> Pipeline {
    Pipeline::read(format!("{}/data/{name}", env!("CARGO_MANIFEST_DIR"))).await.unwrap()
}

#[tokio::test]
async fn the_keys_of_format_1_are_still_known() {
    for (file, nodes) in [("local", "best either model soft"), ("remote", "model")] {
        let outline = read(&format!("format-1/{file}.toml")).await.graph().outline();
        let mut names: Vec<_> = outline.nodes.into_iter().map(|node| node.name).collect();
        names.sort();
        assert_eq!(names.join(" "), nodes);
    }
}

#[tokio::test]
async fn a_partition_in_format_1_still_runs() {
    let (_executor, plan) = read("format-1/parts/pipeline.toml").await.load().await.unwrap();
    let row = |values: [f32; 2]| Tensor::from(values).reshape([1, 2]).unwrap();
    let outputs = plan.run(Request::new().input("x", row([1.0, 1.0]))).await.unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &row([3.0, 6.0]));
}

#[tokio::test]
async fn the_keys_of_format_2_are_still_known() {
    let (_executor, plan) = read("format-2/local.toml").await.load().await.unwrap();
    let x = Tensor::from([1.0_f32, 2.0, 3.0, 4.0]).reshape([2, 2]).unwrap();
    let outputs = plan.run(Request::new().input("x", x).tenant("paying")).await.unwrap();
    let y = Tensor::from([5.0_f32, 10.0, 11.0, 22.0]).reshape([2, 2]).unwrap();
    assert_eq!(outputs.tensor("y").unwrap(), &y);
    assert!(outputs.failures().is_empty());
}
