//! Outlines, and pictures of them.

use fanin::{Graph, Program, Signature, Spec};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::*;

const ODD: &str = "<b>\"x\"</b> & `y`\\N\n#1; fa:fa-car direction TB";

fn odd_graph() -> Graph {
    from_x_to_y(|graph, x| {
        let is_on = graph.input("on", Spec::bool());
        let signature = Signature::new().input("x", Spec::f32()).output("y", Spec::f32().dim(3));
        let program = Program::new("models/a.onnx", ()).with_signature(signature);
        graph.node(ODD, program).on("gpu").when(is_on).input(x).output()
    })
}

#[test]
fn dot_and_mermaid_show_devices_and_shapes_and_keep_names_as_text() {
    let outline = odd_graph().outline();
    let dot = r#"n2 [label="<b>\"x\"</b> &amp; `y`\\N\\n#1; fa:fa-car direction TB\na.onnx on gpu\nwhen on\nf32[3]","#;
    assert!(outline.dot().contains(dot), "{}", outline.dot());
    assert!(outline.dot().ends_with("  n0 -> n2;\n  n1 -> n2 [style=dashed];\n  n2 -> n3;\n}\n"));
    let mermaid = "n2[\"#60;b#62;#34;x#34;#60;#47;b#62; #38; #96;y#96;#92;N#92;n#35;1#59; fa#58;fa-car direction#32;TB<br>a.onnx on gpu<br>";
    assert!(outline.mermaid().contains(mermaid), "{}", outline.mermaid());
}

#[test]
fn an_svg_is_well_formed_and_keeps_names_as_text() {
    let svg = odd_graph().outline().svg();
    let svg = roxmltree::Document::parse(&svg).unwrap();
    assert!(svg.descendants().any(|it| it.text() == Some(&ODD.replace('\n', r"\n"))));
    roxmltree::Document::parse(&Graph::builder("empty").build().unwrap().outline().svg()).unwrap();
}

#[test]
fn no_two_boxes_overlap_or_leave_the_page() {
    for seed in 0..20 {
        let mut random = StdRng::seed_from_u64(seed);
        let graph = from_x_to_y(|graph, x| {
            let mut values = vec![x];
            for n in 0..15 {
                let parents = [(); 2].map(|()| values[random.random_range(0..values.len())]);
                values.push(mocked(graph, &"n".repeat(3 * n + 1)).inputs(parents).output());
            }
            values[15]
        });
        let svg = graph.outline().svg();
        let svg = roxmltree::Document::parse(&svg).unwrap();
        let number = |node: roxmltree::Node<'_, '_>, name| {
            node.attribute(name).unwrap().parse::<f64>().unwrap()
        };
        let boxes = svg.descendants().filter(|it| it.has_attribute("rx"));
        let boxes: Vec<_> =
            boxes.map(|it| ["x", "y", "width", "height"].map(|name| number(it, name))).collect();
        assert_eq!(boxes.len(), 17);
        for (index, &[x, y, width, height]) in boxes.iter().enumerate() {
            assert!(x > -0.1 && x + width < number(svg.root_element(), "width"));
            let is_apart = |&[u, v, w, h]: &[f64; 4]| {
                x + width < u || u + w < x || y + height < v || v + h < y
            };
            assert!(boxes[..index].iter().all(is_apart), "seed {seed}");
        }
    }
}

#[test]
fn a_picture_shows_maps_races_channels_and_what_a_node_may_do_without() {
    let graph = from_x_to_y(|graph, x| {
        let (second, progress) =
            (std::time::Duration::from_secs(1), graph.channel::<u8>("progress"));
        let mapped = graph.map("each", &chain(&["a"])).each_row("x", x).stack("y");
        let node =
            mocked(graph, "quick").give_up_before(second).hedge(second).cache(fanin::Cache::new(1));
        let quick = node.input(x).emits(progress).output();
        graph.first_ok("either", [mapped, quick])
    });
    let outline = graph.outline();
    assert_eq!(outline.nodes[0].body.as_ref().unwrap().nodes[0].name, "a");
    let dot = outline.dot();
    for part in [
        r#"a map of graph \"test\""#,
        r"optional\ngives up 1s before the deadline\ncached\nhedged after 1s",
        "a race",
        r#"n4 [label="progress\na channel of u8""#,
        "n2 -> n4;",
    ] {
        assert!(dot.contains(part), "{dot}");
    }
}
