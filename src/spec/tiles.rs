//! How packed weights lie in memory, on every device.
//!
//! A weight is `[tiles, groups, RECORD_WORDS]` words. A record holds one group of columns of 16
//! rows: 64 words of codes, and then 8 of f16 scales, where word `g` has row `g`'s in its low half
//! and row `g + 8`'s in its high one.
//!
//! The codes are in the order in which a tensor core wants them. Of every 32 columns of a row, the
//! eight from `8c` on are a piece. A word holds the pieces with the same `c`, with the even columns
//! in its low half and the odd ones in its high half.

pub const TILE_ROWS: usize = 16;
pub const CODE_WORDS: usize = 64;
pub const RECORD_WORDS: usize = CODE_WORDS + TILE_ROWS / 2;

#[cfg(feature = "cuda")]
const _: () = assert!(
    TILE_ROWS == crate::abi::TILE_ROWS as usize
        && RECORD_WORDS == crate::abi::RECORD_WORDS as usize
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packed {
    /// A code of 0 is `+scale`, and 1 is `-scale`.
    Binary,
    /// A code is `(code - 1) * scale`.
    Ternary,
}

impl Packed {
    pub const fn bits(self) -> usize {
        match self {
            Self::Binary => 1,
            Self::Ternary => 2,
        }
    }

    /// Columns that share a scale.
    pub const fn group(self) -> usize {
        128 / self.bits()
    }

    /// The lowest bit of a column's code within its word. `column` counts within the group.
    #[inline(always)]
    pub const fn shift(self, column: usize) -> usize {
        let pair = column / 32 * 4 + column % 8 / 2;
        let within_half = match self {
            Self::Binary => 15 - pair,
            Self::Ternary => 2 * pair,
        };
        16 * (column % 2) + within_half
    }

    /// A weight over its scale.
    #[inline(always)]
    pub fn unit(self, word: u32, shift: usize) -> f32 {
        match self {
            Self::Binary => f32::from_bits(word << (31 - shift) & 1 << 31 | 1f32.to_bits()),
            Self::Ternary => ((word >> shift & 3) as i32 - 1) as f32,
        }
    }
}

/// The word of a record that holds a column of a row.
#[inline(always)]
pub const fn code_word(row: usize, column: usize) -> usize {
    row % 8 * 8 + column % 32 / 8 * 2 + row / 8
}

/// The word that holds a row's scale, and the scale's lowest bit.
#[inline(always)]
pub const fn scale_place(row: usize) -> (usize, usize) {
    (CODE_WORDS + row % 8, row / 8 * 16)
}
