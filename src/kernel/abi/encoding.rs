//! What a packed weight means, and where its parts lie.
//!
//! A weight is `scale * (value(code) - zero) + offset`, where the scale, the zero and the offset
//! belong to a *group* of neighbouring columns. Every published format is repacked into this exactly.
//!
//! In memory a matrix is a list of *tiles* of 16 rows, and a tile a list of *blocks* of 256 columns.
//! A block opens with its factors, if its scales are integers. Then come up to four *records* with
//! the codes of 64 columns each. In front of a record are the scales, and then the offsets, of the
//! groups that begin in it. All of these numbers come in pairs, for rows `g` and `g + 8`: eight pairs
//! for a group.
//!
//! Codes are cut into *planes* of 1, 2, 4 or 8 bits. `nn/weight/pack/mod.rs` has the order within a plane.

use super::linear::{self, BlockLayout};

pub const TILE_ROWS: usize = linear::TILE_ROWS as usize;
pub const RECORD_COLUMNS: usize = linear::RECORD_COLUMNS as usize;
pub const BLOCK_COLUMNS: usize = linear::BLOCK_COLUMNS as usize;
pub const BLOCK_RECORDS: usize = BLOCK_COLUMNS / RECORD_COLUMNS;
/// The bytes that a record has for each bit of a code.
pub const PLANE_BYTES: usize = TILE_ROWS * RECORD_COLUMNS / 8;

/// The IQ types' codebooks, a byte for each weight. They are ggml's (MIT, © The ggml authors).
pub static CODEBOOKS: &[u8] = include_bytes!("codebooks.bin");

/// How a code becomes a value. Kernels are compiled for each; all else is read at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    /// 0 is 1, and 1 is -1.
    Binary,
    /// As `Int2`, in wide groups with a zero of 1.
    Ternary,
    Int2,
    Int3,
    Int4,
    Int5,
    Int6,
    Int8,
    /// E4M3.
    Fp8,
    /// Four bits choose from a table.
    Table,
    /// An index chooses eight values from a codebook, and one more bit moves them all up or down.
    Grid1,
    /// An index chooses eight magnitudes, and each has a sign.
    Grid2,
    /// The same with four.
    Grid3,
}

impl Codes {
    pub const ALL: [Self; 13] = {
        use Codes::*;
        [Binary, Ternary, Int2, Int3, Int4, Int5, Int6, Int8, Fp8, Table, Grid1, Grid2, Grid3]
    };

    /// The bits of the low plane and of the high one. A grid's plane has its signs.
    pub const fn planes(self) -> [usize; 2] {
        match self {
            Self::Grid1 => [0, 0],
            Self::Binary | Self::Grid2 | Self::Grid3 => [1, 0],
            Self::Ternary | Self::Int2 => [2, 0],
            Self::Int3 => [2, 1],
            Self::Int4 | Self::Table => [4, 0],
            Self::Int5 => [4, 1],
            Self::Int6 => [4, 2],
            Self::Int8 | Self::Fp8 => [8, 0],
        }
    }

    /// Indices into a codebook for one row of a record.
    pub const fn indices(self) -> usize {
        match self {
            Self::Grid1 | Self::Grid2 => RECORD_COLUMNS / 8,
            Self::Grid3 => RECORD_COLUMNS / 4,
            _ => 0,
        }
    }
}

/// The table or codebook that codes choose from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    None,
    NonLinear,
    E2m1,
    Iq1,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

impl Lookup {
    /// The first eight are never positive, and the others never negative.
    pub const fn table(self) -> [i8; 16] {
        match self {
            Self::NonLinear => {
                [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
            }
            // Doubled, and with the sign bit turned over.
            Self::E2m1 => [0, -1, -2, -3, -4, -6, -8, -12, 0, 1, 2, 3, 4, 6, 8, 12],
            _ => [0; 16],
        }
    }

    /// Its place in [`CODEBOOKS`]. `Iq1` holds 8 (value + 1).
    pub const fn codebook(self) -> std::ops::Range<usize> {
        let (start, end) = match self {
            Self::Iq2Xxs => (0, 2),
            Self::Iq2Xs => (2, 6),
            Self::Iq2S => (6, 14),
            Self::Iq3Xxs => (14, 15),
            Self::Iq3S => (15, 17),
            Self::Iq1 => (17, 33),
            _ => (0, 0),
        };
        start << 10..end << 10
    }

    /// The bits that are stored above an index's low byte.
    pub const fn high_bits(self) -> usize {
        match self {
            Self::Iq1 => 4,
            Self::Iq2Xs | Self::Iq2S | Self::Iq3S => 2,
            _ => 0,
        }
    }

    /// What every scale is multiplied by, so that the entries can be whole numbers.
    pub const fn unit(self) -> f32 {
        match self {
            Self::Iq1 | Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 0.125,
            Self::Iq3Xxs => 0.25,
            _ => 1.,
        }
    }
}

/// How a group's scale or offset is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    None,
    F16,
    Bf16,
    F32,
    /// A byte `e` for 2^(e - 128).
    Power,
    /// In an offset's place: a byte that is the group's zero.
    Zero,
    /// This and the next two are multiplied by an f16 factor of the block.
    I8,
    U4,
    /// Four bits `n` for 2n + 1.
    Odd,
}

