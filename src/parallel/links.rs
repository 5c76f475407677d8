//! The TCP connections between rank 0 and each other rank.
//!
//! A frame is its kind, its length in eight bytes, and its content. Each connection has a thread that
//! reads and one that sends heartbeats, so a loss is noticed however busy or idle the ranks are.

use candle_core::{Error, Result};
use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const HEARTBEAT: Duration = Duration::from_secs(1);
pub const SILENCE: Duration = Duration::from_secs(10);

const BEAT: u8 = 1;
const DATA: u8 = 2;
const FINISH: u8 = 3;
const FAILURE: u8 = 4;

type Ending = std::result::Result<(), String>;

pub struct Links {
    pub rank: usize,
    pub ranks: usize,
    pub is_claimed: AtomicBool,
    state: Mutex<State>,
    has_changed: Condvar,
    /// Held during a broadcast, so that a rank which exits on getting its result can't end the
    /// group before the others have theirs.
    broadcast: Mutex<()>,
}

struct State {
    /// By rank, as are the inboxes.
    links: Vec<Option<Arc<Link>>>,
    inboxes: Vec<VecDeque<Vec<u8>>>,
    ending: Option<Ending>,
}

struct Link {
    stream: TcpStream,
    /// Keeps a frame in one piece.
    writing: Mutex<()>,
}

pub fn out_of_step() -> Error {
    Error::Msg("the ranks are out of step: each must do the same things in the same order".into())
}

pub fn finished() -> Error {
    Error::Msg("the group of ranks has finished".into())
}

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name("ranks".into()).spawn(work)?;
    Ok(())
}

impl Link {
    fn write(&self, kind: u8, content: &[u8]) -> io::Result<()> {
        let frame = [&[kind][..], &(content.len() as u64).to_le_bytes(), content].concat();
        let _turn = self.writing.lock();
        (&self.stream).write_all(&frame)
    }

    fn close(&self, ending: &Ending) {
        match ending {
            Ok(()) => self.write(FINISH, &[]).ok(),
            Err(cause) => self.write(FAILURE, cause.as_bytes()).ok(),
        };
        self.stream.shutdown(Shutdown::Write).ok();
    }
}

fn read_frame(reader: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let (mut header, mut content) = ([0; 9], Vec::new());
    reader.read_exact(&mut header)?;
    let [kind @ BEAT..=FAILURE, len @ ..] = header else {
        return Err(ErrorKind::InvalidData.into());
    };
    let len = u64::from_le_bytes(len);
    let is_whole = reader.take(len).read_to_end(&mut content)? as u64 == len;
    is_whole.then_some((kind, content)).ok_or(ErrorKind::UnexpectedEof.into())
}

fn loss(rank: usize, error: &io::Error) -> String {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            format!("rank {rank} has been silent for {SILENCE:?}")
        }
        ErrorKind::InvalidData => format!("what answers as rank {rank} is some other program"),
        _ => format!("rank {rank} is gone"),
    }
}

impl Links {
    pub fn new(rank: usize, ranks: usize) -> Self {
        let state =
            State { links: vec![None; ranks], inboxes: vec![VecDeque::new(); ranks], ending: None };
        Self {
            rank,
            ranks,
            is_claimed: false.into(),
            state: state.into(),
            has_changed: Condvar::new(),
            broadcast: Mutex::new(()),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn state_when(&self, mut is_ready: impl FnMut(&State) -> bool) -> MutexGuard<'_, State> {
        self.has_changed
            .wait_while(self.state(), |state| !is_ready(state))
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has(&self, rank: usize) -> bool {
        self.state().links[rank].is_some()
    }

    pub fn add(self: &Arc<Self>, rank: usize, stream: TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE))?;
        stream.set_write_timeout(Some(SILENCE))?;
        let link = Arc::new(Link { stream, writing: Mutex::new(()) });
        self.state().links[rank] = Some(link.clone());
        let (links, beating) = (self.clone(), link.clone());
        spawn(move || {
            while links.state().ending.is_none() && beating.write(BEAT, &[]).is_ok() {
                std::thread::sleep(HEARTBEAT);
            }
        })?;
        let links = self.clone();
        spawn(move || links.listen(rank, &link))
    }

    /// Tells a rank why it cannot join.
    pub fn turn_away(stream: TcpStream, cause: &str) {
        Link { stream, writing: Mutex::new(()) }.close(&Err(cause.into()));
    }

    fn listen(&self, rank: usize, link: &Link) {
        let mut reader = BufReader::new(&link.stream);
        let ending = loop {
            match read_frame(&mut reader) {
                Ok((DATA, content)) => self.state().inboxes[rank].push_back(content),
                Ok((FINISH, _)) => break Ok(()),
                Ok((FAILURE, cause)) => break Err(String::from_utf8_lossy(&cause).into()),
                Ok(_) => continue,
                Err(error) => break Err(loss(rank, &error)),
            }
            self.has_changed.notify_all();
        };
        self.settle(ending);
        // The link is shut down first, as a write that is stuck on it would delay telling the other
        // ranks.
        link.stream.shutdown(Shutdown::Both).ok();
        self.tell();
    }

    /// Only the first ending counts.
    fn settle(&self, ending: Ending) {
        self.state().ending.get_or_insert(ending);
        self.has_changed.notify_all();
    }

    /// A link that is closed already takes nothing more.
    fn tell(&self) {
        let (_turn, state) = (self.broadcast.lock(), self.state());
        let (links, Some(ending)) = (state.links.clone(), state.ending.clone()) else { return };
        drop(state);
        links.iter().flatten().for_each(|link| link.close(&ending));
    }

    /// Returns once the others have been told, also of an earlier ending, so that the process may exit.
    pub fn end(&self, ending: Ending) {
        self.settle(ending);
        self.tell();
    }

    pub fn check(&self) -> Result<()> {
        self.state().ending.clone().unwrap_or(Ok(())).map_err(Error::Msg)
    }

    pub fn wait(&self) -> Result<()> {
        drop(self.state_when(|state| state.ending.is_some()));
        self.check()
    }

    /// To every rank that this one has a link with.
    pub fn send(&self, content: &[u8]) -> Result<()> {
        let (links, turn) = (self.state().links.clone(), self.broadcast.lock());
        let Some(broken) = links.iter().flatten().find(|link| link.write(DATA, content).is_err())
        else {
            return Ok(());
        };
        drop(turn);
        // Its reader may still find out why, and else ends the group now.
        broken.stream.shutdown(Shutdown::Read).ok();
        self.wait().and(Err(finished()))
    }

    /// `None` once the group has finished.
    pub fn next(&self, rank: usize) -> Result<Option<Vec<u8>>> {
        let is_ready = |state: &State| !state.inboxes[rank].is_empty() || state.ending.is_some();
        let content = self.state_when(is_ready).inboxes[rank].pop_front();
        content.map_or_else(|| self.check().map(|()| None), |content| Ok(Some(content)))
    }

    /// Rank 0 merges each rank's bytes into its own, in order, and all get the result.
    pub fn reduce(&self, mut own: Vec<u8>, merge: impl Fn(&mut [u8], &[u8])) -> Result<Vec<u8>> {
        let len = own.len();
        let from = |rank| match self.next(rank)?.ok_or_else(finished)? {
            bytes if bytes.len() == len => Ok(bytes),
            _ => Err(out_of_step()),
        };
        if self.rank > 0 {
            return self.send(&own).and_then(|()| from(0));
        }
        (1..self.ranks).try_for_each(|rank| from(rank).map(|other| merge(&mut own, &other)))?;
        self.send(&own).map(|()| own)
    }
}
