//! Holds an answer to its request's grammar, if it has one.

use super::{EngineError, ModelInfo, Request};
use crate::Steering;

pub struct Guide(#[cfg(feature = "grammar")] Option<crate::text::Grammar>);

#[cfg(feature = "grammar")]
impl Guide {
    pub fn new(request: &Request) -> Self {
        Self(request.grammar.as_ref().map(crate::text::Grammar::for_one_answer))
    }

    pub fn is_active(&self) -> bool {
        self.0.is_some()
    }

    /// Takes the latest token, if there is one, and narrows the choice of the next. Returns whether
    /// the answer is complete.
    pub fn advance(
        &mut self,
        token: Option<u32>,
        steering: &mut Steering,
        model: &ModelInfo,
    ) -> Result<bool, EngineError> {
        let Some(grammar) = &mut self.0 else { return Ok(false) };
        let failed = |error| EngineError::Invalid(format!("cannot follow the grammar: {error}"));
        if token.map_or(Ok(false), |token| grammar.advance(token)).map_err(failed)? {
            return Ok(true);
        }
        match steering.narrow(grammar.mask(model.vocab, &model.end_tokens).map_err(failed)?) {
            true => Ok(false),
            false => Err(EngineError::Invalid(
                "the grammar, the mask and the bias leave no token".into(),
            )),
        }
    }
}

#[cfg(not(feature = "grammar"))]
impl Guide {
    pub fn new(_: &Request) -> Self {
        Self()
    }

    pub fn is_active(&self) -> bool {
        false
    }

    pub fn advance(
        &mut self,
        _: Option<u32>,
        _: &mut Steering,
        _: &ModelInfo,
    ) -> Result<bool, EngineError> {
        Ok(false)
    }
}
