//! Writes tiles, as [`Encoding`] lays them out, from what a format's reader gives.

pub mod nibbles;

use crate::kernel::abi::encoding::{
    BLOCK_COLUMNS, Encoding, Number, PLANE_BYTES, RECORD_COLUMNS, TILE_ROWS,
};
use candle_core::Device;

/// A block of one row, with nothing packed. Numbers are the bits that their `Number` calls for.
#[derive(Clone)]
pub struct RowBlock {
    /// For a grid, the signs.
    pub codes: [u8; BLOCK_COLUMNS],
    pub indices: [u16; BLOCK_COLUMNS / 4],
    pub scales: [u32; BLOCK_COLUMNS / 16],
    pub offsets: [u32; BLOCK_COLUMNS / 16],
    /// Of the scales, and of the offsets.
    pub factors: [u16; 2],
}

pub const EMPTY: RowBlock =
    RowBlock { codes: [0; _], indices: [0; _], scales: [0; _], offsets: [0; _], factors: [0; 2] };

/// The order of the codes within a plane.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    /// That of a tensor core's left operand: see `cuda/formats/codes.cuh`.
    Fragments,
    /// For SIMD dot products. A plane of `b` bits is `2b` runs of 64 bytes, with four for each of rows 0, 8,
    /// 1, 9 and so on. From its lowest bit up, a row's byte `k` has columns `k`, `k + 8b`, `k + 16b` and so on.
    Quads,
}

impl Order {
    pub fn of(device: &Device) -> Self {
        if device.is_cuda() { Self::Fragments } else { Self::Quads }
    }
}

/// Something of each of a tile's rows, as pairs of rows `g` and `g + 8`.
type Rows<T = RowBlock> = [[T; 2]; TILE_ROWS / 2];

/// Fills a tile of up to 16 `rows`, for which `read(row, block, out)` gives the blocks.
pub fn tile(
    encoding: Encoding,
    order: Order,
    [rows, columns]: [usize; 2],
    tile: &mut [u8],
    read: impl Fn(usize, usize, &mut RowBlock),
) {
    let mut blocks: Rows = [const { [EMPTY; 2] }; _];
    for (block, out) in tile.chunks_mut(encoding.block_bytes()).enumerate() {
        let width = BLOCK_COLUMNS.min(columns - block * BLOCK_COLUMNS);
        if width < BLOCK_COLUMNS {
            blocks.as_flattened_mut().fill(EMPTY);
        }
        (0..rows).for_each(|row| read(row, block, &mut blocks[row % 8][row / 8]));
        write_block(encoding, order, &blocks, width.div_ceil(RECORD_COLUMNS), out);
    }
}

fn write_block(encoding: Encoding, order: Order, rows: &Rows, records: usize, out: &mut [u8]) {
    let Encoding { codes, scale, offset, group, .. } = encoding;
    for (which, number) in [scale, offset].into_iter().enumerate() {
        if number.factor_bytes() > 0 {
            let out = &mut out[which * Number::F16.bytes()..];
            write_numbers(Number::F16, rows, out, |row| row.factors[which].into());
        }
    }
    for record in 0..records {
        let first = record * RECORD_COLUMNS;
        for k in (0..encoding.groups_together()).filter(|_| first.is_multiple_of(group)) {
            let (out, index) = (&mut out[encoding.scales_at(record)..], first / group + k);
            write_group(encoding, k, rows, out, |row| [row.scales[index], row.offsets[index]]);
        }
        let (out, [low, high]) = (&mut out[encoding.codes_at(record)..], codes.planes());
        for (bits, below) in [(low, 0), (high, low)] {
            let out = &mut out[encoding.planes_at() + below * PLANE_BYTES..];
            match bits {
                0 => {}
                1 => write_plane::<1>(order, rows, record, below, out),
                2 => write_plane::<2>(order, rows, record, below, out),
                4 => write_plane::<4>(order, rows, record, below, out),
                _ => write_plane::<8>(order, rows, record, below, out),
            }
        }
        if codes.indices() > 0 {
            write_indices(encoding, rows, record, out);
        }
    }
}

/// The scales and offsets of group `k` of those that lie together from `out` on. `numbers` gives a row's two.
#[inline]
fn write_group<T>(
    encoding @ Encoding { scale, offset, .. }: Encoding,
    k: usize,
    rows: &Rows<T>,
    out: &mut [u8],
    numbers: impl Fn(&T) -> [u32; 2],
) {
    write_numbers(scale, rows, &mut out[k * scale.bytes()..], |row| numbers(row)[0]);
    let out = &mut out[encoding.offsets_after() + k * offset.bytes()..];
    write_numbers(offset, rows, out, |row| numbers(row)[1]);
}

#[inline]
fn write_numbers<T>(number: Number, rows: &Rows<T>, out: &mut [u8], value: impl Fn(&T) -> u32) {
    let values = rows.each_ref().map(|pair| pair.each_ref().map(&value));
    let (out, each) = (&mut out[..number.bytes()], values.as_flattened());
    match number.bits() {
        0 => {}
        4 => out.iter_mut().zip(values).for_each(|(out, [a, b])| *out = (a | b << 4) as u8),
        8 => out.iter_mut().zip(each).for_each(|(out, &n)| *out = n as u8),
        16 => {
            let pairs = out.as_chunks_mut().0.iter_mut().zip(each);
            pairs.for_each(|(out, &n)| *out = (n as u16).to_le_bytes());
        }
        _ => out.copy_from_slice(bytemuck::cast_slice(each)),
    }
}

