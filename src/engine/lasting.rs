//! Threads that wait for another job when theirs is done, and so never end.
//!
//! NVIDIA's driver 580.178 can deadlock in its clean-up of a thread that has used CUDA, and then blocks the whole process's CUDA
//! calls. What sets that off is not known, but it has been seen only while several models were being loaded and dropped. So
//! engines, embedders and vision towers run on these. There are as many as were ever busy at once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, ThreadId};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Clone)]
struct Thread {
    name: &'static str,
    id: ThreadId,
    jobs: mpsc::Sender<Job>,
}

fn idle() -> MutexGuard<'static, Vec<Thread>> {
    static IDLE: Mutex<Vec<Thread>> = Mutex::new(Vec::new());
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Thread {
    fn idle_or_new(name: &'static str) -> std::io::Result<Self> {
        let mut idle = idle();
        if let Some(at) = idle.iter().rposition(|thread| thread.name == name) {
            return Ok(idle.remove(at));
        }
        let (jobs, inbox) = mpsc::channel::<Job>();
        let serve = move || inbox.into_iter().for_each(|job| job());
        let id = thread::Builder::new().name(name.into()).spawn(serve)?.thread().id();
        Ok(Self { name, id, jobs })
    }
}

#[derive(Debug)]
pub struct Running<T> {
    thread: ThreadId,
    outcome: async_channel::Receiver<thread::Result<T>>,
}

pub fn spawn<T: Send + 'static>(
    name: &'static str,
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<Running<T>> {
    let (thread, (done, outcome)) = (Thread::idle_or_new(name)?, async_channel::bounded(1));
    let Thread { id, jobs, .. } = thread.clone();
    let job = move || {
        let outcome = catch_unwind(AssertUnwindSafe(work));
        // This comes first, so that whoever waits for the outcome can have the thread next.
        idle().push(thread);
        done.try_send(outcome).ok();
    };
    jobs.send(Box::new(job)).map_err(|_| std::io::Error::other("a waiting thread has ended"))?;
    Ok(Running { thread: id, outcome })
}

impl<T> Running<T> {
    pub fn is_on_this_thread(&self) -> bool {
        self.thread == thread::current().id()
    }

    /// Waits until the work has ended and dropped all that it owned. An `Err` is its panic.
    pub fn join(self) -> thread::Result<T> {
        self.outcome.recv_blocking().unwrap_or_else(|closed| Err(Box::new(closed)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::{Arc, Barrier};

    #[test]
    fn jobs_run_side_by_side_and_leave_their_threads_to_the_next() {
        let round = |panics: bool| {
            let all = Arc::new(Barrier::new(3));
            let jobs = [(); 3].map(|()| {
                let all = all.clone();
                let work = move || {
                    all.wait();
                    assert!(!panics);
                };
                spawn("lasting", work).unwrap()
            });
            let threads = std::collections::HashSet::from(jobs.each_ref().map(|job| job.thread));
            assert_eq!(jobs.map(|job| job.join().is_err()), [panics; 3]);
            assert_eq!((Arc::strong_count(&all), threads.len()), (1, 3));
            threads
        };
        let first = round(false);
        assert_eq!([round(true), round(false)], [first.clone(), first]);
    }
}
