//! Seeded inputs, awkward views, and the comparison with f64.

pub mod checkpoints;
pub mod delta_case;
pub mod gguf_file;
#[cfg(feature = "models")]
pub mod goldens;
pub mod layer_case;
pub mod paged_case;
mod views;
pub mod weights;

pub use anyhow::Result;
pub use candle_core::{DType, Device, Module, Tensor};
pub use views::{VIEWS, View};

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngAlgorithm, TestCaseError, TestRng, TestRunner};
use rand::{Rng, SeedableRng, rngs::StdRng};
use rand_distr::StandardNormal;

pub const CPU: &Device = &Device::Cpu;
pub const DTYPES: [DType; 3] = [DType::F32, DType::F16, DType::BF16];
pub const INDEX_DTYPES: [DType; 3] = [DType::U32, DType::I32, DType::I64];

/// Making or dropping a device waits for the whole GPU, which breaks any capture in progress. So
/// tests hold this to read, and those that capture or measure memory hold it to write.
#[cfg(feature = "cuda")]
static GPU: std::sync::RwLock<()> = std::sync::RwLock::new(());

#[cfg(feature = "cuda")]
pub fn share_gpu() -> impl Drop {
    GPU.read().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(feature = "cuda")]
pub fn own_gpu() -> impl Drop {
    GPU.write().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// The norm of the difference, over that of `wanted`.
pub fn relative_error(got: &Tensor, wanted: &Tensor) -> Result<f64> {
    let squares = |y: Tensor| anyhow::Ok(values(&y.sqr()?.sum_all()?)?[0]);
    Ok((squares((exact(got)? - exact(wanted)?)?)? / squares(exact(wanted)?)?).sqrt())
}

/// Turns each `fn name(device) { .. }` into the tests `name::cpu` and `name::cuda`.
macro_rules! on_each_device {
    (fn $($tests:tt)*) => { on_each_device! { share_gpu: fn $($tests)* } };
    ($claim:ident: $(fn $name:ident($device:ident) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn run($device: &Device) -> Result<()> {
                $body;
                Ok(())
            }

            #[test]
            fn cpu() -> Result<()> {
                run(CPU)
            }

            #[cfg(feature = "cuda")]
            #[test]
            fn cuda() -> Result<()> {
                let _gpu = $claim();
                run(&Device::new_cuda(0)?)
            }
        }
    )*};
}

#[cfg(feature = "cuda")]
pub type Op<'a, T = Tensor> = &'a dyn Fn(&Tensor) -> candle_core::Result<T>;

pub struct Random(pub StdRng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    /// Normally distributed, on the CPU.
    pub fn tensor(&mut self, dims: &[usize], deviation: f32, dtype: DType) -> Result<Tensor> {
        let count = dims.iter().product();
        let values = (0..count).map(|_| deviation * self.0.sample::<f32, _>(StandardNormal));
        Ok(Tensor::from_iter(values, CPU)?.to_dtype(dtype)?.reshape(dims)?)
    }
}

pub fn indices<T: Copy + TryInto<i64>>(values: &[T], dtype: DType) -> Result<Tensor> {
    let values = values.iter().map(|&value| value.try_into().unwrap_or(i64::MAX));
    Ok(Tensor::from_iter(values, CPU)?.to_dtype(dtype)?)
}

pub fn filled(value: f64, dims: &[usize], dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(Tensor::from_vec(vec![value; dims.iter().product()], dims, CPU)?
        .to_dtype(dtype)?
        .to_device(device)?)
}

