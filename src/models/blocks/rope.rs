//! A model's RoPE, whose frequencies may depend on how long a sequence is.

use crate::engine::Rescaling;
use crate::kernel::call::qkv;
use crate::{RmsNorm, RopeConfig, RopeTable, Step, ops};
use candle_core::{Device, Result, Tensor};

#[derive(Clone, Debug, PartialEq)]
pub struct RopeSettings {
    /// For short sequences, or for all.
    pub base: RopeConfig,
    /// What holds for a sequence of more than this many tokens.
    pub beyond: Option<(usize, Beyond)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Beyond {
    /// LongRoPE's second set of frequencies.
    Long(RopeConfig),
    /// Dynamic NTK scaling: theta grows with the length.
    Dynamic { theta: f64, factor: f64 },
}

impl From<RopeConfig> for RopeSettings {
    fn from(base: RopeConfig) -> Self {
        Self { base, beyond: None }
    }
}

impl RopeSettings {
    pub fn dim(&self) -> usize {
        self.base.dim
    }

    pub fn rescaling(&self) -> Option<Rescaling> {
        let (past, beyond) = self.beyond.as_ref()?;
        Some(Rescaling { past: *past, once: matches!(beyond, Beyond::Long(_)) })
    }

    fn for_length(&self, len: usize) -> RopeConfig {
        match self.beyond.as_ref().filter(|(past, _)| len > *past) {
            None => self.base.clone(),
            Some((_, Beyond::Long(long))) => long.clone(),
            Some(&(past, Beyond::Dynamic { theta, factor })) => {
                let (dim, stretch) =
                    (self.dim() as f64, factor * len as f64 / past as f64 - (factor - 1.));
                RopeConfig::new(self.dim(), theta * stretch.powf(dim / (dim - 2.)))
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Rope {
    settings: RopeSettings,
    table: RopeTable,
    /// The same angles, for the steps in which an image's tokens have a position on each of three axes.
    with_axes: Option<RopeTable>,
}

/// The angles for one step.
pub enum Rotation<'a> {
    ByPosition(&'a RopeTable),
    /// A table, and each token's row in it, or its row on each of the table's axes.
    ByToken(RopeTable, Tensor),
}

impl Rotation<'_> {
    /// The table, and each token's row of it.
    pub fn rows<'a>(&'a self, step: &'a Step) -> qkv::Rotation<'a> {
        match self {
            Self::ByPosition(table) => qkv::Rotation { table, positions: step.positions() },
            Self::ByToken(table, positions) => qkv::Rotation { table, positions },
        }
    }

    /// Normalises the heads if there are norms, and rotates them.
    pub fn apply(
        &self,
        step: &Step,
        [q, k]: [&Tensor; 2],
        norms: Option<&(RmsNorm, RmsNorm)>,
    ) -> Result<(Tensor, Tensor)> {
        let qkv::Rotation { table, positions: rows } = self.rows(step);
        match norms {
            Some((of_q, of_k)) => ops::qk_norm_rope(q, k, (of_q, of_k), table, rows),
            None => ops::qk_rope(q, k, table, rows),
        }
    }
}

impl Rope {
    pub fn new(settings: &RopeSettings, context: usize, device: &Device) -> Result<Self> {
        let positions =
            settings.rescaling().map_or(context, |rescaling| rescaling.past.min(context));
        // Faulty settings for long sequences show now, and not in the middle of an answer.
        RopeTable::new(&settings.for_length(context), 1, &Device::Cpu)?;
        Ok(Self {
            table: RopeTable::new(&settings.base, positions, device)?,
            settings: settings.clone(),
            with_axes: None,
        })
    }

    /// See [`Config::rope_sections`](crate::models::config::Config::rope_sections).
    pub fn with_sections(self, sections: Option<[usize; 3]>) -> Result<Self> {
        let Some(sections) = sections else { return Ok(self) };
        let axis = |pair: usize| if pair / 3 < sections[pair % 3] { pair % 3 } else { 0 };
        let axes = Vec::from_iter((0..self.settings.dim() / 2).map(axis));
        Ok(Self { with_axes: Some(self.table.clone().with_axes(&axes)?), ..self })
    }

    pub fn settings(&self) -> &RopeSettings {
        &self.settings
    }

    pub fn for_step(&self, step: &Step) -> Result<Rotation<'_>> {
        if let Some(table) = &self.with_axes
            && let Some(positions) = step.grid_positions()?
        {
            let axes = table.axes.as_ref().map_or(1, |axes| axes.count);
            return Ok(Rotation::ByToken(table.clone(), positions.narrow(0, 0, axes)?));
        }
        let is_long = |&(past, _): &_| step.positions_and_lengths().any(|(_, len)| len > past);
        if !self.settings.beyond.as_ref().is_some_and(is_long) {
            return Ok(Rotation::ByPosition(&self.table));
        }
        let row = |(position, len)| (position, self.settings.for_length(len));
        let rows: Vec<_> = step.positions_and_lengths().map(row).collect();
        let device = step.positions().device();
        Ok(Rotation::ByToken(
            self.table.with_rows(&rows)?,
            Tensor::arange(0, rows.len() as u32, device)?,
        ))
    }
}
