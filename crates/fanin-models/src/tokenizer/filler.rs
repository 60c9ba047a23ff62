//! Runs of text whose length makes no difference to the tokens.

use super::excerpt::Excerpt;
use super::file::TokenizerFile;

/// Characters of which a long run gives the same tokens as a longer one: white space that is dropped or joined,
/// control characters, or the letters of a word that is already too long to be known.
pub(super) struct Filler {
    characters: CharacterSet,
    /// Those that the normalizer does not remove.
    firm: CharacterSet,
}

impl Filler {
    /// The characters of `block`, if more of them would change nothing.
    pub(super) fn of(block: &str, file: &TokenizerFile) -> fanin::Result<Option<Self>> {
        // Between letters, because some normalizers trim a text's ends.
        let once = file.encode_ids(&format!("a{block}a"))?;
        if once.get_ids() != file.encode_ids(&format!("a{block}{block}a"))?.get_ids() {
            return Ok(None);
        }
        let (characters, normalized) =
            (CharacterSet::of(block), CharacterSet::of(&file.normalize(block)?));
        // In another order, they might spell an added token.
        for token in file.plain.get_added_vocabulary().get_added_tokens_decoder().values() {
            let can_be_spelt = match token.normalized {
                true => normalized.spells(&file.normalize(&token.content)?),
                false => characters.spells(&token.content),
            };
            if can_be_spelt {
                return Ok(None);
            }
        }
        let (mut firm, nothing) = (String::new(), file.normalize("aa")?);
        for character in characters.iter() {
            if file.normalize(&format!("a{character}a"))? != nothing {
                firm.push(character);
            }
        }
        Ok(Some(Self { characters, firm: CharacterSet::of(&firm) }))
    }

    /// How many bytes of it follow `excerpt`. They end with a firm character, if there are any, because a token
    /// that covers the run ends there, and its offset must not fall in what is left out.
    pub(super) fn next_run(&self, excerpt: &Excerpt<'_>) -> usize {
        let is_all_removed = self.firm.iter().next().is_none();
        excerpt.run(|it| self.characters.has(it), |it| is_all_removed || self.firm.has(it))
    }
}

struct CharacterSet {
    /// A bit for each ASCII character, as a run may be many megabytes.
    ascii: u128,
    /// Sorted.
    others: Vec<char>,
}

impl CharacterSet {
    fn of(text: &str) -> Self {
        let ascii = text.bytes().filter(u8::is_ascii).fold(0, |bits, byte| bits | 1 << byte);
        let mut others: Vec<_> = text.chars().filter(|it| !it.is_ascii()).collect();
        others.sort_unstable();
        others.dedup();
        Self { ascii, others }
    }

    fn has(&self, character: char) -> bool {
        match character.is_ascii() {
            true => (self.ascii >> u32::from(character)) & 1 == 1,
            false => self.others.binary_search(&character).is_ok(),
        }
    }

    fn iter(&self) -> impl Iterator<Item = char> {
        ('\0'..='\x7f').filter(|&it| self.has(it)).chain(self.others.iter().copied())
    }

    fn spells(&self, token: &str) -> bool {
        token.chars().all(|it| self.has(it))
    }
}
