use super::{CPU, Result, filled};
use candle_core::{D, Device, Tensor};

/// Ways to lay out the same values, always among poison.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum View {
    Fresh,
    /// `narrow(0, 1, n)` of a larger tensor.
    Narrowed,
    /// Contiguous, and one element into its storage.
    Misaligned,
    /// Rows with 8 unused columns on each side, as in a packed projection.
    Padded,
    /// Narrowed, and stored with its dimensions in reverse order.
    Transposed,
    /// Stored with its first two dimensions swapped, which leaves rows whole.
    Permuted,
}

pub const VIEWS: [View; 6] =
    [View::Fresh, View::Narrowed, View::Misaligned, View::Padded, View::Transposed, View::Permuted];

pub const BAD_INDEX: i64 = 2_147_480_000;

/// A copy of `tensor` on `device`, with `margin` slices of poison on each side along `dim`.
fn among_poison(tensor: &Tensor, dim: usize, margin: usize, device: &Device) -> Result<Tensor> {
    let mut dims = tensor.dims().to_vec();
    dims[dim] = margin;
    let poison = if tensor.dtype().is_float() { f64::NAN } else { BAD_INDEX as f64 };
    let poison = filled(poison, &dims, tensor.dtype(), CPU)?;
    let whole = Tensor::cat(&[&poison, &tensor.force_contiguous()?, &poison], dim)?;
    Ok(whole.to_device(device)?.narrow(dim, margin, tensor.dims()[dim])?)
}

impl View {
    /// `tensor` is on the CPU. The result never shares its storage.
    pub fn place(self, tensor: &Tensor, device: &Device) -> Result<Tensor> {
        let rank = tensor.rank();
        if rank == 0 || tensor.elem_count() == 0 {
            return Ok(tensor.to_device(device)?);
        }
        Ok(match self {
            Self::Fresh => tensor.force_contiguous()?.to_device(device)?,
            Self::Misaligned => {
                among_poison(&tensor.flatten_all()?, 0, 1, device)?.reshape(tensor.shape())?
            }
            Self::Padded => among_poison(tensor, rank - 1, 8, device)?,
            Self::Transposed if rank == 1 => {
                among_poison(&tensor.unsqueeze(1)?, 1, 1, device)?.squeeze(D::Minus1)?
            }
            Self::Transposed => {
                let reversed: Vec<usize> = (0..rank).rev().collect();
                among_poison(&tensor.permute(&reversed[..])?, 0, 1, device)?.permute(reversed)?
            }
            Self::Permuted if rank > 2 => {
                among_poison(&tensor.transpose(0, 1)?, 0, 1, device)?.transpose(0, 1)?
            }
            Self::Permuted => Self::Fresh.place(tensor, device)?,
            Self::Narrowed => among_poison(tensor, 0, 1, device)?,
        })
    }
}
