//! Keeps what a message, a tool or a variable says apart from the tokens that give a conversation its structure.
//!
//! Where a message spells such a marker, its first character is swapped for a private-use one. The
//! template and the search for added tokens see that, and the swap is undone before words are cut.
//! So the text is tokenized whole, with no break and no added space.
//!
//! A template can also join two halves of a marker, when it cuts thinking out of a message or puts two
//! messages side by side. That shows in a second rendering, in which every character that could begin or
//! end a marker is swapped. If the two differ in their markers, the second is used.

use super::conversation::{Conversation, TextKind};
use super::{template::Template, thinking, vocabulary::Vocabulary};
use aho_corasick::AhoCorasick;
use candle_core::{Error, Result, bail};
use std::collections::{HashMap, HashSet};

const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

pub struct Markers {
    finder: AhoCorasick,
    ids: Vec<u32>,
    /// The first and last characters of all markers.
    edges: HashSet<char>,
}

/// What was swapped in one conversation.
#[derive(Default)]
pub struct Disguise {
    originals: HashMap<char, char>,
    hidden: HashSet<u32>,
}

impl Disguise {
    /// For a text in which nothing was swapped, and which must not come to have these tokens.
    pub fn hiding(tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { hidden: tokens.into_iter().collect(), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.hidden.is_empty()
    }

    pub fn original(&self, c: char) -> char {
        self.originals.get(&c).copied().unwrap_or(c)
    }

    pub fn hides(&self, token: u32) -> bool {
        self.hidden.contains(&token)
    }
}

impl Markers {
    /// The special tokens, the end tokens, and any other added token that the template writes.
    pub fn new(vocabulary: &Vocabulary, template: Option<&Template>) -> Result<Self> {
        let written = template.map(Template::what_it_writes).unwrap_or_default();
        let added = vocabulary.pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let markers = added.iter().filter(|(id, token)| {
            // Words and runs of spaces are added to vocabularies too.
            let is_tag = token
                .content
                .contains(|c: char| !c.is_alphanumeric() && !c.is_whitespace() && c != '▁');
            token.special
                || vocabulary.end_tokens.contains(id)
                || is_tag && written.contains(&token.content)
        });
        let (ids, texts): (_, Vec<_>) = markers.map(|(&id, token)| (id, &token.content)).unzip();
        let edges = texts.iter().flat_map(|text| text.chars().take(1).chain(text.chars().last()));
        Ok(Self {
            edges: edges.collect(),
            finder: AhoCorasick::new(texts).map_err(Error::wrap)?,
            ids,
        })
    }

    pub fn contains(&self, token: u32) -> bool {
        self.ids.contains(&token)
    }

    /// A conversation's text, in which only the template's own markers can be found.
    pub fn render(
        &self,
        template: &Template,
        conversation: &mut Conversation,
    ) -> Result<(String, Disguise)> {
        let (mut has_edges, mut taken) = (false, HashSet::new());
        conversation.each_text(&mut |text, _| {
            has_edges |= text.contains(|c| self.edges.contains(&c));
            taken.extend(text.chars().filter(|c| PRIVATE_USE.contains(c)));
        });
        let render = |all_edges| {
            let mut disguised = conversation.clone();
            let disguise = self.disguise(&mut disguised, &taken, all_edges)?;
            Result::Ok((template.render(&disguised)?, disguise))
        };
        let usual = render(false)?;
        if !has_edges {
            return Ok(usual);
        }
        let strict = render(true)?;
        let markers = |text| self.finder.find_overlapping_iter(text).map(|found| found.pattern());
        Ok(if markers(&usual.0).eq(markers(&strict.0)) { usual } else { strict })
    }

    /// The conversation has the private-use characters that are `taken`.
    fn disguise(
        &self,
        conversation: &mut Conversation,
        taken: &HashSet<char>,
        all_edges: bool,
    ) -> Result<Disguise> {
        let mut spare = PRIVATE_USE.rev().filter(|c| !taken.contains(c));
        let (mut stand_ins, mut disguise) = (HashMap::new(), Disguise::default());

        if all_edges {
            disguise.hidden.extend(&self.ids);
        }

        let mut swap = |text: &str, may_think: bool, all_edges: bool| {
            let mut is_swapped = vec![false; text.len()];
            for found in self.finder.find_overlapping_iter(text) {
                // Templates look for these in an earlier answer, to leave its thinking out.
                if !(may_think && thinking::is_tag(&text[found.range()])) {
                    is_swapped[found.start()] = true;
                    disguise.hidden.insert(self.ids[found.pattern()]);
                }
            }
            if all_edges {
                let mut is_tag = vec![false; text.len()];
                thinking::tags_in(text).for_each(|tag| is_tag[tag].fill(may_think));
                for (at, c) in text.char_indices() {
                    is_swapped[at] |= !is_tag[at] && self.edges.contains(&c);
                }
            }
            let swapped = text.char_indices().map(|(at, c)| match is_swapped[at] {
                true => *stand_ins.entry(c).or_insert_with(|| spare.next()),
                false => Some(c),
            });
            swapped.collect::<Option<String>>()
        };
        let mut has_enough = true;
        conversation.each_text(&mut |text, kind| match swap(
            text,
            kind == TextKind::Answer,
            all_edges && kind != TextKind::Name,
        ) {
            Some(swapped) => *text = swapped,
            None => has_enough = false,
        });
        if !has_enough {
            bail!("the conversation uses every private-use character, and one is needed");
        }
        disguise.originals =
            stand_ins.iter().filter_map(|(&c, &other)| Some((other?, c))).collect();
        Ok(disguise)
    }
}
