//! A packed weight's records as bytes and floats, sixteen rows side by side.
//!
//! Every array over a tile's rows has them in the order 0, 8, 1, 9 and so on: see [`slot`].

use super::Lanes;
use crate::kernel::abi::encoding::{
    BLOCK_RECORDS, CODEBOOKS, Codes, Encoding, Number, PLANE_BYTES, RECORD_COLUMNS, TILE_ROWS,
};
use crate::kernel::cpu::machine::simd::{LINE_BYTES, Quad, Simd, lanes, with_simd};

/// How far ahead of the current record the weight is prefetched.
const PREFETCHED_BYTES: usize = 2048;

/// A byte for each weight of a record, four columns to a row's lane.
pub type Values = [Quad; RECORD_COLUMNS / 4];

#[inline(always)]
pub fn slot(row: usize) -> usize {
    row % 8 * 2 + row % TILE_ROWS / 8
}

/// Puts sums that were made slot by slot in the order of their rows.
#[inline(always)]
pub fn in_row_order(sums: &mut [Lanes]) {
    for sums in sums {
        *sums = lanes(|row| sums[slot(row)]);
    }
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

    #[inline(always)]
    pub fn skip(&self, tiles: usize) -> Self {
        Self { bytes: &self.bytes[tiles * self.tile_bytes..], ..*self }
    }
}

/// A weight is `scale * (value - zero) + offset`, with those of its group within the record.
#[repr(align(64))]
pub struct Record {
    /// Signed bytes plus the `bias` that they were read with, or E4M3.
    pub values: Values,
    pub scales: [Lanes; 4],
    pub zeros: [Lanes; 4],
    pub offsets: [Lanes; 4],
    factors: [Lanes; 2],
}

impl Record {
    #[inline(always)]
    pub fn new() -> Self {
        let zeros = [[0.; _]; _];
        // Adding -0 changes nothing, not even the sign of a zero.
        let offsets = [[-0.; _]; _];
        Self { values: [[0; _]; _], scales: zeros, zeros, offsets, factors: [[0.; _]; _] }
    }

    /// Reads record `index` of a tile. Those of a block must be read in order.
    #[inline(always)]
    pub fn read(&mut self, simd: impl Simd, tile: &Tile, index: usize, bias: u8) {
        let codes = self.read_numbers(simd, (tile, tile.encoding), index);
        read_values(simd, tile.encoding, bias, codes, &mut self.values);
    }

    /// The same, for an `encoding` that is a constant and has no codebook. The record then stays in registers.
    #[inline(always)]
    pub fn read_as(
        &mut self,
        simd: impl Simd,
        (tile, encoding): (&Tile, Encoding),
        index: usize,
        bias: u8,
    ) {
        let runs = self.read_numbers(simd, (tile, encoding), index).as_chunks().0;
        let [low, high] = encoding.codes.planes();
        let table = match encoding.codes {
            Codes::Binary => Some(lanes(|sign| bias.wrapping_add_signed(1 - 2 * sign as i8))),
            Codes::Table => Some(lanes(|i| bias.wrapping_add_signed(encoding.lookup.table()[i]))),
            _ => None,
        };
        let shift = [u32::from_ne_bytes([bias.wrapping_sub(center(encoding)); 4]); _];
        // The compiler leaves a loop rolled for AVX2, and then no shift is a constant.
        macro_rules! unrolled {
            ($($quad:literal)+) => {$(
                let mut codes = plane_quad(simd, runs, low, $quad);
                if high > 0 {
                    let above = plane_quad(simd, &runs[2 * low..], high, $quad);
                    codes = simd.add_bytes(codes, simd.shift_left(above, low as u32));
                }
                self.values[$quad] = match table {
                    Some(table) => simd.look_up(table, codes),
                    None => simd.add_bytes(codes, shift),
                };
            )+};
        }
        unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }

