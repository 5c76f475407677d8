//! Writes tiles of 4-bit codes from words of eight, without widening them to bytes.

use super::{Order, write_group};
use crate::kernel::abi::encoding::{BLOCK_RECORDS, Encoding, RECORD_COLUMNS, TILE_ROWS};
use std::ops::Range;

/// An AWQ checkpoint has a column's codes for so many rows in one cache line.
pub const BAND_ROWS: usize = 128;

/// Eight words of each of [`BAND_ROWS`] rows. `[w][g][n]` is word `w` of row `8n + g`, and `[w][g]` is called line `8w + g`.
pub type Band = [[[u32; BAND_ROWS / 8]; 8]; 8];

/// One step of a transposition. Of two lines that are `LINES` apart, the first trades the nibbles whose place in their word
/// has bit `BIT` set for those of the second that have it clear.
pub fn exchange<const BIT: usize, const LINES: usize>(band: &mut Band) {
    let (shift, low_fields) = (4 << BIT, [0x0f0f_0f0f, 0x00ff_00ff, 0x0000_ffff][BIT]);
    for run in band.as_flattened_mut().chunks_exact_mut(2 * LINES) {
        let (upper, lower) = run.split_at_mut(LINES);
        for (a, b) in upper.as_flattened_mut().iter_mut().zip(lower.as_flattened_mut()) {
            let differing = (*a >> shift ^ *b) & low_fields;
            (*a, *b) = (*a ^ differing << shift, *b ^ differing);
        }
    }
}

/// Fills the tiles of `rows`, in an encoding without factors. `read(rows, words, band)` gives their codes, with eight neighbouring
/// columns in a word, and `numbers(row, column)` a group's scale and offset.
pub fn tiles(
    (encoding, order): (Encoding, Order),
    (rows, columns): (Range<usize>, usize),
    out: &mut [u8],
    read: impl Fn(Range<usize>, Range<usize>, &mut Band),
    numbers: impl Fn(usize, usize) -> [u32; 2],
) {
    let (group, tile_bytes) = (encoding.group, encoding.tile_bytes(columns));
    let mut band = Band::default();
    // Bands that are below each other may be stored side by side, so they are read together.
    for (index, first) in (0..columns).step_by(RECORD_COLUMNS).enumerate() {
        let (block, record) =
            (index / BLOCK_RECORDS * encoding.block_bytes(), index % BLOCK_RECORDS);
        let (scales_at, codes_at) =
            (block + encoding.scales_at(record), block + encoding.codes_at(record));
        let groups = if first.is_multiple_of(group) { encoding.groups_together() } else { 0 };
        let bands = out.chunks_mut(BAND_ROWS / TILE_ROWS * tile_bytes);
        for (top, tiles) in rows.clone().step_by(BAND_ROWS).zip(bands) {
            let words = first / 8..columns.min(first + RECORD_COLUMNS) / 8;
            read(top..rows.end.min(top + BAND_ROWS), words, &mut band);
            arrange(order, &mut band);
            for (n, tile) in tiles.chunks_mut(tile_bytes).enumerate() {
                write_plane(order, &band, n, &mut tile[codes_at..]);
                for k in 0..groups {
                    let (top, column) = (top + n * TILE_ROWS, first + k * group);
                    let mut pairs = [[[0; 2]; 2]; TILE_ROWS / 2];
                    for row in (0..TILE_ROWS.min(rows.end - top)).filter(|_| column < columns) {
                        pairs[row % 8][row / 8] = numbers(top + row, column);
                    }
                    write_group(encoding, k, &pairs, &mut tile[scales_at..], |&both| both);
                }
            }
        }
    }
}

/// Regroups each row's 64 codes into the words that `order` calls for. At first, bits 0 to 2 of a column's number are its
/// nibble's place in a word, and bits 3 to 5 choose the word.
fn arrange(order: Order, band: &mut Band) {
    if order == Order::Fragments {
        // Afterwards bits 4, 0 and 3 are the place, and bits 2, 1 and 5 choose the word.
        exchange::<2, 8>(band);
        exchange::<0, 16>(band);
        exchange::<1, 16>(band);
    } else {
        // Afterwards bits 5, 0 and 1 are the place, and bits 3, 4 and 2 choose the word.
        exchange::<0, 32>(band);
        exchange::<1, 32>(band);
        exchange::<2, 32>(band);
    }
}

fn write_plane(order: Order, band: &Band, tile: usize, out: &mut [u8]) {
    let out = &mut out.as_chunks_mut::<4>().0[..8 * TILE_ROWS];
    let pair = |w: usize, g: usize| band[w][g].as_chunks::<2>().0[tile % 8].map(u32::to_le_bytes);
    if order == Order::Fragments {
        for (lane, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            let (w, g) = (lane % 2 * 2 + lane / 2 % 2, lane / 4);
            let (left, right) = (pair(w, g), pair(w + 4, g));
            *out = [left[0], right[0], left[1], right[1]];
        }
    } else {
        for (slot, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *out = pair(slot / 8 % 2 * 4 + slot / 16, slot % 8);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Codes, Number};
    use crate::nn::weight::formats::words::{Fields, Sharing};
    use rand::{Rng, SeedableRng, rngs::StdRng};

    #[test]
    fn tiles_have_the_bytes_that_widened_codes_give() {
        let mut random = StdRng::seed_from_u64(4);
        for turn in 0..120 {
            let [rows, columns] = [40, 75].map(|most| 8 * random.random_range(1..=most));
            let (sharing, rows, strides) = match turn % 3 {
                0 => (Sharing::AwqRows, rows, [1, rows / 8]),
                1 => (Sharing::Columns, rows - turn % 8, [1, rows]),
                _ => (Sharing::Columns, rows - turn % 8, [columns / 8, 1]),
            };
            let bytes = Vec::from_iter((0..(rows + 8) * columns / 2).map(|_| random.random()));
            let codes = Fields { bytes, bits: 4, sharing, strides, plus: 0 };
            let (group, scale) =
                (32 << random.random_range(0..3), [Number::F16, Number::F32][turn / 3 % 2]);
            let encoding = Encoding::new(Codes::Int4, group, scale)
                .with_offset([Number::None, Number::Zero][turn / 6 % 2]);
            let numbers = |row: usize, column: usize| {
                [row * 7919 + column + 1, row + column / 32].map(|n| n as u32)
            };
            for order in [Order::Fragments, Order::Quads] {
                let tile_bytes = encoding.tile_bytes(columns);
                let mut want = vec![0; rows.div_ceil(TILE_ROWS) * tile_bytes];
                for (top, out) in (0..).step_by(TILE_ROWS).zip(want.chunks_mut(tile_bytes)) {
                    let shape = [TILE_ROWS.min(rows - top), columns];
                    super::super::tile(encoding, order, shape, out, |row, block, out| {
                        for (n, column) in
                            (block * BLOCK_COLUMNS..columns).take(BLOCK_COLUMNS).enumerate()
                        {
                            out.codes[n] = codes.get(top + row, column);
                            [out.scales[n / group], out.offsets[n / group]] =
                                numbers(top + row, column - n % group);
                        }
                    });
                }
                let mut got = vec![u8::MAX; want.len()];
                let read = |rows, words, band: &mut _| codes.read_band(rows, words, band);
                tiles((encoding, order), (0..rows, columns), &mut got, read, numbers);
                assert!(got == want, "turn {turn}: {rows} x {columns} in {encoding:?}");
            }
        }
    }
}
