//! How ranks find each other: each connects to rank 0 and says who it is.

use super::links::{self, Links, SILENCE};
use candle_core::{Result, bail};
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(10);
/// A greeting is this, the version, the rank and the number of ranks, padded with spaces.
const NAME: &str = "candle-fused";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const GREETING_BYTES: usize = 64;

/// `None` for a stranger, such as a health check.
fn read_greeting(mut stream: &TcpStream) -> Option<(String, usize, usize)> {
    let mut bytes = [0; GREETING_BYTES];
    stream.set_nonblocking(false).and(stream.set_read_timeout(Some(SILENCE / 4))).ok()?;
    stream.read_exact(&mut bytes).ok()?;
    let words = Vec::from_iter(str::from_utf8(&bytes).ok()?.split_whitespace());
    let [NAME, version, rank, ranks] = words[..] else { return None };
    Some((version.into(), rank.parse().ok()?, ranks.parse().ok()?))
}

pub fn gather(listener: &TcpListener, links: &Arc<Links>) -> Result<()> {
    listener.set_nonblocking(true)?;
    let (start, expected) = (Instant::now(), links.ranks);
    while let Some(missing) = (1..expected).find(|&rank| !links.has(rank)) {
        links.check()?;
        if start.elapsed() > PATIENCE {
            bail!("rank {missing} has not joined in {PATIENCE:?}");
        }
        let stream = match listener.accept() {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) =>
            {
                std::thread::sleep(PAUSE);
                continue;
            }
            accepted => accepted?.0,
        };
        let Some((version, rank, ranks)) = read_greeting(&stream) else { continue };
        let fault = if version != VERSION {
            format!("rank {rank} has version {version} of {NAME}, and rank 0 has {VERSION}")
        } else if ranks != expected || !(1..expected).contains(&rank) {
            format!("rank {rank} expects {ranks} ranks, and rank 0 expects {expected}")
        } else if links.has(rank) {
            format!("there are two of rank {rank}")
        } else {
            links.add(rank, stream)?;
            continue;
        };
        Links::turn_away(stream, &fault);
        bail!("{fault}");
    }
    links.send(&[])
}

pub fn attend(leader: impl ToSocketAddrs, links: &Arc<Links>) -> Result<()> {
    let (addresses, start) = (Vec::from_iter(leader.to_socket_addrs()?), Instant::now());
    // Rank 0 may not have started yet.
    let mut stream = loop {
        match addresses.iter().find_map(|address| TcpStream::connect_timeout(address, SILENCE).ok())
        {
            Some(stream) => break stream,
            None if start.elapsed() > PATIENCE => {
                bail!("rank 0 has not answered at {addresses:?} in {PATIENCE:?}")
            }
            None => std::thread::sleep(10 * PAUSE),
        }
    };
    let greeting = format!("{NAME} {VERSION} {} {}", links.rank, links.ranks);
    stream.write_all(format!("{greeting:GREETING_BYTES$}").as_bytes())?;
    links.add(0, stream)?;
    links.next(0)?.map(drop).ok_or_else(links::finished)
}