/// Floats become f64, and indices stay as they are.
pub fn exact(tensor: &Tensor) -> Result<Tensor> {
    let tensor = tensor.to_device(CPU)?;
    Ok(match tensor.dtype() {
        // candle's cast from this straight to f64 never returns.
        DType::F8E4M3 => tensor.to_dtype(DType::F32)?.to_dtype(DType::F64)?,
        dtype if dtype.is_float() => tensor.to_dtype(DType::F64)?,
        _ => tensor,
    })
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    if tensor.elem_count() == 0 {
        return Ok(Vec::new());
    }
    Ok(exact(tensor)?.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

pub fn bits(tensor: &Tensor) -> Result<Vec<u64>> {
    Ok(values(tensor)?
        .into_iter()
        .map(|x| if x.is_nan() { u64::MAX } else { x.to_bits() })
        .collect())
}

/// Leaves NaN in the memory that the device's next allocations will get.
pub fn poison(device: &Device) -> Result<()> {
    if device.is_cuda() {
        // Copies, because a kernel this size is very slow under racecheck.
        let dirty = [1 << 7, 1 << 13, 1 << 19]
            .map(|len| Tensor::from_vec(vec![u32::MAX; len], len, device));
        dirty.into_iter().try_for_each(|tensor| tensor.map(drop))?;
    }
    Ok(())
}

/// In each row, `got` may be off from `exact` by twice as much as `plain` is, which is the tensor
/// math in `got`'s dtype, plus a floor of one rounding (in f32, of a hundred). Where the tensor math has
/// overflowed it is no measure, and a row may be off by four such floors.
pub fn ensure_close(got: &Tensor, plain: &Tensor, exact: &Tensor) -> Result<()> {
    anyhow::ensure!(
        got.dims() == exact.dims(),
        "shape {:?}, expected {:?}",
        got.dims(),
        exact.dims()
    );
    anyhow::ensure!(
        got.dtype() == plain.dtype(),
        "dtype {:?}, expected {:?}",
        got.dtype(),
        plain.dtype()
    );
    let floor = match got.dtype() {
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        DType::F32 => 100. * 2f64.powi(-24),
        _ => 100. * f64::EPSILON,
    };
    let width = exact.dims().last().map_or(1, |&width| width.max(1));
    let rounded = values(&exact.to_dtype(got.dtype())?)?;
    let (got, plain, exact) = (values(got)?, values(plain)?, values(exact)?);
    let largest =
        |row: &[f64]| row.iter().filter(|x| x.is_finite()).fold(0f64, |max, x| max.max(x.abs()));
    // A row of a few elements can cancel to nothing, so it is judged with its neighbours.
    let span = width * 16usize.div_ceil(width);
    for (n, ((got, plain), exact)) in
        got.chunks(span).zip(plain.chunks(span)).zip(exact.chunks(span)).enumerate()
    {
        let error = |(plain, exact): (&f64, &f64)| if plain == exact { 0. } else { plain - exact };
        let plain_errors = Vec::from_iter(plain.iter().zip(exact).map(error));
        // A sum of squares that overflows leaves zeros, and no infinity.
        let has_overflowed = plain_errors.iter().any(|error| !error.is_finite())
            || plain.iter().all(|&x| x == 0.) && largest(exact) > floor;
        let allowed = match has_overflowed {
            true => 4. * floor * largest(exact),
            false => 2. * largest(&plain_errors) + floor * largest(exact),
        };
        for (i, (got, exact)) in got.iter().zip(exact).enumerate() {
            let (row, column) = ((n * span + i) / width, i % width);
            anyhow::ensure!(
                *got == rounded[n * span + i] || (got - exact).abs() <= allowed,
                "row {row}, column {column}: {got}, expected {exact} within {allowed:.2e}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_comparison_stays_strict_where_plain_math_overflows() -> Result<()> {
    let row = |values: [f64; 2], dtype| Tensor::new(&values, CPU)?.to_dtype(dtype);
    for (exact, plain) in [
        ([300., 2.], [f64::INFINITY, 2.]),
        ([300., 2.], [f64::NAN; 2]),
        ([300., 2.], [0.; 2]),
        ([f64::NEG_INFINITY, 2.], [f64::NEG_INFINITY, 2.]),
        ([1e5, 2.], [f64::INFINITY, 2.]),
    ] {
        let compare = |got| {
            ensure_close(&row(got, DType::F16)?, &row(plain, DType::F16)?, &row(exact, DType::F64)?)
        };
        compare(exact)?;
        assert_error(compare([exact[0], 250.]), &["column 1"]);
        assert_error(compare([0., exact[1]]), &["column 0"]);
    }
    Ok(())
}

/// For a result whose weights were rounded otherwise than `plain`'s, so that in one row either may be
/// the luckier. Over all rows, it must pass [`ensure_close`], and in half precision its mean square
/// error may be three times `plain`'s.
pub fn ensure_as_close(got: &Tensor, plain: &Tensor, exact: &Tensor) -> Result<()> {
    if got.dtype() == DType::F32 || got.dims() != exact.dims() {
        return ensure_close(got, plain, exact);
    }
    ensure_close(&got.flatten_all()?, &plain.flatten_all()?, &exact.flatten_all()?)?;
    let error = |y: &Tensor| anyhow::Ok(values(&(self::exact(y)? - exact)?.sqr()?.sum_all()?)?[0]);
    // An overflow would make any error look small, so the measure is then one rounding.
    let plain_error = Some(error(plain)?).filter(|error| error.is_finite());
    let ratio =
        error(got)? / plain_error.map_or_else(|| error(&exact.to_dtype(got.dtype())?), Ok)?;
    // A mean of fewer says little.
    anyhow::ensure!(ratio <= 3. || got.elem_count() < 500, "{ratio} times the mean square error");
    Ok(())
}

/// Runs `fused` on `view`s of `inputs` on `device`, and checks it against `reference` in f64.
pub fn compare(
    device: &Device,
    view: View,
    inputs: &[Tensor],
    fused: impl Fn(&[Tensor]) -> candle_core::Result<Vec<Tensor>>,
    reference: impl Fn(&[Tensor]) -> candle_core::Result<Vec<Tensor>>,
) -> Result<()> {
    compare_by(ensure_close, device, view, inputs, fused, reference)
}

pub fn compare_by(
    ensure_close: fn(&Tensor, &Tensor, &Tensor) -> Result<()>,
    device: &Device,
    view: View,
    inputs: &[Tensor],
    fused: impl Fn(&[Tensor]) -> candle_core::Result<Vec<Tensor>>,
    reference: impl Fn(&[Tensor]) -> candle_core::Result<Vec<Tensor>>,
) -> Result<()> {
    let placed =
        inputs.iter().map(|input| view.place(input, device)).collect::<Result<Vec<_>>>()?;
    poison(device)?;
    let got = fused(&placed)?;
    let (plain, exact) =
        (reference(inputs)?, reference(&inputs.iter().map(exact).collect::<Result<Vec<_>>>()?)?);
    assert_eq!(got.len(), exact.len());
    got.iter()
        .zip(plain)
        .zip(exact)
        .try_for_each(|((got, plain), exact)| ensure_close(got, &plain, &exact))
}

/// Checks that `fused` gives each floating-point input the gradient that finite differences do.
pub fn ensure_gradients(
    device: &Device,
    inputs: &[Tensor],
    fused: impl Fn(&[Tensor]) -> candle_core::Result<Vec<Tensor>>,
) -> Result<()> {
    let loss = |inputs: &[Tensor]| -> Result<Tensor> {
        let mut random = Random::new(7);
        let mut total = Tensor::new(0f32, device)?;
        for output in fused(inputs)? {
            let weights = random.tensor(output.dims(), 1., DType::F32)?.to_device(device)?;
            total = (total + (output * weights)?.sum_all()?)?;
        }
        Ok(total)
    };
    let inputs = inputs
        .iter()
        .map(|input| input.to_device(device))
        .collect::<candle_core::Result<Vec<_>>>()?;
    for (which, input) in inputs.iter().enumerate().filter(|(_, input)| input.dtype().is_float()) {
        let with =
            |changed: Tensor| loss(&[&inputs[..which], &[changed], &inputs[which + 1..]].concat());
        let variable = candle_core::Var::from_tensor(input)?;
        let gradients = with(variable.as_tensor().clone())?.backward()?;
        let gradient = gradients
            .get(&variable)
            .ok_or_else(|| anyhow::anyhow!("input {which} has no gradient"))?;
        let step = Random::new(8).tensor(input.dims(), 1e-2, DType::F32)?.to_device(device)?;
        let predicted = values(&(gradient * &step)?.sum_all()?)?[0];
        let measured = values(&(with((input + &step)?)? - with((input - &step)?)?)?)?[0] / 2.;
        let close = (predicted - measured).abs() <= 0.01 * measured.abs() + 1e-4;
        anyhow::ensure!(close, "input {which}: the gradient predicts {predicted}, not {measured}");
    }
    Ok(())
}

/// Checks that `result` is an error whose text has every one of `parts`.
#[track_caller]
pub fn assert_error<T, E: std::fmt::Display>(result: std::result::Result<T, E>, parts: &[&str]) {
    let Err(error) = result else { panic!("expected an error about {parts:?}") };
    let text = format!("{error:#}");
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks some of {parts:?}");
}

/// A seeded property test.
pub fn for_all<S: Strategy>(
    cases: u32,
    strategy: S,
    test: impl Fn(S::Value) -> Result<()>,
) -> Result<()> {
    let config =
        Config { cases, max_shrink_iters: 50, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let outcome = runner
        .run(&strategy, |value| test(value).map_err(|e| TestCaseError::fail(format!("{e:#}"))));
    outcome.map_err(|failure| anyhow::anyhow!("{failure}"))
}
