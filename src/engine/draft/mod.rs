//! Speculative decoding: a drafter guesses a request's next tokens, and one step checks them all.

mod built_in;
mod lookup;
mod model;
mod pace;
mod speculation;

pub use built_in::BuiltIn;
pub(super) use built_in::Record;
pub use lookup::Lookup;
pub use model::DraftModel;
pub(super) use speculation::{FIRST_PROPOSALS, Speculation, next_proposals};

use super::ModelInfo;
use candle_core::{Result, Tensor};

/// With the token before them they make eight, which cost a linear layer little more than one.
pub(super) const MAX_PROPOSALS: usize = crate::kernel::abi::amend::ROUND_TOKENS as usize - 1;

/// Guesses how requests go on, for [`Engine::with_drafter`](super::Engine::with_drafter).
///
/// A wrong guess costs only time. An error or a panic stops the engine, as the model's does.
pub trait Drafter: Send + 'static {
    /// Refuses a model that it cannot serve.
    fn check(&self, _model: &ModelInfo) -> Result<()> {
        Ok(())
    }

    /// Whether it wants to [`observe`](Self::observe) the model's hidden states, as an EAGLE head does. The engine asks
    /// once. No step is then launched ahead.
    fn reads_hidden_states(&self) -> bool {
        false
    }

    /// Follows every step, of prompts too, with the tokens that the step has added to each request that goes on.
    fn observe(&mut self, _requests: &[Computed]) -> Result<()> {
        Ok(())
    }

    /// Comes before each [`propose`](Self::propose), for work that pays off over many steps, such as
    /// reading a prompt. The engine then doesn't take that time for the cost of every step.
    fn catch_up(&mut self, _requests: &[Draft]) -> Result<()> {
        Ok(())
    }

    /// The next tokens of each request, or none. Those past its [`most`](Draft::most) are dropped, as
    /// are those from an unknown token on.
    fn propose(&mut self, requests: &[Draft]) -> Result<Vec<Vec<u32>>>;

    /// This request, which may never have come up, has ended.
    fn forget(&mut self, _id: u64) {}
}

/// A request that a [`Drafter`] is asked about.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Draft<'a> {
    /// The same each time, and no other request's.
    pub id: u64,
    /// The prompt and the answer so far. They only ever grow.
    pub tokens: &'a [u32],
    /// How many proposals are wanted: at least one.
    pub most: usize,
    /// The most tokens that its sequence can come to hold.
    pub(super) longest: usize,
    pub(super) salt: &'a [u8],
    /// Whether the engine uses graphs.
    pub(super) replays: bool,
}

/// Some of a request's tokens, which the model has just computed. Proposals that were wrong are left out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Computed<'a> {
    /// As in [`Draft::id`].
    pub id: u64,
    /// The prompt and the answer so far. They reach past the rows, so each row's next token is known.
    pub tokens: &'a [u32],
    /// The index of the first row's token. A prefix that was found in the cache gets no rows, and after a
    /// preemption some rows come again.
    pub start: usize,
    /// `[rows, width]`, on the model's device. The drafter may keep them.
    pub hidden_states: Tensor,
}
