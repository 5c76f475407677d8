//! The formats' blocks, as files hold them.

use super::Format;
use half::f16;

/// Where a block's scale and its codes begin.
fn offsets(format: Format) -> (usize, usize) {
    match format {
        Format::TQ2_0_G128 | Format::TQ2_0 => (format.block_bytes() - 2, 0),
        _ => (0, 2),
    }
}

/// The byte among the codes that holds a weight's, and its lowest bit there.
fn place(format: Format, weight: usize) -> (usize, usize) {
    match format {
        Format::Q1_0 => (weight / 8, weight % 8),
        Format::TQ2_0 => (weight / 128 * 32 + weight % 32, weight % 128 / 32 * 2),
        _ => (weight / 4, weight % 4 * 2),
    }
}

pub fn scale_bits(format: Format, block: &[u8]) -> u16 {
    let at = offsets(format).0;
    u16::from_le_bytes([block[at], block[at + 1]])
}

/// The codes of the eight weights from `first` on, lowest first, with `Packed`'s meanings.
#[inline]
pub fn piece(format: Format, block: &[u8], first: usize) -> u16 {
    let (byte, shift) = place(format, first);
    let codes = &block[offsets(format).1 + byte..];
    match format {
        Format::Q1_0 => (!codes[0]).into(),
        Format::TQ2_0 => (0..8).map(|i| u16::from(codes[i] >> shift & 3) << (2 * i)).sum(),
        Format::TQ2_0_G128 => {
            // Code 3 means zero here, which is code 1.
            let codes = u16::from_le_bytes([codes[0], codes[1]]);
            codes & !((codes & 0x5555) << 1)
        }
        _ => u16::from_le_bytes([codes[0], codes[1]]),
    }
}

/// `block` starts as zeros.
pub fn encode(format: Format, values: &[f32], block: &mut [u8]) {
    let sizes = values.iter().map(|x| x.abs());
    let scale = match format {
        Format::Q1_0 => sizes.sum::<f32>() / values.len() as f32,
        _ => sizes.fold(0., f32::max),
    };
    let (scale_at, codes_at) = offsets(format);
    block[scale_at..scale_at + 2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (weight, &x) in values.iter().enumerate() {
        let code = match format {
            Format::Q1_0 => u8::from(x >= 0.),
            _ if scale == 0. => 1,
            _ => ((x / scale).round() + 1.) as u8,
        };
        let (byte, shift) = place(format, weight);
        block[codes_at + byte] |= code << shift;
    }
}
