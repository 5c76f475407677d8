//! The sizes that steps are padded to. They are few, as each takes a capture.

use crate::kernel::plan::FEW_TOKENS;

/// Steps with up to `FEW_TOKENS` of each sequence get graphs up to this many tokens in all. Larger ones take
/// so long that the host keeps up.
pub(crate) const MAX_FEW_TOKENS: usize = 64;

/// Powers of two up to 8, and then four sizes to each doubling, at least 8 apart.
pub(super) fn padded(batch: usize) -> usize {
    let power = batch.next_power_of_two();
    if power <= 8 { power } else { batch.next_multiple_of((power / 8).max(8)) }
}

pub(crate) fn padded_with_proposals(tokens: usize, sequences: usize) -> usize {
    padded(tokens).max(if sequences == 1 { FEW_TOKENS / 2 } else { FEW_TOKENS })
}
