use std::ops::Range;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

const LONGEST: usize = 8 << 10;
/// Numbers at the edges, as text and as protobuf's varints.
const EDGES: [&[u8]; 12] = [
    b"0",
    b"-1",
    b"1e999",
    b"4294967296",
    b"9223372036854775807",
    b"18446744073709551615",
    b"[]",
    b"{}",
    b"\"\"",
    b"\xff\xff\xff\xff\x0f",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\x7f",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
];

/// A few bytes, or a whole word.
fn stretch(bytes: &[u8], random: &mut StdRng) -> Range<usize> {
    let at = random.random_range(0..=bytes.len());
    if random.random() {
        return at..bytes.len().min(at + random.random_range(0..24));
    }
    let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
    at - bytes[..at].iter().rev().take_while(is_in_word).count()
        ..at + bytes[at..].iter().take_while(is_in_word).count()
}

/// Most changes keep the length, since protobuf's outer lengths would not follow.
pub fn mutate(mut bytes: Vec<u8>, other: &[u8], random: &mut StdRng) -> Vec<u8> {
    for _ in 0..random.random_range(1..4) {
        let place = stretch(&bytes, random);
        let new = match random.random_range(0..3) {
            0 => other[stretch(other, random)].to_vec(),
            1 => EDGES.choose(random).unwrap().to_vec(),
            _ => vec![random.random()],
        };
        match (random.random_range(0..4), bytes.get_mut(place.start)) {
            (0, Some(byte)) => *byte = byte.wrapping_add_signed(random.random_range(-2..=2)),
            (1, _) => bytes[place.start..].iter_mut().zip(new).for_each(|(byte, new)| *byte = new),
            (2, Some(byte)) => *byte ^= 1 << random.random_range(0..7),
            _ => drop(bytes.splice(place, new)),
        }
    }
    bytes.truncate(LONGEST);
    bytes
}
