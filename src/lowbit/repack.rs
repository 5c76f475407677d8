//! From a file's blocks, whose 18 or 34 bytes defeat wide loads, to [tiles](crate::spec::tiles).

use super::{Format, blocks};
use crate::spec::tiles::{Packed, RECORD_WORDS, code_word, scale_place};

/// Where each possible byte of codes lands in a word, if it starts at the group's first column.
const fn placements(packed: Packed) -> [u32; 256] {
    let (bits, mut table, mut i) = (packed.bits(), [0; 256], 0);
    while i < 256 * 8 / bits {
        let (byte, column) = (i % 256, i / 256);
        table[byte] |=
            ((byte >> (column * bits)) as u32 & ((1 << bits) - 1)) << packed.shift(column);
        i += 1;
    }
    table
}

static BINARY: [u32; 256] = placements(Packed::Binary);
static TERNARY: [u32; 256] = placements(Packed::Ternary);

/// Adds one row's blocks to its tile.
pub fn row(format: Format, blocks: &[u8], row: usize, tile: &mut [u32]) {
    let (packed, (scale_word, scale_shift)) = (format.packed(), scale_place(row));
    let groups = blocks.chunks(format.block_bytes()).flat_map(|block| {
        (0..format.block_weights()).step_by(packed.group()).map(move |first| (block, first))
    });
    for ((block, first), record) in groups.zip(tile.as_chunks_mut::<RECORD_WORDS>().0) {
        record[scale_word] |= u32::from(blocks::scale_bits(format, block)) << scale_shift;
        for column in (0..packed.group()).step_by(8) {
            let [low, high] =
                blocks::piece(format, block, first + column).to_le_bytes().map(usize::from);
            record[code_word(row, column)] |= match packed {
                Packed::Binary => BINARY[low] >> (packed.shift(0) - packed.shift(column)),
                Packed::Ternary => {
                    TERNARY[low] << packed.shift(column) | TERNARY[high] << packed.shift(column + 4)
                }
            };
        }
    }
}
