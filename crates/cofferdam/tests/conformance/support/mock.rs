//! A web server on loopback that remembers what reached it.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

/// A loopback address that no other trial has, so that each can use ports such as 80.
pub fn unused_address() -> Ipv4Addr {
    static NEXT: AtomicU32 = AtomicU32::new(0x7f2a_0001);
    NEXT.fetch_add(1, Ordering::Relaxed).into()
}

pub struct Mock {
    pub address: Ipv4Addr,
    pub port: u16,
    seen: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Mock {
    /// Answers each connection's first bytes with "mock".
    pub fn start(address: Ipv4Addr, port: u16) -> Self {
        let listener = TcpListener::bind((address, port)).unwrap();
        let mock = Self { address, port: listener.local_addr().unwrap().port(), seen: Arc::default() };
        let seen = Arc::clone(&mock.seen);
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let mut seen = seen.lock().unwrap();
                let mut request = vec![0; 8192];
                let count = client.read(&mut request).unwrap_or(0);
                seen.push(request[..count].to_vec());
                let _ = client
                    .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\nConnection: close\r\n\r\nmock");
            }
        });
        mock
    }

    /// The first bytes of each connection so far.
    pub fn seen(&self) -> Vec<String> {
        self.seen.lock().unwrap().iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect()
    }
}
