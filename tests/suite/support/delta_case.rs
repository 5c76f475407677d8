//! Inputs of the gated delta rule, and its result by a plain loop in f64.

use super::*;
use candle_fused::recurrent::{RecurrentBatch, gated_delta_rule};

/// Key heads, their size, value heads and theirs.
pub type Heads = [usize; 4];

/// Slots for sequences of some lengths. Every third is new, and the others read a slot of their own.
/// Odd ones write it in place.
pub struct Slots {
    pub lens: Vec<usize>,
    pub read: Vec<i64>,
    pub write: Vec<i64>,
}

impl Slots {
    pub fn new(lens: &[usize]) -> Self {
        let seqs = 0..lens.len() as i64;
        let read = seqs.clone().map(|seq| if seq % 3 == 2 { -1 } else { 2 * seq + 1 }).collect();
        Self { lens: lens.into(), read, write: seqs.map(|seq| 2 * seq + seq % 2).collect() }
    }

    pub fn tokens(&self) -> usize {
        self.lens.iter().sum()
    }

    /// Random where they are read, and NaN elsewhere.
    pub fn states(&self, random: &mut Random, shape: &[usize]) -> Result<Tensor> {
        let slot = |slot| match self.read.contains(&slot) {
            true => random.tensor(shape, 0.5, DType::F32),
            false => filled(f64::NAN, shape, DType::F32, CPU),
        };
        let all = (0..2 * self.lens.len() as i64 + 1).map(slot).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::stack(&all, 0)?)
    }

    /// The slots to read, those to write, and the starts.
    pub fn tensors(&self, dtype: DType) -> Result<[Tensor; 3]> {
        let starts =
            Vec::from_iter((0..=self.lens.len()).map(|n| self.lens[..n].iter().sum::<usize>()));
        Ok([indices(&self.read, dtype)?, indices(&self.write, dtype)?, indices(&starts, dtype)?])
    }

    /// The slots that were written, once the others are seen to be as `before`.
    pub fn written(&self, states: &Tensor, before: &Tensor) -> Result<Tensor> {
        for slot in (0..states.dim(0)?).filter(|&slot| !self.write.contains(&(slot as i64))) {
            anyhow::ensure!(
                bits(&states.get(slot)?)? == bits(&before.get(slot)?)?,
                "slot {slot} changed"
            );
        }
        let slots = self.write.iter().filter_map(|&slot| usize::try_from(slot).ok());
        Ok(Tensor::stack(&slots.map(|slot| states.get(slot)).collect::<Result<Vec<_>, _>>()?, 0)?)
    }
}

/// Without starts if every sequence has one token.
pub fn batch_of(tensors: &[Tensor], tokens: usize) -> RecurrentBatch<'_> {
    let batch = RecurrentBatch::new(&tensors[0], &tensors[1]);
    if tokens == tensors[0].elem_count() { batch } else { batch.token_starts(&tensors[2]) }
}

pub struct DeltaCase {
    pub slots: Slots,
    /// Q, K, V, the decay's logarithm and beta.
    pub inputs: Vec<Tensor>,
    pub states: Tensor,
    /// See [`ensure_near`].
    pub roundings: f64,
}

impl DeltaCase {
    /// Keys have a part in common, as real ones do, so that tokens overwrite each other.
    pub fn new(
        [key_heads, key_dim, heads, value_dim]: Heads,
        lens: &[usize],
        dtype: DType,
    ) -> Result<Self> {
        let (slots, mut random) = (Slots::new(lens), Random::new(lens.len() as u64));
        let mut each =
            |dims: &[usize]| random.tensor(&[&[slots.tokens()], dims].concat(), 1., DType::F32);
        let inputs = [
            (each(&[key_heads, key_dim])? + 0.3)?.to_dtype(dtype)?,
            each(&[key_heads, key_dim])?.affine(3., 2.)?.to_dtype(dtype)?,
            each(&[heads, value_dim])?.to_dtype(dtype)?,
            each(&[heads])?.affine(1.5, -4.)?.exp()?.neg()?,
            candle_nn::ops::sigmoid(&each(&[heads])?)?.to_dtype(dtype)?,
        ];
        let states = slots.states(&mut random, &[heads, key_dim, value_dim])?;
        Ok(Self { slots, inputs: inputs.into(), states, roundings: 3. })
    }

