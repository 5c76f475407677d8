//! A packed weight's records as bytes and floats, sixteen rows side by side.
//!
//! Every array over a tile's rows has them in the order 0, 8, 1, 9 and so on: see [`slot`].

use super::Lanes;
use crate::kernel::abi::encoding::{
    BLOCK_RECORDS, CODEBOOKS, Codes, Encoding, Number, PLANE_BYTES, RECORD_COLUMNS, TILE_ROWS,
};
use crate::kernel::cpu::math::widen_f16;
use crate::kernel::cpu::simd::{Simd, lanes, with_simd};

/// How far ahead of the current record the weight is prefetched.
const PREFETCHED_BYTES: usize = 2048;

type Bytes = [[u8; TILE_ROWS]; RECORD_COLUMNS];

#[inline(always)]
pub fn slot(row: usize) -> usize {
    row % 8 * 2 + row % TILE_ROWS / 8
}

#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub encoding: Encoding,
    bytes: &'a [u8],
    pub records: usize,
    tile_bytes: usize,
    block_bytes: usize,
    codes_at: [usize; BLOCK_RECORDS],
    scales_at: [usize; BLOCK_RECORDS],
}

impl<'a> Tile<'a> {
    pub fn first(encoding: Encoding, matrix: &'a [u8], columns: usize) -> Self {
        Self {
            encoding,
            bytes: matrix,
            tile_bytes: encoding.tile_bytes(columns),
            records: columns.div_ceil(RECORD_COLUMNS),
            block_bytes: encoding.block_bytes(),
            codes_at: lanes(|record| encoding.codes_at(record)),
            scales_at: lanes(|record| encoding.scales_at(record)),
        }
    }

    pub fn skip(&self, tiles: usize) -> Self {
        Self { bytes: &self.bytes[tiles * self.tile_bytes..], ..*self }
    }
}

/// A weight is `scale * (value - zero) + offset`, with those of its group within the record.
#[repr(align(64))]
pub struct Record {
    /// Signed bytes, or E4M3.
    pub values: Bytes,
    pub scales: [Lanes; 4],
    pub zeros: [Lanes; 4],
    pub offsets: [Lanes; 4],
    factors: [Lanes; 2],
}

impl Record {
    pub fn new() -> Self {
        let zeros = [[0.; _]; _];
        // Adding -0 changes nothing, not even the sign of a zero.
        let offsets = [[-0.; _]; _];
        Self { values: [[0; _]; _], scales: zeros, zeros, offsets, factors: [[0.; _]; _] }
    }

    /// Reads record `index` of a tile. They must be read in order.
    #[inline(always)]
    pub fn read(&mut self, simd: Simd, tile: &Tile, index: usize) {
        let (encoding, record) = (tile.encoding, index % BLOCK_RECORDS);
        let block = &tile.bytes[index / BLOCK_RECORDS * tile.block_bytes..];
        simd.prefetch(
            &block[tile.codes_at[record]],
            PREFETCHED_BYTES,
            tile.block_bytes / BLOCK_RECORDS,
        );
        let Encoding { scale, offset, .. } = encoding;
        if record == 0 && scale.factor_bytes() > 0 {
            let stored = numbers(Number::F16, block, &self.factors[0]);
            self.factors[0] = lanes(|i| stored[i] * encoding.lookup.unit());
        }
        if record == 0 && offset.factor_bytes() > 0 {
            self.factors[1] = numbers(Number::F16, &block[Number::F16.bytes()..], &self.factors[1]);
        }
        let (groups, center) = (encoding.groups_together(), center(encoding));
        let (scales, offsets) = block[tile.scales_at[record]..].split_at(groups * scale.bytes());
        for k in 0..groups {
            self.scales[k] = numbers(scale, &scales[k * scale.bytes()..], &self.factors[0]);
            let offsets = &offsets[k * offset.bytes()..];
            match offset {
                Number::None => {}
                Number::Zero => {
                    self.zeros[k] = lanes(|i| f32::from(offsets[i]) - f32::from(center))
                }
                _ => self.offsets[k] = numbers(offset, offsets, &self.factors[1]),
            }
        }
        read_values(simd, encoding, center, &block[tile.codes_at[record]..], &mut self.values);
    }

