//! SentencePiece's BPE, as a GGUF file has it: there is no list of merges, only each token's score.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use tokenizers::Token;

/// The byte that a token such as `<0x0A>` stands for.
pub fn byte_of(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok()
}

/// Keeps joining the two neighbours that make the token of the highest score, the leftmost first.
/// A character that is no token becomes its bytes.
pub fn tokenize(
    text: &str,
    scores: &[f32],
    id_of: impl Fn(&str) -> Option<u32>,
) -> tokenizers::Result<Vec<Token>> {
    // Where the piece that starts at each byte ends, and the reverse. A joined one has no entry.
    let (mut ends, mut starts) = (vec![None; text.len() + 1], vec![None; text.len() + 1]);
    for (start, c) in text.char_indices() {
        (ends[start], starts[start + c.len_utf8()]) = (Some(start + c.len_utf8()), Some(start));
    }
    let pair_at = |start: usize, ends: &[Option<usize>]| {
        let middle = ends[start]?;
        let end = ends[middle]?;
        let score = scores.get(id_of(&text[start..end])? as usize)?;
        Some((ordered(*score), Reverse(start), middle, end))
    };
    let mut pairs: BinaryHeap<_> = (0..text.len()).filter_map(|at| pair_at(at, &ends)).collect();
    while let Some((_, Reverse(start), middle, end)) = pairs.pop() {
        if ends[start] == Some(middle) && ends[middle] == Some(end) {
            (ends[start], ends[middle], starts[end]) = (Some(end), None, Some(start));
            pairs.extend([starts[start], Some(start)].iter().filter_map(|&at| pair_at(at?, &ends)));
        }
    }

    let (mut tokens, mut start) = (Vec::new(), 0);
    while let Some(end) = ends[start] {
        let piece = &text[start..end];
        let token = |name: String| Some(Token::new(id_of(&name)?, name, (start, end)));
        let as_bytes = || piece.bytes().map(|byte| token(format!("<0x{byte:02X}>"))).collect();
        let found = token(piece.into()).map(|whole| vec![whole]).or_else(as_bytes);
        tokens.extend(found.ok_or_else(|| format!("the vocabulary has no token for {piece:?}"))?);
        start = end;
    }
    Ok(tokens)
}

/// An integer that compares as the score does.
fn ordered(score: f32) -> i64 {
    let magnitude = i64::from(score.abs().to_bits());
    if score < 0. { -magnitude } else { magnitude }
}
