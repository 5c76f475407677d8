//! Norms, softmax, activations and RoPE, beside candle-nn's.

use crate::bench::{Bench, OURS, Work};
use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_fused::{GroupNorm, RmsNorm, RopeConfig, RopeTable, ops, rotary_emb};
use candle_nn::{ops as nn, rotary_emb as nn_rotary};

type Op<'a> = &'a dyn Fn(&[Tensor]) -> candle_core::Result<Tensor>;

struct Group<'a> {
    bench: &'a Bench,
    dtype: DType,
}

impl Group<'_> {
    /// The first shape is in the name. `passes` counts how often that many elements are moved.
    fn compare(
        &self,
        op: &str,
        shapes: &[&[usize]],
        passes: f64,
        ours: Op,
        theirs: Option<Op>,
    ) -> Result<()> {
        let size: Vec<String> = shapes[0].iter().map(usize::to_string).collect();
        let suffix = if self.dtype == DType::BF16 {
            String::new()
        } else {
            format!(" {}", self.dtype.as_str())
        };
        let name = format!("row {op} {}{suffix}", size.join("x"));
        if !self.bench.wants(&name) {
            return Ok(());
        }
        let bytes = shapes[0].iter().product::<usize>() * self.dtype.size_in_bytes();
        let copy = |_| shapes.iter().map(|&shape| self.bench.random(shape, self.dtype)).collect();
        let inputs = (0..self.bench.copies(bytes)).map(copy).collect::<Result<Vec<Vec<_>>>>()?;
        let work = Work::Copied((passes * bytes as f64) as usize);
        for (who, op) in [(OURS, ours)].into_iter().chain(theirs.map(|op| ("candle-nn", op))) {
            self.bench.time(&name, who, work, |i| op(&inputs[i % inputs.len()]))?;
        }
        Ok(())
    }

    /// `rows` scales a GPU's row count to the device.
    fn run(&self, rows: impl Fn(usize) -> usize) -> Result<()> {
        for shape @ [_, width] in [[rows(16384), 4096], [rows(262_144), 128], [1, 4096]] {
            let (ours, theirs): (Op, Op) =
                (&|x| ops::rms_norm(&x[0], &x[1], 1e-5), &|x| nn::rms_norm(&x[0], &x[1], 1e-5));
            self.compare("rms_norm", &[&shape, &[width]], 2., ours, Some(theirs))?;
        }
        let (ours, theirs): (Op, Op) = (&|x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5), &|x| {
            nn::layer_norm(&x[0], &x[1], &x[2], 1e-5)
        });
        self.compare(
            "layer_norm",
            &[&[rows(16384), 4096], &[4096], &[4096]],
            2.,
            ours,
            Some(theirs),
        )?;
        let (hidden, ffn) = (&[rows(16384), 4096][..], &[rows(8192), 14336][..]);
        let norm = |weight: &Tensor| RmsNorm::new(weight.clone(), 1e-5);
        let ours: Op = &|x| Ok(ops::add_rms_norm(&x[0], &x[1], &norm(&x[2]))?.0);
        self.compare(
            "add_rms_norm",
            &[hidden, hidden, &[4096]],
            4.,
            ours,
            Some(&|x| nn::rms_norm(&(&x[0] + &x[1])?, &x[2], 1e-5)),
        )?;

        self.compare("silu", &[ffn], 2., &|x| ops::silu(&x[0]), Some(&|x| nn::silu(&x[0])))?;
        self.compare(
            "silu_mul",
            &[ffn, ffn],
            3.,
            &|x| ops::silu_mul(&x[0], &x[1]),
            Some(&|x| x[0].silu()? * &x[1]),
        )?;
        self.compare(
            "gelu_mul",
            &[ffn, ffn],
            3.,
            &|x| ops::gelu_mul(&x[0], &x[1]),
            Some(&|x| x[0].gelu()? * &x[1]),
        )?;
        self.compare(
            "swiglu",
            &[&[ffn[0], 2 * ffn[1]]],
            1.5,
            &|x| ops::swiglu(&x[0]),
            Some(&|x| nn::swiglu(&x[0])),
        )?;

        for shape in [hidden, &[rows(256), 128_256], &[1, 128_256]] {
            self.compare(
                "softmax",
                &[shape],
                2.,
                &|x| ops::softmax_last_dim(&x[0]),
                Some(&|x| nn::softmax_last_dim(&x[0])),
            )?;
        }

        let tokens = rows(16384);
        type Rope = fn(&Tensor, &Tensor, &Tensor) -> candle_core::Result<Tensor>;
        let ropes: [(&str, [usize; 4], Rope, Rope); 3] = [
            ("rope", [1, 32, tokens, 128], rotary_emb::rope, nn_rotary::rope),
            ("rope_i", [1, 32, tokens, 128], rotary_emb::rope_i, nn_rotary::rope_i),
            ("rope_thd", [1, tokens, 32, 128], rotary_emb::rope_thd, nn_rotary::rope_thd),
        ];
        for (name, shape, ours, theirs) in ropes {
            let shapes: [&[usize]; 3] = [&shape, &[tokens, 64], &[tokens, 64]];
            self.compare(
                name,
                &shapes,
                2.,
                &|x| ours(&x[0], &x[1], &x[2]),
                Some(&|x| theirs(&x[0], &x[1], &x[2])),
            )?;
        }
        let rope = RopeTable::new(&RopeConfig::new(128, 1e6), tokens, &self.bench.device)?;
        let positions = Tensor::arange(0, tokens as u32, &self.bench.device)?;
        let ours: Op = &|x| {
            Ok(ops::qk_norm_rope(&x[0], &x[1], (&norm(&x[2]), &norm(&x[3])), &rope, &positions)?.0)
        };
        self.compare(
            "qk_norm_rope",
            &[&[tokens, 32, 128], &[tokens, 8, 128], &[128], &[128]],
            2.5,
            ours,
            None,
        )
    }

    /// Some of these tensors are too small to reach the ceiling, so each is timed beside a copy of its own size.
    fn diffusion_norms(&self) -> Result<()> {
        let copy = |shape: &[usize]| self.compare("copy", &[shape], 2., &|x| x[0].copy(), None);
        let images = [
            [16, 320, 64, 64],
            [2, 320, 128, 128],
            [8, 1280, 32, 32],
            [1, 512, 128, 128],
            [1, 256, 512, 512],
            [1, 128, 1024, 1024],
        ];
        for shape @ [_, channels, ..] in images {
            let shapes: [&[usize]; 3] = [&shape, &[channels], &[channels]];
            let norm =
                |x: &[Tensor]| GroupNorm::new(x[1].clone(), x[2].clone(), channels, 32, 1e-5);
            let theirs: Op = &|x| {
                x[0].apply(&candle_nn::GroupNorm::new(
                    x[1].clone(),
                    x[2].clone(),
                    channels,
                    32,
                    1e-5,
                )?)
            };
            copy(&shape)?;
            self.compare("group_norm", &shapes, 2., &|x| x[0].apply(&norm(x)?), Some(theirs))?;
            self.compare(
                "group_norm_silu",
                &shapes,
                2.,
                &|x| x[0].apply(&norm(x)?.with_silu()),
                None,
            )?;
        }
        for shape @ [batch, _, width] in [[16, 1024, 1152], [2, 4096, 1536], [1, 4608, 3072]] {
            let shapes: [&[usize]; 3] = [&shape, &[batch, 1, width], &[batch, 1, width]];
            copy(&shape)?;
            self.compare(
                "ada_layer_norm",
                &shapes,
                2.,
                &|x| ops::ada_layer_norm(&x[0], &x[1], &x[2], 1e-6),
                None,
            )?;
        }
        Ok(())
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    if bench.device.is_cuda() {
        let group = Group { bench, dtype: DType::BF16 };
        return group.run(|rows| rows).and_then(|()| group.diffusion_norms());
    }
    [DType::F32, DType::F16, DType::BF16]
        .into_iter()
        .try_for_each(|dtype| Group { bench, dtype }.run(|rows| rows / 64))
}
