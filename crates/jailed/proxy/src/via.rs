//! An upstream proxy, as many companies have.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use cofferdam_policy::{Destination, Host, Rule};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_HEAD_BYTES: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
pub struct Via {
    pub(crate) server: Destination,
    pub(crate) authorization: Option<String>,
    except: Vec<Rule>,
}

impl Via {
    /// The credentials are as a URL has them.
    pub fn new(server: Destination, credentials: Option<&str>, except: Vec<Rule>) -> Self {
        let encode =
            |text| BASE64_STANDARD.encode(percent_encoding::percent_decode_str(text).collect::<Vec<_>>());
        Self { server, authorization: credentials.map(|text| format!("Basic {}", encode(text))), except }
    }

    pub(crate) fn covers(&self, host: &Host) -> bool {
        !self.except.iter().any(|rule| rule.covers_host(host))
    }

    pub(crate) async fn open_tunnel(
        &self,
        stream: &mut TcpStream,
        destination: &Destination,
    ) -> io::Result<()> {
        let login = self
            .authorization
            .as_ref()
            .map(|value| format!("Proxy-Authorization: {value}\r\n"))
            .unwrap_or_default();
        stream
            .write_all(
                format!("CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n{login}\r\n").as_bytes(),
            )
            .await?;
        // A byte at a time, since what follows the head is the server's.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && !head.ends_with(b"\n\n") {
            if head.len() == MAX_HEAD_BYTES {
                return Err(io::Error::other("its answer is too long"));
            }
            head.push(stream.read_u8().await?);
        }
        match String::from_utf8_lossy(&head).split_whitespace().nth(1).and_then(|status| status.parse().ok())
        {
            Some(200..300) => Ok(()),
            Some(status @ (401 | 407)) => {
                Err(io::Error::other(format!("it answered {status}; check the user and password in its URL")))
            }
            Some(status) => Err(io::Error::other(format!("it answered {status}"))),
            None::<u16> => Err(io::Error::other("its answer is not HTTP")),
        }
    }
}