    /// The result, and the states that were written.
    pub fn exact(&self) -> Result<[Tensor; 2]> {
        let [q, k, v, log_decay, beta] = [0, 1, 2, 3, 4].map(|n| values(&self.inputs[n]).unwrap());
        let ((_, heads, key_dim, value_dim), key_heads) =
            (self.states.dims4()?, self.inputs[0].dim(1)?);
        let (mut out, mut written, mut token) = (Vec::new(), Vec::new(), 0);
        for ((&len, &read), &write) in
            self.slots.lens.iter().zip(&self.slots.read).zip(&self.slots.write)
        {
            let zeros = || Ok(vec![0.; heads * key_dim * value_dim]);
            let mut states = usize::try_from(read)
                .map_or_else(|_| zeros(), |slot| values(&self.states.get(slot)?))?;
            for at in token * heads..(token + len) * heads {
                let state = &mut states[at % heads * key_dim * value_dim..][..key_dim * value_dim];
                let [q, k] = [&q, &k].map(|all| {
                    let row = &all[at / (heads / key_heads) * key_dim..][..key_dim];
                    let length = (row.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
                    Vec::from_iter(row.iter().map(|x| x / length))
                });
                let decay = log_decay[at].exp();
                state.iter_mut().for_each(|x| *x *= decay);
                for column in 0..value_dim {
                    let times = |state: &[f64], x: &[f64]| {
                        (0..key_dim)
                            .map(|row| x[row] * state[row * value_dim + column])
                            .sum::<f64>()
                    };
                    let delta = beta[at] * (v[at * value_dim + column] - times(state, &k));
                    (0..key_dim).for_each(|row| state[row * value_dim + column] += k[row] * delta);
                    out.push(times(state, &q) / (key_dim as f64).sqrt());
                }
            }
            written.extend(states.into_iter().filter(|_| write >= 0));
            token += len;
        }
        let written = Tensor::from_iter(written, CPU)?.reshape(((), heads, key_dim, value_dim))?;
        Ok([Tensor::from_vec(out, self.inputs[2].dims(), CPU)?, written])
    }

    pub fn run(&self, device: &Device, view: View) -> Result<[Tensor; 2]> {
        let place = |tensor| view.place(tensor, device);
        let (indices, states) = (self.slots.tensors(DType::I32)?, place(&self.states)?);
        let t = self.inputs.iter().chain(&indices).map(place).collect::<Result<Vec<_>>>()?;
        poison(device)?;
        let batch = batch_of(&t[5..], self.slots.tokens());
        let y = gated_delta_rule([&t[0], &t[1], &t[2]], &t[3], &t[4], &states, &batch)?;
        Ok([y, self.slots.written(&states.to_device(CPU)?, &self.states)?])
    }

    pub fn check(&self, device: &Device, view: View) -> Result<()> {
        let (dtype, got) = (self.inputs[0].dtype(), self.run(device, view)?);
        got.iter()
            .zip(&self.exact()?)
            .try_for_each(|(got, exact)| ensure_near(got, exact, dtype, self.roundings))
    }
}

/// A head's result is a sum over earlier tokens, of which the tensor cores round each operand. So the
/// root mean square error may be that of a few `roundings` in `dtype`, and any element's 8/3 of that at
/// the largest. In f32 both are a hundred times as much, as in [`ensure_close`].
pub fn ensure_near(got: &Tensor, exact: &Tensor, dtype: DType, roundings: f64) -> Result<()> {
    anyhow::ensure!(
        got.dims() == exact.dims(),
        "shape {:?}, expected {:?}",
        got.dims(),
        exact.dims()
    );
    let rounding = match dtype {
        DType::BF16 => 2f64.powi(-9),
        DType::F16 => 2f64.powi(-12),
        _ => 100. * 2f64.powi(-25),
    };
    let (got, exact) = (values(got)?, values(exact)?);
    let errors = Vec::from_iter(got.iter().zip(&exact).map(|(a, b)| a - b));
    let length = |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>().sqrt();
    let largest = |x: &[f64]| x.iter().fold(0f64, |max, x| max.max(x.abs()));
    let ratios = [length(&errors) / length(&exact), largest(&errors) / largest(&exact)]
        .map(|r| r / rounding);
    anyhow::ensure!(
        ratios[0] <= roundings && ratios[1] <= roundings * 8. / 3.,
        "the errors are {ratios:?} roundings of {dtype:?}"
    );
    Ok(())
}
