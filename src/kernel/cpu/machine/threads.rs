//! Shares an op's tasks with helpers that stay awake from one op to the next.
//!
//! A decoded token is hundreds of ops of a few microseconds each, and waking a thread takes longer than one of
//! them. So a helper is a job on rayon's current pool that watches its caller's board for more work. The caller
//! takes tasks too, and never waits for a helper that has none, so a busy pool costs only its help.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// How long a helper waits for the next op.
const PATIENCE: Duration = Duration::from_micros(100);
/// After this long it goes back to the pool's queue, so that the pool's other jobs get a turn.
const SHIFT: Duration = Duration::from_millis(20);
/// Between these many looks at the board, a thread offers its core to any other that is ready.
const SPINS: usize = 64;

/// The bytes that one task of `zeroed` clears, which takes a few microseconds.
const ZEROED_BYTES: usize = 128 << 10;

type Work<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Board {
    /// A helper holds this to read for as long as it runs the work.
    work: RwLock<Option<Work<'static>>>,
    /// Counts the times that work was posted.
    round: AtomicUsize,
    helpers: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

thread_local! {
    static BOARD: Cell<Option<Arc<Board>>> = const { Cell::new(None) };
}

/// Runs every task, in any order and on any threads. Each thread that takes one makes its own `scratch`.
pub fn for_each<T: Send, S>(
    tasks: impl ExactSizeIterator<Item = T> + Send,
    scratch: impl Fn() -> S + Sync,
    run: impl Fn(&mut S, T) + Sync,
) {
    let (count, tasks) = (tasks.len(), Mutex::new(tasks));
    share(count, &|| {
        let (mut own, next) =
            (None, || tasks.lock().unwrap_or_else(PoisonError::into_inner).next());
        while let Some(task) = next() {
            run(own.get_or_insert_with(&scratch), task);
        }
    });
}

/// `vec![0; len]`, for a result that threads are about to fill. They share the zeroing and its page faults too.
pub fn zeroed<T: bytemuck::Zeroable + Clone + Send>(len: usize) -> Vec<T> {
    let each = ZEROED_BYTES / size_of::<T>();
    if len < 2 * each {
        return vec![T::zeroed(); len];
    }
    let mut all = Vec::with_capacity(len);
    let parts = all.spare_capacity_mut()[..len].chunks_mut(each);
    for_each(parts, || (), |(), part| part.iter_mut().for_each(|x| _ = x.write(T::zeroed())));
    // SAFETY: every element has just been written.
    unsafe { all.set_len(len) };
    all
}

/// Runs `work` here, and at the same time on whichever helpers come before it ends.
fn share(tasks: usize, work: Work) {
    if tasks <= 1 || rayon::current_num_threads() == 1 {
        return work();
    }
    let board = BOARD.take().unwrap_or_default();
    for _ in board.helpers.load(Ordering::Relaxed)..tasks.min(rayon::current_num_threads()) - 1 {
        let board = board.clone();
        board.helpers.fetch_add(1, Ordering::Relaxed);
        rayon::spawn(move || board.help());
    }
    // SAFETY: a helper uses the work only under the read lock, and it is taken off the board under the write
    // lock before this function returns or unwinds.
    board.post(Some(unsafe { std::mem::transmute::<Work, Work<'static>>(work) }));
    board.round.fetch_add(1, Ordering::Release);
    let outcome = catch_unwind(AssertUnwindSafe(work));
    board.post(None);
    let of_helper = board.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
    BOARD.set(Some(board));
    if let Some(panic) = outcome.err().or(of_helper) {
        resume_unwind(panic);
    }
}

/// Whether `is_ready` held within one burst of spinning.
fn spin(mut is_ready: impl FnMut() -> bool) -> bool {
    for _ in 0..SPINS {
        if is_ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    std::thread::yield_now();
    false
}

impl Board {
    /// Waits for the helpers' last tasks, without going to sleep.
    fn post(&self, work: Option<Work<'static>>) {
        while !spin(|| self.work.try_write().map(|mut posted| *posted = work).is_ok()) {}
    }

    fn help(&self) {
        let (start, mut seen) = (Instant::now(), 0);
        let mut last_worked = start;
        while last_worked.elapsed() < PATIENCE && last_worked - start < SHIFT {
            if !spin(|| self.round.load(Ordering::Acquire) != seen) {
                continue;
            }
            seen = self.round.load(Ordering::Acquire);
            if let Ok(posted) = self.work.try_read()
                && let Some(Err(panic)) = posted.map(|work| catch_unwind(AssertUnwindSafe(work)))
            {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
            last_worked = Instant::now();
        }
        self.helpers.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_threads(count: usize, body: impl FnOnce() + Send) {
        rayon::ThreadPoolBuilder::new().num_threads(count).build().unwrap().install(body);
    }

    #[test]
    fn every_task_runs_once_also_when_nested_and_from_many_callers() {
        let caller = || {
            for len in (0..2000).map(|round| round % 23) {
                let mut counts = vec![[0; 3]; len];
                for_each(
                    counts.iter_mut(),
                    || (),
                    |(), row| for_each(row.iter_mut(), || (), |(), count| *count += 1),
                );
                assert_eq!(counts, vec![[1; 3]; len]);
            }
        };
        for threads in [1, 2, 7] {
            on_threads(threads, || {
                rayon::scope(|scope| (0..3).for_each(|_| scope.spawn(|_| caller())))
            });
        }
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller() {
        on_threads(2, || {
            let caller = std::thread::current().id();
            let task = |(): &mut (), _| {
                std::thread::sleep(Duration::from_millis(1));
                assert_eq!(std::thread::current().id(), caller);
            };
            // No one round is sure to get a helper.
            assert!(
                (0..1000).any(
                    |_| catch_unwind(AssertUnwindSafe(|| for_each(0..9, || (), task))).is_err()
                )
            );
        });
    }
}
