//! Some of a stored matrix's rows and columns, which are chosen before it is packed.

use super::load::Bytes;
use super::pack::{EMPTY, RowBlock};
use crate::kernel::abi::encoding::{BLOCK_COLUMNS, Encoding, RECORD_COLUMNS};
use candle_core::Device;
use std::ops::Range;

/// The narrowest group. A packed matrix's columns are moved so many at a time.
pub const STRIP: usize = 16;

/// Ranges of indices, in rising order.
pub type Runs = Vec<Range<usize>>;

pub fn count(runs: &[Range<usize>]) -> usize {
    runs.iter().map(Range::len).sum()
}

/// Where a matrix goes, and how much of it.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub device: &'a Device,
    pub slice: Option<&'a Slice>,
}

impl<'a> From<&'a Device> for Target<'a> {
    fn from(device: &'a Device) -> Self {
        Self { device, slice: None }
    }
}

/// A packed matrix may keep more columns than these: see [`covering`] and [`Slice::with_all_columns`].
#[derive(Clone, Debug)]
pub struct Slice {
    pub name: String,
    /// Of the whole matrix.
    pub shape: [usize; 2],
    pub rows: Runs,
    pub columns: Runs,
}

/// The whole blocks that some columns lie in or around.
pub fn covering(runs: &[Range<usize>], columns: usize) -> Range<usize> {
    let (first, end) =
        (runs.first().map_or(0, |run| run.start), runs.last().map_or(0, |run| run.end));
    first - first % BLOCK_COLUMNS..end.next_multiple_of(BLOCK_COLUMNS).min(columns)
}

impl Slice {
    /// For an act-order matrix, whose groups have scattered columns and so can't be cut.
    pub fn with_all_columns(&self) -> Self {
        Self { columns: std::iter::once(0..self.shape[1]).collect(), ..self.clone() }
    }

    /// Whether its blocks of `size` both ways are blocks of the whole matrix too.
    pub fn keeps_blocks(&self, size: usize) -> bool {
        let whole =
            |run: &Range<usize>| run.start.is_multiple_of(size) && run.end.is_multiple_of(size);
        self.rows.iter().chain(&self.columns).all(whole)
    }

    pub fn each_row(&self) -> impl Iterator<Item = usize> {
        self.rows.iter().cloned().flatten()
    }

    /// Its part of a dense matrix, whose elements have this size.
    pub fn elements<'a>(&self, all: &'a Bytes, size: usize) -> Bytes<'a> {
        let of_row = |row: usize| {
            let at = move |column| (row * self.shape[1] + column) * size;
            self.columns.iter().map(move |run| at(run.start)..at(run.end))
        };
        Bytes::gathered(all, self.each_row().flat_map(of_row))
    }

    /// Its columns if they can keep their scales, and else those that cover them.
    pub fn strips(&self, encoding: Encoding) -> Strips {
        let of = |runs: &[Range<usize>]| Strips {
            encoding,
            firsts: runs.iter().flat_map(|run| run.clone().step_by(STRIP)).collect(),
            columns: count(runs),
        };
        let (exact, columns) = (of(&self.columns), self.shape[1]);
        let at_strips = |run: &Range<usize>| {
            run.start.is_multiple_of(STRIP) && (run.end.is_multiple_of(STRIP) || run.end == columns)
        };
        let has_factors = encoding.scale.factor_bytes() + encoding.offset.factor_bytes() > 0;
        let spans = [encoding.group].into_iter().chain(has_factors.then_some(BLOCK_COLUMNS));
        let stays_together = |span: usize| {
            let in_one = |firsts: &[usize]| firsts.iter().all(|at| at / span == firsts[0] / span);
            exact.firsts.chunks(span / STRIP).all(in_one)
        };
        match self.columns.iter().all(at_strips) && { spans }.all(stays_together) {
            true => exact,
            false => of(&[covering(&self.columns, columns)]),
        }
    }
}

/// The stored columns that a packed slice is made of.
pub struct Strips {
    encoding: Encoding,
    firsts: Vec<usize>,
    pub columns: usize,
}

impl Strips {
    /// Makes one of a row's blocks from the stored ones, which `read` gives.
    pub fn fill(&self, block: usize, out: &mut RowBlock, read: impl Fn(usize, &mut RowBlock)) {
        let (group, indices) = (self.encoding.group, self.encoding.codes.indices());
        let index = |column: usize| column * indices / RECORD_COLUMNS;
        let (mut stored, mut held) = (EMPTY, None);
        let firsts = &self.firsts[block * BLOCK_COLUMNS / STRIP..];
        for (to, first) in (0..BLOCK_COLUMNS).step_by(STRIP).zip(firsts) {
            let (source, from) = (first / BLOCK_COLUMNS, first % BLOCK_COLUMNS);
            if held.replace(source) != Some(source) {
                stored = EMPTY;
                read(source, &mut stored);
            }
            out.codes[to..][..STRIP].copy_from_slice(&stored.codes[from..][..STRIP]);
            out.indices[index(to)..index(to + STRIP)]
                .copy_from_slice(&stored.indices[index(from)..index(from + STRIP)]);
            out.scales[to / group] = stored.scales[from / group];
            out.offsets[to / group] = stored.offsets[from / group];
            out.factors = stored.factors;
        }
    }
}