/// Bits `below..below + BITS` of a record's codes.
fn write_plane<const BITS: usize>(
    order: Order,
    rows: &Rows,
    record: usize,
    below: usize,
    out: &mut [u8],
) {
    let (out, mask) = (&mut out[..BITS * PLANE_BYTES], u8::MAX >> (8 - BITS));
    let codes = |row: &RowBlock| row.codes.as_chunks::<RECORD_COLUMNS>().0[record];
    if order == Order::Quads {
        for (slot, row) in rows.as_flattened().iter().enumerate() {
            let codes = codes(row).map(|code| code >> below & mask);
            let quads: [u32; RECORD_COLUMNS / 4] = bytemuck::cast(codes);
            for (k, run) in out.as_chunks_mut::<4>().0.chunks_exact_mut(TILE_ROWS).enumerate() {
                let fields = (0..8 / BITS).map(|m| quads[k + 2 * BITS * m] << (m * BITS));
                run[slot] = fields.sum::<u32>().to_ne_bytes();
            }
        }
        return;
    }
    const EVEN_PAIRS: u64 = 0x0000_ffff_0000_ffff;
    let (out, vector, masks) =
        (out.as_chunks_mut::<4>().0, BITS.min(4), u64::from_le_bytes([mask; 8]));
    for (g, [upper, lower]) in rows.iter().enumerate() {
        // Each half of a quad's 16 columns has a pair for each of a row's four lanes.
        let quads: [[[u8; 8]; 2]; 8] = bytemuck::cast([codes(upper), codes(lower)]);
        for (i, quads) in quads.chunks(8 / BITS).enumerate() {
            let merged = |half: usize| {
                let fields =
                    quads.iter().map(|quad| u64::from_le_bytes(quad[half]) >> below & masks);
                fields.enumerate().fold(0, |all, (n, field)| all | field << (n * BITS))
            };
            let (first, second) = (merged(0), merged(1));
            let even = first & EVEN_PAIRS | (second & EVEN_PAIRS) << 16;
            let odd = first >> 16 & EVEN_PAIRS | second & !EVEN_PAIRS;
            for (c, word) in [even, odd, even >> 32, odd >> 32].into_iter().enumerate() {
                out[(i / vector * 32 + 4 * g + c) * vector + i % vector] =
                    (word as u32).to_le_bytes();
            }
        }
    }
}

/// Indices come in runs of 16: eight of row `g`, and eight of row `g + 8`. Where a row has 16, its
/// even ones go in one run and its odd ones in the next.
fn write_indices(encoding: Encoding, rows: &Rows, record: usize, out: &mut [u8]) {
    let (each, bits) = (encoding.codes.indices(), encoding.lookup.high_bits());
    let (low, high) = out[..encoding.record_bytes()].split_at_mut(encoding.high_bits_at());
    high.fill(0);
    for (run, low) in low[..encoding.planes_at()].chunks_mut(16).enumerate() {
        let (pair, first) = (&rows[run / (each / 8)], record * each + run % (each / 8));
        for (n, low) in low.iter_mut().enumerate() {
            let [byte, above] = pair[n / 8].indices[first + n % 8 * (each / 8)].to_le_bytes();
            *low = byte;
            if bits > 0 {
                let bit = n / 4 * bits;
                high[2 * bits * run + bit / 8 * 4 + n % 4] |= above << (bit % 8);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As `Plane` in `cuda/formats/codes.cuh` reads it.
    fn check_fragments<const BITS: usize>(below: usize) {
        let code = |row: usize, column: usize| (row * 131 + column * column * 7 + column / 3) as u8;
        let rows: Rows = std::array::from_fn(|g| {
            [g, g + 8].map(|row| RowBlock { codes: std::array::from_fn(|i| code(row, i)), ..EMPTY })
        });
        let (mut plane, vector, mask) =
            (vec![0; BITS * PLANE_BYTES], BITS.min(4), u8::MAX >> (8 - BITS));
        write_plane::<BITS>(Order::Fragments, &rows, 1, below, &mut plane);
        for (lane, quad, byte) in (0..1024).map(|i| (i / 32, i / 4 % 8, i % 4)) {
            let (row, word) = (lane / 4 + quad / 4 * 8, quad * BITS / 8);
            let column = RECORD_COLUMNS + quad % 4 * 16 + lane % 4 * 2 + [0, 1, 8, 9][byte];
            let stored = plane[4 * ((word / vector * 32 + lane) * vector + word % vector) + byte];
            assert_eq!(stored >> (quad * BITS % 8) & mask, code(row, column) >> below & mask);
        }
    }

    #[test]
    fn each_lane_of_a_gpu_finds_its_codes() {
        check_fragments::<1>(4);
        check_fragments::<2>(4);
        check_fragments::<4>(0);
        check_fragments::<8>(0);
    }
}