    /// Returns the record's codes.
    #[inline(always)]
    fn read_numbers<'a>(
        &mut self,
        simd: impl Simd,
        (tile, encoding): (&Tile<'a>, Encoding),
        index: usize,
    ) -> &'a [u8] {
        let (block, record) =
            (&tile.bytes[index / BLOCK_RECORDS * tile.block_bytes..], index % BLOCK_RECORDS);
        let codes = &block[tile.codes_at[record]..][..encoding.record_bytes()];
        // One more line covers the scales.
        for line in 0..=codes.len() / LINE_BYTES {
            simd.prefetch(&codes[0], PREFETCHED_BYTES + line * LINE_BYTES);
        }
        let Encoding { scale, offset, .. } = encoding;
        if record == 0 && scale.factor_bytes() > 0 {
            let stored = numbers(simd, Number::F16, block, &self.factors[0]);
            self.factors[0] = lanes(|i| stored[i] * encoding.lookup.unit());
        }
        if record == 0 && offset.factor_bytes() > 0 {
            self.factors[1] =
                numbers(simd, Number::F16, &block[Number::F16.bytes()..], &self.factors[1]);
        }
        let (groups, center) = (encoding.groups_together(), center(encoding));
        let (scales, offsets) = block[tile.scales_at[record]..].split_at(groups * scale.bytes());
        for k in 0..groups {
            self.scales[k] = numbers(simd, scale, &scales[k * scale.bytes()..], &self.factors[0]);
            let offsets = &offsets[k * offset.bytes()..];
            match offset {
                Number::None => {}
                Number::Zero => {
                    self.zeros[k] = lanes(|i| f32::from(offsets[i]) - f32::from(center))
                }
                _ => self.offsets[k] = numbers(simd, offset, offsets, &self.factors[1]),
            }
        }
        codes
    }

    /// Gives `visit` each column, with just the values that the format defines, and that column's `own`.
    #[inline(always)]
    pub fn each_column<T>(
        &self,
        simd: impl Simd,
        encoding: Encoding,
        own: impl IntoIterator<Item = T>,
        mut visit: impl FnMut(Lanes, T),
    ) {
        let (group, mut own) = (encoding.group.min(RECORD_COLUMNS), own.into_iter());
        for (k, quads) in self.values.chunks(group / 4).enumerate() {
            let (scale, zero, offset) = (self.scales[k], self.zeros[k], self.offsets[k]);
            for &quad in quads {
                for (which, own) in (0..4).zip(&mut own) {
                    let wide = match encoding.codes {
                        Codes::Fp8 => widen_fp8(quad, which),
                        _ => simd.widen_byte(quad, which),
                    };
                    // With an offset the product is exact, so it doesn't matter whether it is rounded.
                    visit(simd.mul_add(scale, lanes(|i| wide[i] - zero[i]), offset), own);
                }
            }
        }
    }

    #[inline(always)]
    pub fn weights(&self, simd: impl Simd, encoding: Encoding, out: &mut [Lanes; RECORD_COLUMNS]) {
        self.each_column(simd, encoding, out, |weights, out| *out = weights);
    }

    /// Writes these rows of the weight, which all lie in `tile`.
    pub fn unpack_rows(tile: Tile, rows: &[usize], out: &mut [f32]) {
        let (mut record, mut weights) = (Self::new(), [[0.; _]; _]);
        let columns = out.len() / rows.len();
        with_simd!(|simd| for index in 0..tile.records {
            record.read(simd, &tile, index, 0);
            record.weights(simd, tile.encoding, &mut weights);
            for (&row, out) in rows.iter().zip(out.chunks_mut(columns)) {
                let out = out[index * RECORD_COLUMNS..].iter_mut();
                out.zip(&weights).for_each(|(out, column)| *out = column[slot(row)]);
            }
        });
    }
}

/// The bias that leaves no value negative, and the bits that the largest then has.
#[inline(always)]
pub fn unsigned_form(encoding: Encoding) -> (u8, usize) {
    let table = encoding.lookup.table();
    match encoding.codes {
        Codes::Binary => (1, 2),
        Codes::Table => {
            let lowest = table.into_iter().min().unwrap_or(0).unsigned_abs();
            (lowest, (2 * usize::from(lowest)).ilog2() as usize + 1)
        }
        Codes::Grid1 => (GRID1_CENTER, 5),
        Codes::Grid2 | Codes::Grid3 => (64, 7),
        codes => (center(encoding), codes.planes().iter().sum()),
    }
}

/// What is taken from an entry of the one-bit codebook, once its shift is added.
const GRID1_CENTER: u8 = 9;

/// What is taken from an integer code so that it fits a signed byte.
#[inline(always)]
fn center(encoding: Encoding) -> u8 {
    if encoding.codes == Codes::Int8 { 128 } else { encoding.zero }
}

#[inline(always)]
pub fn widen_fp8(quad: Quad, which: usize) -> Lanes {
    lanes(|i| {
        let code = quad[i] >> (8 * which);
        let size = (code & 0x7f) as i32;
        let bits = if size < 8 {
            (size as f32 / 512.).to_bits()
        } else {
            (size as u32 + (120 << 3)) << 20
        };
        f32::from_bits(bits | (code & 0x80) << 24)
    })
}

