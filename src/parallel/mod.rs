//! Tensor parallelism: several *ranks*, usually a process and a GPU each, run one model.
//!
//! Each holds a share of every layer, and they [sum](Group::sum) their parts of each block's result.
//! Rank 0 has the [`Engine`](crate::engine::Engine), and the others [`follow`](crate::engine::follow).
//!
//! ```
//! # use candle_core::{Device, Result, Tensor};
//! use candle_fused::parallel::Group;
//! let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
//! let address = listener.local_addr()?;
//! let sum = |group: Group, own: f32| group.sum(&Tensor::new(own, &Device::Cpu)?)?.to_scalar::<f32>();
//! let other = std::thread::spawn(move || sum(Group::join(address, 1, 2)?, 3.));
//! assert_eq!(sum(Group::lead(listener, 2)?, 4.)?, 7.);
//! assert_eq!(other.join().unwrap()?, 7.);
//! # Ok::<(), candle_core::Error>(())
//! ```

mod links;
mod meeting;
#[cfg(feature = "nccl")]
mod nccl;

use crate::kernel::call::{Check, without_backtrace};
use candle_core::{DType, Error, Result, Tensor, bail};
use links::Links;
use serde::{Serialize, de::DeserializeOwned};
use std::net::{TcpListener, ToSocketAddrs};
use std::sync::Arc;

pub(crate) const MAX_RANKS: usize = 64;
const CHECK: Check = Check("Group");

/// A way to add up tensors that are on several ranks: an all-reduce.
pub trait Collective: Send + Sync + 'static {
    /// The sum of every rank's `part`, with the same bits on each. On CUDA, this follows the rules of
    /// [`Graph`](crate::Graph).
    fn sum(&self, part: &Tensor) -> Result<Tensor>;

    /// Is called from another thread when the group fails, to end any sum that waits for a lost rank.
    fn abort(&self) {}
}

/// One rank's connection to the others. Clones share it.
///
/// The ranks talk over plain TCP, with no password, so the network must be trusted. A rank that exits
/// or drops its last clone fails the group at once, and one that is silent does so after 10 seconds.
#[derive(Clone)]
pub struct Group {
    member: Arc<Member>,
    collective: Option<Arc<dyn Collective>>,
}

/// Ends the group when the last handle is dropped. The links themselves live on in their threads.
struct Member(Arc<Links>);

impl Drop for Member {
    fn drop(&mut self) {
        self.0.end(Err(format!("rank {} has left", self.0.rank)));
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("ranks", &self.ranks()).finish()
    }
}

impl Group {
    /// Is rank 0 of up to 64, and waits up to five minutes for the others to [join](Self::join).
    pub fn lead(listener: TcpListener, ranks: usize) -> Result<Self> {
        let group = Self::new(0, ranks)?;
        group.all_or_none(|| meeting::gather(&listener, group.links()))?;
        Ok(group)
    }

    /// Is one of the ranks from 1 on, and waits up to five minutes for rank 0 and all the others.
    pub fn join(leader: impl ToSocketAddrs, rank: usize, ranks: usize) -> Result<Self> {
        CHECK.that(
            (1..ranks).contains(&rank),
            "a joining rank",
            rank,
            format_args!("more than 0 and less than {ranks}"),
        )?;
        let group = Self::new(rank, ranks)?;
        group.all_or_none(|| meeting::attend(leader, group.links()))?;
        Ok(group)
    }

    fn new(rank: usize, ranks: usize) -> Result<Self> {
        CHECK.that(
            (1..=MAX_RANKS).contains(&ranks),
            "the number of ranks",
            ranks,
            format_args!("1 to {MAX_RANKS}"),
        )?;
        Ok(Self { member: Member(Links::new(rank, ranks).into()).into(), collective: None })
    }

    /// Sums in this way. Without one, only tensors on the CPU can be summed, through rank 0.
    pub fn with_collective(self, collective: impl Collective) -> Result<Self> {
        let collective: Arc<dyn Collective> = Arc::new(collective);
        let watched = Arc::downgrade(&collective);
        self.on_failure(move || {
            watched.upgrade().iter().for_each(|collective| collective.abort())
        })?;
        Ok(Self { collective: Some(collective), ..self })
    }

    /// Sums with NCCL, on this rank's GPU. Every rank must call it.
    #[cfg(feature = "nccl")]
    pub fn with_nccl(self, device: &candle_core::Device) -> Result<Self> {
        let nccl = self.all_or_none(|| nccl::connect(&self, device.as_cuda_device()?))?;
        self.with_collective(nccl)
    }

