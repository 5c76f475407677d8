//! Speculative decoding: a drafter guesses a request's next tokens, and one step checks them all.

mod lookup;
mod model;
mod pace;
mod speculation;

pub use lookup::Lookup;
pub use model::DraftModel;
pub(super) use speculation::{FIRST_PROPOSALS, Speculation, next_proposals};

use super::ModelInfo;
use candle_core::Result;

/// With the token before them they make eight, which cost a linear layer little more than one.
const MAX_PROPOSALS: usize = 7;

/// Guesses how requests go on, for [`Engine::with_drafter`](super::Engine::with_drafter).
///
/// A wrong guess costs only time. An error or a panic stops the engine, as the model's does.
pub trait Drafter: Send + 'static {
    /// Refuses a model that it cannot serve.
    fn check(&self, _model: &ModelInfo) -> Result<()> {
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