impl Number {
    pub const ALL: [Self; 9] = {
        use Number::*;
        [None, F16, Bf16, F32, Power, Zero, I8, U4, Odd]
    };

    pub const fn bits(self) -> usize {
        match self {
            Self::None => 0,
            Self::U4 | Self::Odd => 4,
            Self::Power | Self::Zero | Self::I8 => 8,
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
        }
    }

    /// For one group of a tile.
    pub const fn bytes(self) -> usize {
        TILE_ROWS * self.bits() / 8
    }

    pub const fn factor_bytes(self) -> usize {
        if matches!(self, Self::I8 | Self::U4 | Self::Odd) { Self::F16.bytes() } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    pub codes: Codes,
    pub lookup: Lookup,
    /// 16, 32, 64 or 128 columns, and no fewer than the codes' `GROUP` in `formats/codes.cuh`.
    pub group: usize,
    pub scale: Number,
    /// Only for `Int2`, `Int4`, `Int5` and `Int8`. Other codes' zero is half their range.
    pub offset: Number,
    pub zero: u8,
}

impl Encoding {
    pub const fn new(codes: Codes, group: usize, scale: Number) -> Self {
        let zero = match (codes, codes.planes()) {
            (Codes::Ternary, _) => 1,
            (Codes::Binary | Codes::Fp8 | Codes::Table, _) => 0,
            (_, [low, high]) if codes.indices() == 0 => 1 << (low + high - 1),
            _ => 0,
        };
        Self { codes, lookup: Lookup::None, group, scale, offset: Number::None, zero }
    }

    pub const fn with_offset(self, offset: Number) -> Self {
        Self { offset, zero: 0, ..self }
    }

    pub const fn with_lookup(self, lookup: Lookup) -> Self {
        Self { lookup, ..self }
    }

    /// A record has its indices' low bytes, its planes, and then its indices' high bits.
    pub const fn planes_at(self) -> usize {
        TILE_ROWS * self.codes.indices()
    }

    pub const fn high_bits_at(self) -> usize {
        let [low, high] = self.codes.planes();
        self.planes_at() + PLANE_BYTES * (low + high)
    }

    pub const fn record_bytes(self) -> usize {
        self.high_bits_at() + self.planes_at() * self.lookup.high_bits() / 8
    }

    /// Groups that lie together in front of a record.
    pub const fn groups_together(self) -> usize {
        RECORD_COLUMNS.div_ceil(self.group)
    }

    /// From those groups' scales to their offsets.
    pub const fn offsets_after(self) -> usize {
        self.groups_together() * self.scale.bytes()
    }

    /// The bytes of a block's first `records` records, with all that they need.
    const fn bytes_through(self, records: usize) -> usize {
        let groups = (records * RECORD_COLUMNS).div_ceil(self.group);
        self.scale.factor_bytes()
            + self.offset.factor_bytes()
            + groups * (self.scale.bytes() + self.offset.bytes())
            + records * self.record_bytes()
    }

    pub const fn block_bytes(self) -> usize {
        self.bytes_through(BLOCK_RECORDS)
    }

    pub const fn codes_at(self, record: usize) -> usize {
        self.bytes_through(record + 1) - self.record_bytes()
    }

    pub const fn scales_at(self, record: usize) -> usize {
        self.bytes_through(record - record % self.group.div_ceil(RECORD_COLUMNS))
    }

    /// A multiple of 16.
    pub const fn tile_bytes(self, columns: usize) -> usize {
        let records = (columns % BLOCK_COLUMNS).div_ceil(RECORD_COLUMNS);
        let rest = if records > 0 { self.bytes_through(records) } else { 0 };
        columns / BLOCK_COLUMNS * self.block_bytes() + rest
    }

    /// All of this for a kernel.
    pub fn layout(self) -> BlockLayout {
        let sizes = self.lookup.table().map(i8::unsigned_abs);
        let steps = |number: Number| {
            std::array::from_fn(|run| (16 * run / self.group * number.bytes()) as u32)
        };
        BlockLayout {
            bytes: self.block_bytes() as u32,
            codes_at: std::array::from_fn(|record| self.codes_at(record) as u32),
            scales_at: std::array::from_fn(|record| self.scales_at(record) as u32),
            offsets_after: self.offsets_after() as u32,
            scale_steps: steps(self.scale),
            offset_steps: steps(self.offset),
            pair_bytes: [self.scale, self.offset].map(|number| number.bits() as u32 / 4),
            scale: self.scale as u32,
            offset: self.offset as u32,
            unit: self.lookup.unit(),
            table: std::array::from_fn(|i| u32::from_le_bytes(sizes.as_chunks().0[i])),
            codebook_at: self.lookup.codebook().start as u32,
            codebook_bytes: self.lookup.codebook().len() as u32,
            high_bits: self.lookup.high_bits() as u32,
        }
    }
}
