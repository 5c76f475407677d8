//! The parameters of the kernel that completes a step's metadata from choices that the host has not read.

use super::header::CType;
use super::params::Ptr;

shared_constants! {
    /// The most tokens of a sequence in a step with proposals.
    ROUND_TOKENS = 8;
    /// The bits of the log-probability in a row that comes after a wrong proposal.
    REJECTED_BITS = 0x7f80_0000;
}

shared_structs! {
    /// The rows that were sampled for one sequence: one before each proposal, and one after the last.
    Run {
        first_inner: u32,
        proposed: u32,
        last: u32,
    }

    /// One word of the metadata.
    Amendment {
        to: u32,
        /// Among the choices of the step before, which are the first source.
        run: Run,
        /// What the word is, for each number of accepted proposals.
        values: [u32; 8],
        /// If it is not 0, the value is an index into the source before this one.
        source: u32,
    }

    AmendParams {
        amendments: Ptr,
        words: Ptr,
        /// Results of the sampler.
        sources: [Ptr; 8],
        count: u32,
        /// In the first source.
        row_words: u32,
    }
}

impl Run {
    /// The row whose token counts if so many proposals were accepted.
    pub fn row(self, accepted: u32) -> u32 {
        if accepted < self.proposed { self.first_inner + accepted } else { self.last }
    }
}