    /// Gives `visit` each column, with just the values that the format defines, and that column's `own`.
    #[inline(always)]
    pub fn each_column<T>(
        &self,
        simd: Simd,
        encoding: Encoding,
        own: impl IntoIterator<Item = T>,
        mut visit: impl FnMut(Lanes, T),
    ) {
        let (group, mut own) = (encoding.group.min(RECORD_COLUMNS), own.into_iter());
        for (k, values) in self.values.chunks(group).enumerate() {
            let (scale, zero, offset) = (self.scales[k], self.zeros[k], self.offsets[k]);
            for (&values, own) in values.iter().zip(&mut own) {
                let wide = if encoding.codes == Codes::Fp8 {
                    widen_fp8(values)
                } else {
                    simd.widen_bytes(values)
                };
                // With an offset the product is exact, so it doesn't matter whether it is rounded.
                visit(simd.mul_add(scale, lanes(|i| wide[i] - zero[i]), offset), own);
            }
        }
    }

    #[inline(always)]
    pub fn weights(&self, simd: Simd, encoding: Encoding, out: &mut [Lanes; RECORD_COLUMNS]) {
        self.each_column(simd, encoding, out, |weights, out| *out = weights);
    }

    /// Writes these rows of the weight, which all lie in `tile`.
    pub fn unpack_rows(tile: Tile, rows: &[usize], out: &mut [f32]) {
        let (mut record, mut weights) = (Self::new(), [[0.; _]; _]);
        let columns = out.len() / rows.len();
        with_simd(
            #[inline(always)]
            |simd| {
                for index in 0..tile.records {
                    record.read(simd, &tile, index);
                    record.weights(simd, tile.encoding, &mut weights);
                    for (&row, out) in rows.iter().zip(out.chunks_mut(columns)) {
                        let out = out[index * RECORD_COLUMNS..].iter_mut();
                        out.zip(&weights).for_each(|(out, column)| *out = column[slot(row)]);
                    }
                }
            },
        );
    }
}

/// What is taken from an integer code so that it fits a signed byte.
#[inline(always)]
fn center(encoding: Encoding) -> u8 {
    if encoding.codes == Codes::Int8 { 128 } else { encoding.zero }
}

#[inline(always)]
pub fn widen_fp8(codes: [u8; TILE_ROWS]) -> Lanes {
    lanes(|i| {
        let size = i32::from(codes[i] & 0x7f);
        let bits = if size < 8 {
            (size as f32 / 512.).to_bits()
        } else {
            (size as u32 + (120 << 3)) << 20
        };
        f32::from_bits(bits | u32::from(codes[i] & 0x80) << 24)
    })
}

#[inline(always)]
fn numbers(number: Number, bytes: &[u8], factors: &Lanes) -> Lanes {
    let halves = || bytes[..2 * TILE_ROWS].as_chunks::<2>().0;
    let nibbles = || -> [u8; TILE_ROWS] {
        let pairs: [u16; 8] = lanes(|i| u16::from(bytes[..8][i]));
        bytemuck::cast(pairs.map(|both| (both | both << 4) & 0x0f0f))
    };
    match number {
        Number::F16 => lanes(|i| widen_f16(u16::from_le_bytes(halves()[i]))),
        Number::Bf16 => lanes(|i| f32::from_bits(u32::from(u16::from_le_bytes(halves()[i])) << 16)),
        Number::F32 => bytemuck::pod_read_unaligned(&bytes[..4 * TILE_ROWS]),
        Number::Power => lanes(|i| match u32::from(bytes[..TILE_ROWS][i]) {
            small @ ..2 => f32::from_bits(0x20_0000 << small),
            exponent => f32::from_bits((exponent - 1) << 23),
        }),
        Number::I8 => lanes(|i| factors[i] * f32::from(bytes[..TILE_ROWS][i] as i8)),
        Number::U4 => lanes(|i| factors[i] * f32::from(nibbles()[i])),
        Number::Odd => lanes(|i| factors[i] * f32::from(2 * nibbles()[i] + 1)),
        Number::None | Number::Zero => [0.; _],
    }
}

/// Sets each of `out` to `value(its field of BITS bits, what it was)`.
#[inline(always)]
fn plane<const BITS: usize>(bytes: &[u8], out: &mut Bytes, value: impl Fn(u8, u8) -> u8) {
    let bytes = &bytes[..BITS * PLANE_BYTES];
    for place in 0..8 / BITS {
        let out = &mut out.as_flattened_mut()[place * bytes.len()..][..bytes.len()];
        for (out, byte) in out.iter_mut().zip(bytes) {
            *out = value(byte >> (place * BITS) & u8::MAX >> (8 - BITS), *out);
        }
    }
}

