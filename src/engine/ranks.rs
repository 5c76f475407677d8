//! A model that is split: rank 0 sends the others each step, and they run it on caches like its own.

use super::config::Settings;
use super::runner::Runner;
use super::{Model, ModelInfo};
use crate::cache::journal::Change;
use crate::cache::{Feed, PagedKvCache, SeqId, StepInput};
use crate::parallel::Group;
use candle_core::{Error, Result, bail};
use serde::{Deserialize, Serialize};

/// Rank 0's first message.
#[derive(Serialize, Deserialize)]
struct Setup {
    settings: Settings,
    vocab: usize,
    context: usize,
    cache_dtype: String,
}

/// A step, and all that has happened since the last. If the step is tentative, a second message says
/// how many of each sequence's tokens to drop.
#[derive(Serialize, Deserialize)]
struct Order {
    ended_requests: Vec<u64>,
    changes: Vec<Change>,
    input: StepInput<usize>,
}

/// Rank 0's side of the messages.
pub struct Leader {
    group: Group,
    /// The requests that have ended since the last step.
    pub ended: Vec<u64>,
}

impl Leader {
    pub fn announce(&mut self, cache: &mut PagedKvCache, input: &StepInput) -> Result<()> {
        let (ended_requests, changes) = (std::mem::take(&mut self.ended), cache.take_changes());
        self.group.send(&Order {
            ended_requests,
            changes,
            input: input.clone().renamed(SeqId::number),
        })
    }

    pub fn announce_commit(&self, dropped: &[usize]) -> Result<()> {
        self.group.send(&dropped)
    }
}

/// Has the other ranks make their runners, and returns that of rank 0.
pub fn lead(
    group: &Group,
    model: Box<dyn Model>,
    info: &ModelInfo,
    settings: &Settings,
) -> Result<Runner> {
    if group.rank() > 0 {
        bail!("only rank 0 has an engine, and this is rank {}: call engine::follow", group.rank());
    }
    group.claim()?;
    group.all_or_none(|| {
        let &ModelInfo { vocab, context, dtype, .. } = info;
        group.send(&Setup {
            settings: settings.clone(),
            vocab,
            context,
            cache_dtype: dtype.as_str().into(),
        })?;
        let mut runner = settings.runner(model, info)?;
        runner.cache.take_changes();
        runner.leader = Some(Leader { group: group.clone(), ended: Vec::new() });
        Ok(runner)
    })
}

/// Returns once every rank has a cache of the same size.
pub fn check_equal_caches(group: &Group, cache: &PagedKvCache) -> Result<()> {
    let own = [cache.usage().total_blocks, cache.usage().total_states];
    match group.share(own)? {
        // Taking a minimum makes each rank wait for all the others.
        first if first == own => group.least(0).map(drop),
        first => bail!("its cache has {own:?} blocks and states, and that of rank 0 has {first:?}"),
    }
}

/// On a rank other than 0 of a model that is [split](ModelInfo::group), runs each step that the
/// [`Engine`](super::Engine) on rank 0 does, with that engine's settings.
///
/// It returns when that engine is dropped, or with an error when any rank fails.
pub fn follow(model: impl Model) -> Result<()> {
    let mut info = model.info();
    let Some(group) = info.group.clone().filter(|group| group.rank() > 0) else {
        bail!("only a rank other than 0, of a model that is split, can follow");
    };
    group.claim()?;
    group.all_or_none(|| {
        let Some(Setup { settings, vocab, context, cache_dtype }) = group.next()? else { return Ok(()) };
        if vocab != info.vocab || context > info.context {
            bail!(
                "its model has a vocabulary of {} and a context of {}, and that of rank 0 has {vocab} and {context}",
                info.vocab,
                info.context
            );
        }
        (info.context, info.dtype) = (context, cache_dtype.parse().map_err(Error::wrap)?);
        let mut runner = settings.runner(Box::new(model), &info)?;
        while let Some(Order { ended_requests, changes, input }) = group.next()? {
            ended_requests.into_iter().for_each(|request| runner.forget(request));
            changes.into_iter().try_for_each(|change| runner.cache.apply(change))?;
            let input = input.renamed(|number| runner.cache.sequences.numbered(number));
            let proposed = input.has_proposals.then(|| input.ids().to_vec());
            runner.run(input, Feed::default())?;
            if let Some(tokens) = proposed {
                runner.commit(&group.share(Vec::new())?, &tokens)?;
            }
        }
        info.device.synchronize()
    })
}