    /// This one's number, from 0.
    pub fn rank(&self) -> usize {
        self.links().rank
    }

    /// How many there are.
    pub fn ranks(&self) -> usize {
        self.links().ranks
    }

    /// The sum of every rank's `part`, which is f32, f16 or bf16. All must call this in the same
    /// order, with the same shape, and from one thread at a time.
    pub fn sum(&self, part: &Tensor) -> Result<Tensor> {
        let _span = tracing::trace_span!("all_reduce").entered();
        self.all_or_none(|| {
            let dtype = part.dtype();
            CHECK.that(
                matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
                "the dtype",
                dtype,
                "F32, F16 or BF16",
            )?;
            self.collective.as_ref().map_or_else(|| self.sum_on_host(part), |own| own.sum(part))
        })
    }

    fn sum_on_host(&self, part: &Tensor) -> Result<Tensor> {
        if !part.device().is_cpu() {
            bail!("ranks on GPUs need Group::with_nccl, which comes with the feature `nccl`");
        }
        let values = part.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        let add = |total: &mut [u8], other: &[u8]| {
            for (total, other) in total.as_chunks_mut().0.iter_mut().zip(other.as_chunks().0) {
                *total = (f32::from_le_bytes(*total) + f32::from_le_bytes(*other)).to_le_bytes();
            }
        };
        let total = self
            .links()
            .reduce(values.iter().flat_map(|value| value.to_le_bytes()).collect(), add)?;
        let total = total.as_chunks().0.iter().copied().map(f32::from_le_bytes);
        Tensor::from_iter(total, part.device())?.reshape(part.shape())?.to_dtype(part.dtype())
    }

    /// Ends the group in good order. An engine does this when it is dropped.
    pub fn finish(&self) {
        self.links().end(Ok(()));
    }

    /// Ends the group, and tells every rank why. Only the first ending counts.
    pub fn fail(&self, cause: impl std::fmt::Display) {
        self.links().end(Err(format!("rank {} failed: {cause}", self.rank())));
    }

    /// Waits until the group has ended, and returns why if it failed.
    pub fn wait(&self) -> Result<()> {
        self.links().wait()
    }

    fn links(&self) -> &Arc<Links> {
        &self.member.0
    }

    /// Fails the group if `work` fails or panics, as the others would wait for this rank for ever.
    pub(crate) fn all_or_none<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)) {
            Ok(Ok(result)) => Ok(result),
            Ok(Err(error)) => {
                // Another rank's failure is then the cause of this one.
                self.check()?;
                let cause = without_backtrace(error);
                self.fail(&cause);
                Err(Error::Msg(cause))
            }
            Err(panic) => {
                self.fail("it panicked");
                std::panic::resume_unwind(panic)
            }
        }
    }

    /// An error once the group has failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.links().check()
    }

    pub(crate) fn on_failure(&self, react: impl FnOnce() + Send + 'static) -> Result<()> {
        let links = self.links().clone();
        links::spawn(move || links.wait().map_err(|_| react()))
    }

    /// Marks the group as serving an engine. The messages of a second engine would mix with the
    /// first's.
    pub(crate) fn claim(&self) -> Result<()> {
        match self.links().is_claimed.swap(true, std::sync::atomic::Ordering::Relaxed) {
            true => bail!("a group can serve only one engine"),
            false => Ok(()),
        }
    }

    /// From rank 0 to all the others.
    pub(crate) fn send(&self, message: &impl Serialize) -> Result<()> {
        self.links().send(&serde_json::to_vec(message).map_err(Error::wrap)?)
    }

    /// The next that rank 0 sent, or `None` once the group has finished.
    pub(crate) fn next<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let parse =
            |bytes: Vec<u8>| serde_json::from_slice(&bytes).map_err(|_| links::out_of_step());
        self.links().next(0)?.map(parse).transpose()
    }

    /// Rank 0's value, on every rank.
    pub(crate) fn share<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<T> {
        match self.rank() {
            0 => self.send(&own).map(|()| own),
            _ => self.next()?.ok_or_else(links::finished),
        }
    }

    /// The least of the ranks' values, once all have come this far.
    pub(crate) fn least(&self, own: usize) -> Result<usize> {
        // Big-endian bytes are ordered as their numbers are.
        let keep_less = |least: &mut [u8], other: &[u8]| {
            if *other < *least {
                least.copy_from_slice(other);
            }
        };
        let least = self.links().reduce((own as u64).to_be_bytes().into(), keep_less)?;
        Ok(least.iter().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }
}
