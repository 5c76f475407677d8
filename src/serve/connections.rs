//! Accepts connections within the process's limit on open files, and closes those that are idle.

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use std::net::{SocketAddr, ToSocketAddrs};
use std::{pin::pin, sync::Arc, time::Duration};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::{sleep, timeout};

/// How long a connection may take over a request's headers, or lie idle between two requests.
const IDLE: Duration = Duration::from_secs(10);
/// When connections run short, one of this age is closed as soon as it is idle.
const IDLE_IN_A_CROWD: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(50);
const MAX_QUEUE: usize = 1 << 20;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// For the GPU's driver, the other ranks and the runtime.
const OTHER_FILES: usize = 128;
/// The connections that stay free of waiting answers, so that `/health` and a 429 get through.
const SPARE_CONNECTIONS: usize = 64;
/// Beyond the queue's. Each takes some memory.
const MAX_OTHER_CONNECTIONS: usize = 2048;

/// A socket that is listening, with as many connections as the process may have.
#[derive(Debug)]
pub struct Listener {
    socket: std::net::TcpListener,
    address: SocketAddr,
    connections: usize,
    queue: usize,
}

impl Listener {
    /// For up to `max_queue` answers that run, wait or are unread. It raises the process's limit on open
    /// files as far as it needs and may. Clients that come before the server runs wait for it.
    pub fn bind(address: impl ToSocketAddrs, max_queue: usize) -> std::io::Result<Self> {
        let (socket, wanted) =
            (std::net::TcpListener::bind(address)?, max_queue.clamp(1, MAX_QUEUE));
        // std's backlog is 128, and a client that finds it full tries again only after a second. The
        // system lowers this to its own limit.
        socket2::SockRef::from(&socket).listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        let most = wanted + MAX_OTHER_CONNECTIONS + OTHER_FILES;
        let files = most.min(rlimit::increase_nofile_limit(most as u64)? as usize);
        let connections = files - OTHER_FILES.min(files / 2);
        let queue = wanted.min(connections - SPARE_CONNECTIONS.min(connections / 2));
        Ok(Self { address: socket.local_addr()?, socket, connections, queue })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The length of the queue, which is less than was asked for if open files are short.
    pub fn queue(&self) -> usize {
        self.queue
    }

    /// Serves until `stopping` changes, and then until every request that has begun is answered.
    pub(super) async fn serve(
        self,
        router: Router,
        mut stopping: watch::Receiver<()>,
    ) -> std::io::Result<()> {
        let (listener, most) = (TcpListener::from_std(self.socket)?, self.connections);
        let (slots, crowded) = (Arc::new(Semaphore::new(most)), Arc::new(Notify::new()));
        let (for_connections, all_slots) = (stopping.clone(), slots.clone());
        let accepting = async move {
            loop {
                let Ok(Ok(slot)) = timeout(PAUSE, slots.clone().acquire_owned()).await else {
                    crowded.notify_waiters();
                    continue;
                };
                let Ok((stream, _)) = listener.accept().await else {
                    // Something else has used up the files, or the client has gone already.
                    crowded.notify_waiters();
                    sleep(PAUSE).await;
                    continue;
                };
                let served =
                    serve_one(stream, router.clone(), crowded.clone(), for_connections.clone());
                tokio::spawn(async move {
                    served.await;
                    drop(slot);
                });
            }
        };
        tokio::select! { () = accepting => (), _ = stopping.changed() => () }
        drop(all_slots.acquire_many(most as u32).await);
        Ok(())
    }
}

async fn serve_one(
    stream: TcpStream,
    router: Router,
    crowded: Arc<Notify>,
    mut stopping: watch::Receiver<()>,
) {
    // A token is a small write, which must not wait for the next.
    stream.set_nodelay(true).ok();
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_HEADER_BYTES);
    let mut connection =
        pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    let in_the_way = async {
        sleep(IDLE_IN_A_CROWD).await;
        crowded.notified().await
    };
    tokio::select! {
        _ = connection.as_mut() => return,
        () = in_the_way => (),
        _ = stopping.changed() => (),
    }
    connection.as_mut().graceful_shutdown();
    connection.await.ok();
}
