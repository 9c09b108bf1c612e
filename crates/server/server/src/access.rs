//! Each key gets its own tokens for a sandbox, so that they, and the streams that they opened, end with the key.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use cofferdam_state::random_hex;
use cofferdam_wire::Result;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::watch;

use crate::quota::Account;
use crate::reply::{Answer, Refusal};
use crate::state::{Sandbox, Server, lock};

/// How long a node waits to hear of a key that a gateway already knows.
const KEY_DELAY: Duration = Duration::from_secs(2);

/// It is stored, so fields are only added.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Tokens {
    /// The hashes of the keys that may have been given them. That is one, unless they are from a database of version 1.
    pub keys: Vec<String>,
    pub access: String,
    pub traffic: String,
}

impl Tokens {
    pub fn new(key: &str) -> Result<Self> {
        Ok(Self { keys: vec![key.into()], access: random_hex(16)?, traffic: random_hex(16)? })
    }
}

/// The tenant and the keys on which a request's right rests.
pub(crate) type Holder = (String, Vec<String>);

/// The holders that have streams open. A sender is dropped when its holder's right ends.
#[derive(Default)]
pub(crate) struct Streams(Mutex<BTreeMap<Holder, watch::Sender<()>>>);

impl Server {
    /// False too if it cannot be told.
    pub fn has_key(&self, tenant: &str, hash: &str) -> bool {
        match &self.member {
            Some(member) => lock(&member.keys).tenant_of(hash).is_some_and(|owner| owner == tenant),
            None => lock(&self.keys).tenant_of(hash).is_ok_and(|owner| owner.as_deref() == Some(tenant)),
        }
    }

    pub fn has_keys(&self, tenant: &str, hashes: &[String]) -> bool {
        !hashes.is_empty() && hashes.iter().all(|hash| self.has_key(tenant, hash))
    }

    /// Tokens that are given before a node knows their key would not work.
    pub fn await_key(&self, Account { tenant, key, .. }: &Account) -> Answer<()> {
        let deadline = Instant::now() + KEY_DELAY;
        while !self.has_key(tenant, key) {
            if self.member.is_none() {
                return Err(Refusal::unknown_key(""));
            } else if Instant::now() > deadline {
                return Err(Refusal(503, "the node has not heard of this key yet; try again".into()));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// The key's own tokens, which are made if need be. Hold the sandbox's turn.
    pub fn tokens_for(&self, sandbox: &Sandbox, Account { tenant, key, .. }: &Account) -> Result<Tokens> {
        let mut all = sandbox.look(|facts| facts.tokens.clone());
        if let Some(own) = all.iter().find(|tokens| tokens.keys == [key.as_str()]) {
            return Ok(own.clone());
        }
        let own = Tokens::new(key)?;
        all.retain(|tokens| self.has_keys(tenant, &tokens.keys));
        all.push(own.clone());
        self.change(sandbox, |facts| facts.tokens = all).map(|()| own)
    }

    /// Version 1 of the database did not say which key had a sandbox's tokens, so they end with any that exists now.
    pub fn bind_tokens(&self, sandbox: &Sandbox) -> Result<()> {
        let (tenant, mut all) = sandbox.look(|facts| (facts.build.tenant.clone(), facts.tokens.clone()));
        let Some(unbound) = all.iter_mut().find(|tokens| tokens.keys.is_empty()) else { return Ok(()) };
        unbound.keys = match &self.member {
            Some(member) => lock(&member.keys).hashes_of(&tenant),
            None => lock(&self.keys).hashes_of(&tenant)?,
        };
        all.retain(|tokens| !tokens.keys.is_empty());
        self.change(sandbox, |facts| facts.tokens = all)
    }

    /// It closes once one of the holder's keys is revoked.
    pub fn watch_right(&self, holder: Holder) -> watch::Receiver<()> {
        lock(&self.streams.0).entry(holder).or_default().subscribe()
    }

    pub fn end_revoked_streams(&self) {
        lock(&self.streams.0)
            .retain(|(tenant, keys), right| !right.is_closed() && self.has_keys(tenant, keys));
    }
}

/// A connection that fails from the moment that a right ends.
pub(crate) struct Revocable<T> {
    stream: T,
    /// It is `None` once it has been ready.
    end: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl<T: Unpin> Revocable<T> {
    pub fn new(stream: T, right: Option<watch::Receiver<()>>) -> Self {
        let end = async move {
            match right {
                Some(mut right) => _ = right.changed().await,
                None => std::future::pending().await,
            }
        };
        Self { stream, end: Some(Box::pin(end)) }
    }

    fn stream(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut T>> {
        self.end.take_if(|end| end.as_mut().poll(context).is_ready());
        let stream = self.end.is_some().then_some(Pin::new(&mut self.stream));
        stream.ok_or_else(|| io::Error::other("the key has been revoked"))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Revocable<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Revocable<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.stream(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
