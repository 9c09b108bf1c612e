//! Copies a tunnel's bytes, each way.

use std::future::poll_fn;
use std::io;
use std::io::{PipeReader, PipeWriter};
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::task::{Context, Poll};

use rustix::pipe::{SpliceFlags, fcntl_setpipe_size, splice};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::meter::Upstream;
use crate::secrets::Scanner;

/// A buffer starts small, and grows for a stream that fills it.
const BUFFER_BYTES: std::ops::RangeInclusive<usize> = 8 << 10..=128 << 10;
/// A download that has come this far goes through a pipe, which saves two copies.
const BULK_BYTES: usize = 1 << 20;
/// It gives its pipe back after this long at rest, since pipes count against the user's allowance of pages.
const PIPE_REST: std::time::Duration = std::time::Duration::from_secs(1);
/// Each takes two descriptors.
static PIPES: Semaphore = Semaphore::const_new(8);

struct Pipe(
    PipeReader,
    PipeWriter,
    #[expect(dead_code, reason = "it is only held")] SemaphorePermit<'static>,
);

impl Pipe {
    fn open() -> Option<Self> {
        let (permit, (reader, writer)) = (PIPES.try_acquire().ok()?, io::pipe().ok()?);
        // Past the user's allowance of pages, a pipe is too small to gain anything.
        fcntl_setpipe_size(&writer, BULK_BYTES).ok().map(|_| Self(reader, writer, permit))
    }
}

pub(crate) struct Relay {
    upstream: Mutex<Upstream>,
    pub has_moved: AtomicBool,
}

impl Relay {
    pub fn new(upstream: Upstream) -> Self {
        Self { upstream: Mutex::new(upstream), has_moved: false.into() }
    }

    async fn poll<T>(&self, mut poll: impl FnMut(Pin<&mut Upstream>, &mut Context<'_>) -> Poll<T>) -> T {
        poll_fn(|context| {
            poll(Pin::new(&mut self.upstream.lock().unwrap_or_else(PoisonError::into_inner)), context)
        })
        .await
    }

    pub async fn send(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let count = self.poll(|upstream, context| upstream.poll_write(context, bytes)).await?;
            bytes = bytes.get(count..).filter(|_| count > 0).ok_or(io::ErrorKind::WriteZero)?;
        }
        Ok(())
    }

    /// `buffer` is what the client has sent already.
    pub async fn upload(
        &self,
        mut client: ReadHalf<'_>,
        mut buffer: Vec<u8>,
        mut scanner: Option<Scanner>,
    ) -> io::Result<()> {
        loop {
            scanner.iter_mut().for_each(|scanner| scanner.scan(&buffer));
            self.send(&buffer).await?;
            if buffer.len() == buffer.capacity() && buffer.len() < *BUFFER_BYTES.end() {
                buffer = Vec::with_capacity((buffer.len() * 2).max(*BUFFER_BYTES.start()));
            }
            buffer.clear();
            if client.read_buf(&mut buffer).await? == 0 {
                return self.poll(AsyncWrite::poll_shutdown).await;
            }
            self.has_moved.store(true, Ordering::Relaxed);
        }
    }

    pub async fn download(&self, mut client: WriteHalf<'_>) -> io::Result<()> {
        let (mut buffer, mut total, mut pipe) = (vec![0; *BUFFER_BYTES.start()], 0, None);
        loop {
            // Only a read waits, finds the end, and steps over urgent data.
            let mut read = ReadBuf::new(&mut buffer);
            let has_pipe = pipe.is_some();
            tokio::select! {
                biased;
                ended = self.poll(|upstream, context| upstream.poll_read(context, &mut read)) => ended?,
                () = async { tokio::time::sleep(PIPE_REST).await }, if has_pipe => {
                    (total, pipe) = (0, None);
                    continue;
                }
            }
            let count = read.filled().len();
            if count == 0 {
                return client.shutdown().await;
            }
            self.has_moved.store(true, Ordering::Relaxed);
            client.write_all(&buffer[..count]).await?;
            total = BULK_BYTES.min(total + count);
            if total == BULK_BYTES && pipe.is_none() {
                (total, pipe) = (0, Pipe::open());
            }
            match &pipe {
                Some(pipe) => {
                    buffer.truncate(*BUFFER_BYTES.start());
                    self.pour(pipe, &client).await?;
                }
                None if count == buffer.len() => buffer.resize((2 * count).min(*BUFFER_BYTES.end()), 0),
                None => {}
            }
        }
    }

    /// Moves whatever has arrived.
    async fn pour(&self, Pipe(reader, writer, _): &Pipe, client: &WriteHalf<'_>) -> io::Result<()> {
        loop {
            let mut left = self
                .poll(|mut upstream, context| upstream.splice(context, writer, BULK_BYTES).into())
                .await?;
            if left == 0 {
                return Ok(());
            }
            while left > 0 {
                let pass = || Ok(splice(reader, None, client.as_ref(), None, left, SpliceFlags::NONBLOCK)?);
                let count = client.as_ref().async_io(Interest::WRITABLE, pass).await?;
                left = left.checked_sub(count).filter(|_| count > 0).ok_or(io::ErrorKind::WriteZero)?;
                self.has_moved.store(true, Ordering::Relaxed);
            }
            tokio::task::coop::consume_budget().await;
        }
    }
}
