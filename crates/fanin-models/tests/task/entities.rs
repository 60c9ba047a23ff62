use fanin::test::MockDevice;
use fanin::{Call, Tensor};
use fanin_models::test::TinyModel;
use fanin_models::{Aggregation, EntityRecognizer};

use crate::support::{Repository, assert_close, executor, executor_with, reference};

fn repository() -> Repository {
    Repository::of(TinyModel::new("BertForTokenClassification").labels(["O", "B-X", "I-X"]))
}

#[tokio::test]
async fn spans_equal_those_of_transformers() {
    let (repository, text) = (repository(), reference::<String>("/entities/text"));
    let recognizer = EntityRecognizer::load(&executor(), &repository.path).await.unwrap();
    for aggregation in [Aggregation::Simple, Aggregation::First] {
        let found = recognizer.recognize(["", &text]).aggregation(aggregation).await.unwrap();
        let expected: Vec<(usize, usize, f32)> = reference(&format!("/entities/{aggregation}"));
        assert_eq!((found[0].len(), found[1].len()), (0, expected.len()));
        for (entity, (start, end, score)) in found[1].iter().zip(expected) {
            assert_eq!((&*entity.label, &entity.chars), ("X", &(start..end)));
            assert_close(&[entity.score], &[score], 1e-4);
            assert_eq!(entity.word, text[entity.bytes.clone()]);
            assert_eq!(entity.word, text.chars().take(end).skip(start).collect::<String>());
        }
    }
}

#[tokio::test]
async fn a_text_past_the_limit_has_each_of_its_entities_once() {
    // A `q` begins an entity, and each `z` inside a word goes on with it.
    let (mock, repository) = (MockDevice::new().slots(1), repository());
    mock.node("model").reply(|call: &mut Call| {
        let logits =
            |&id: &i64| [id != 39 && id != 58, id == 39, id == 58].map(|is| f32::from(is) * 9.0);
        let [rows, length] = call.input(0)?.dims()?;
        Ok(Tensor::new(
            [rows, length, 3],
            call.input(0)?.as_slice()?.iter().flat_map(logits).collect(),
        )?)
    });
    let executor = executor_with(mock);
    let mut random = <rand::rngs::StdRng as rand::SeedableRng>::seed_from_u64(1);
    for max_length in [12, 13, 27, 40] {
        let recognizer =
            EntityRecognizer::load(&executor, repository.model().max_length(max_length))
                .await
                .unwrap();
        let word = |_| {
            ["qzz", "é", "other", "q", ".", "猫"]
                [rand::RngExt::random_range(&mut random, ..6_usize)]
        };
        let words: Vec<_> = (0..300).map(word).collect();
        let text = words.join(" ") + " qz  ";
        let found = recognizer.recognize([&text]).await.unwrap().into_vec().remove(0);
        let expected =
            text.match_indices('q').map(|(at, _)| (at, text[at..].split(' ').next().unwrap()));
        let ours: Vec<_> = found.iter().map(|entity| (entity.bytes.start, &*entity.word)).collect();
        assert_eq!(ours, expected.collect::<Vec<_>>(), "with a limit of {max_length}");
        assert!(found.iter().all(|it| it.chars.start == text[..it.bytes.start].chars().count()));
    }
    for max_length in [3, 4] {
        let recognizer =
            EntityRecognizer::load(&executor, repository.model().max_length(max_length))
                .await
                .unwrap();
        assert_eq!(recognizer.recognize(["q a q b q"]).await.unwrap()[0].len(), 3);
    }
}

#[tokio::test]
async fn offsets_stay_on_characters_and_words_end_at_spaces_in_a_byte_level_tokenizer() {
    let mask = serde_json::json!({
        "id": 3, "content": "<mask>", "special": true, "normalized": false,
        "single_word": false, "lstrip": true, "rstrip": false,
    });
    let tokenizer = serde_json::json!({
        "added_tokens": [mask],
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true },
        "post_processor": {
            "type": "RobertaProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2],
            "trim_offsets": true, "add_prefix_space": false,
        },
        "model": { "type": "WordLevel", "vocab": { "?": 0, "<s>": 1, "</s>": 2, "<mask>": 3 }, "unk_token": "?" },
    });
    let repository = repository().with_json("tokenizer.json", tokenizer);
    let recognizer =
        EntityRecognizer::load(&executor(), repository.model().labels(["B-X"; 3])).await.unwrap();
    let found = recognizer
        .recognize(["U.S. Jean-Luc\u{a0}<mask>"])
        .aggregation(Aggregation::First)
        .await
        .unwrap();
    assert_eq!(
        found[0].iter().map(|it| &it.word).collect::<Vec<_>>(),
        ["U.S.", "Jean-Luc", "<mask>"]
    );
}