#[inline(always)]
fn read_values(simd: Simd, encoding: Encoding, center: u8, bytes: &[u8], out: &mut Bytes) {
    let whole = |code: u8, _| code.wrapping_sub(center);
    let above = |bits: u8| move |high: u8, low: u8| low.wrapping_add(high << bits);
    match encoding.codes.planes() {
        _ if encoding.codes.indices() > 0 => read_grid(encoding, bytes, out),
        [1, _] => plane::<1>(bytes, out, |sign, _| 1u8.wrapping_sub(2 * sign)),
        [2, _] => plane::<2>(bytes, out, whole),
        [4, _] => plane::<4>(bytes, out, whole),
        _ => plane::<8>(bytes, out, whole),
    }
    match encoding.codes {
        Codes::Int3 => plane::<1>(&bytes[2 * PLANE_BYTES..], out, above(2)),
        Codes::Int5 => plane::<1>(&bytes[4 * PLANE_BYTES..], out, above(4)),
        Codes::Int6 => plane::<2>(&bytes[4 * PLANE_BYTES..], out, above(4)),
        Codes::Table => {
            simd.look_up(bytemuck::cast(encoding.lookup.table()), out.as_flattened_mut())
        }
        Codes::Grid2 | Codes::Grid3 => {
            let signed = |sign: u8, size: u8| (size ^ sign.wrapping_neg()).wrapping_add(sign);
            plane::<1>(&bytes[encoding.planes_at()..], out, signed);
        }
        _ => {}
    }
}

/// Looks up a record's entries. `nn/weight/pack.rs` has the order of their indices.
#[inline(always)]
fn read_grid(encoding: Encoding, bytes: &[u8], out: &mut Bytes) {
    let (book, bits) = (&CODEBOOKS[encoding.lookup.codebook()], encoding.lookup.high_bits());
    let high = &bytes[encoding.high_bits_at()..];
    let indices = |run: usize| -> [usize; 16] {
        let above = bytemuck::cast::<[u32; 4], [u8; 16]>(lanes(|word| match bits {
            0 => 0,
            2 => u32::from_le_bytes(high.as_chunks().0[run]) >> (2 * word) & 0x0303_0303,
            _ => {
                u32::from_le_bytes(high.as_chunks().0[2 * run + word / 2]) >> (word % 2 * 4)
                    & 0x0f0f_0f0f
            }
        }));
        let low = bytes.as_chunks::<16>().0[run];
        lanes(|n| usize::from(low[n]) | usize::from(above[n]) << 8)
    };
    // For each row, each eight columns' bytes.
    let mut rows = [[0u64; 8]; TILE_ROWS];
    for (g, pair) in rows.as_flattened_mut().as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let entry = |index: usize| u64::from_le_bytes(book.as_chunks().0[index]);
        let half = |index: usize| u64::from(u32::from_le_bytes(book.as_chunks().0[index]));
        *pair = match encoding.codes {
            Codes::Grid1 => indices(g)
                .map(|index| entry(index & 2047) + (index >> 11) as u64 * 0x0202_0202_0202_0202),
            Codes::Grid2 => indices(g).map(entry),
            _ => {
                let (even, odd) = (indices(2 * g), indices(2 * g + 1));
                lanes(|n| half(even[n]) | half(odd[n]) << 32)
            }
        };
    }
    // Transposes each square of eight by eight bytes, by swapping ever smaller corners.
    for (step, mask) in [(4, 0xffff_ffff), (2, 0xffff_0000_ffff), (1, 0xff_00ff_00ff_00ff)] {
        for (upper, lower) in rows.chunks_exact_mut(2 * step).map(|rows| rows.split_at_mut(step)) {
            for (a, b) in upper.as_flattened_mut().iter_mut().zip(lower.as_flattened_mut()) {
                let differing = (*a >> (8 * step) ^ *b) & mask;
                (*a, *b) = (*a ^ differing << (8 * step), *b ^ differing);
            }
        }
    }
    let raise = if encoding.codes == Codes::Grid1 { 9 } else { 0 };
    for (column, out) in out.iter_mut().enumerate() {
        let both = [rows[column % 8][column / 8], rows[8 + column % 8][column / 8]];
        *out = bytemuck::cast::<_, [u8; TILE_ROWS]>(both).map(|byte| byte.wrapping_sub(raise));
    }
}