#[inline(always)]
fn numbers(simd: impl Simd, number: Number, bytes: &[u8], factors: &Lanes) -> Lanes {
    let halves = || bytes[..2 * TILE_ROWS].as_chunks::<2>().0;
    let nibbles = || -> [u8; TILE_ROWS] {
        let pairs: [u16; 8] = lanes(|i| u16::from(bytes[..8][i]));
        bytemuck::cast(pairs.map(|both| (both | both << 4) & 0x0f0f))
    };
    match number {
        Number::F16 => simd.widen_f16(bytemuck::pod_read_unaligned(&bytes[..2 * TILE_ROWS])),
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

/// One quad of a plane of so many bits.
#[inline(always)]
fn plane_quad(simd: impl Simd, runs: &[[u8; LINE_BYTES]], bits: usize, quad: usize) -> Quad {
    simd.fields(
        bytemuck::cast(runs[quad % (2 * bits)]),
        (quad / (2 * bits) * bits) as u32,
        bits as u32,
    )
}

/// Sets each of `out` to `value(its field of BITS bits, what it was)`.
#[inline(always)]
fn plane<const BITS: usize>(bytes: &[u8], out: &mut Values, value: impl Fn(u8, u8) -> u8) {
    let bytes = &bytes[..BITS * PLANE_BYTES];
    for place in 0..8 / BITS {
        let out =
            &mut bytemuck::cast_slice_mut::<Quad, u8>(out)[place * bytes.len()..][..bytes.len()];
        for (out, byte) in out.iter_mut().zip(bytes) {
            *out = value(byte >> (place * BITS) & u8::MAX >> (8 - BITS), *out);
        }
    }
}

#[inline(always)]
fn read_values(simd: impl Simd, encoding: Encoding, bias: u8, bytes: &[u8], out: &mut Values) {
    let shift =
        if encoding.codes == Codes::Table { 0 } else { bias.wrapping_sub(center(encoding)) };
    let whole = |code: u8, _| code.wrapping_add(shift);
    let above = |bits: u8| move |high: u8, low: u8| low.wrapping_add(high << bits);
    match encoding.codes.planes() {
        _ if encoding.codes.indices() > 0 => read_grid(encoding, bytes, out),
        [1, _] => plane::<1>(bytes, out, |sign, _| bias.wrapping_add(1).wrapping_sub(2 * sign)),
        [2, _] => plane::<2>(bytes, out, whole),
        [4, _] => plane::<4>(bytes, out, whole),
        _ => plane::<8>(bytes, out, whole),
    }
    match encoding.codes {
        Codes::Int3 => plane::<1>(&bytes[2 * PLANE_BYTES..], out, above(2)),
        Codes::Int5 => plane::<1>(&bytes[4 * PLANE_BYTES..], out, above(4)),
        Codes::Int6 => plane::<2>(&bytes[4 * PLANE_BYTES..], out, above(4)),
        Codes::Table => {
            let table = encoding.lookup.table();
            let table = lanes(|i| bias.wrapping_add_signed(table[i]));
            for quad in out {
                *quad = simd.look_up(table, *quad);
            }
        }
        Codes::Grid1 => {
            for value in bytemuck::cast_slice_mut::<Quad, u8>(out) {
                *value = value.wrapping_add(bias).wrapping_sub(GRID1_CENTER);
            }
        }
        Codes::Grid2 | Codes::Grid3 => {
            let signed =
                |sign: u8, size: u8| (size ^ sign.wrapping_neg()).wrapping_add(sign + bias);
            plane::<1>(&bytes[encoding.planes_at()..], out, signed);
        }
        _ => {}
    }
}

/// Looks up a record's entries. `nn/weight/pack/mod.rs` has the order of their indices.
#[inline(always)]
fn read_grid(encoding: Encoding, bytes: &[u8], out: &mut Values) {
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
    let entry = |index: usize| u64::from_le_bytes(book.as_chunks().0[index]);
    let half = |index: usize| u64::from(u32::from_le_bytes(book.as_chunks().0[index]));
    for g in 0..TILE_ROWS / 2 {
        // Each eight columns' bytes of row `g`, and then of row `g + 8`.
        let pair: [u64; 16] = match encoding.codes {
            Codes::Grid1 => {
                let indices = indices(g);
                lanes(|n| {
                    entry(indices[n] & 2047) + (indices[n] >> 11) as u64 * 0x0202_0202_0202_0202
                })
            }
            Codes::Grid2 => {
                let indices = indices(g);
                lanes(|n| entry(indices[n]))
            }
            _ => {
                let (even, odd) = (indices(2 * g), indices(2 * g + 1));
                lanes(|n| half(even[n]) | half(odd[n]) << 32)
            }
        };
        for (n, eight) in pair.into_iter().enumerate() {
            let (first, slot) = (n % 8 * 2, 2 * g + n / 8);
            (out[first][slot], out[first + 1][slot]) = (eight as u32, (eight >> 32) as u32);
        }
    }
}
