//! A server with a slow leak, which serves its own profile.
//!
//!     cargo run --release --features profile --example server
//!
//! `/` answers, and leaves a session behind. `/heap.svg` and `/heap.pprof` show what has been
//! allocated since the start and is still live. An argument chooses the port; 0 takes any.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use leakhound::{Checkpoint, Format};

#[global_allocator]
static ALLOC: leakhound::Tracker = leakhound::Tracker::new();

#[derive(Default)]
struct Server {
    sessions: BTreeMap<usize, Vec<u8>>,
    recent_paths: Vec<String>,
}

impl Server {
    /// The leak: nothing ever closes a session.
    #[inline(never)]
    fn open_session(&mut self) -> usize {
        self.sessions.insert(self.sessions.len(), vec![0; 256]);
        self.sessions.len()
    }

    #[inline(never)]
    fn log(&mut self, path: &str) {
        self.recent_paths.truncate(999);
        self.recent_paths.insert(0, format!("GET {path} from a client on the loopback interface"));
    }

    fn answer(&mut self, mut client: TcpStream, start: &Checkpoint) -> io::Result<()> {
        client.set_read_timeout(Some(Duration::from_secs(5)))?;
        let lines = BufReader::new((&client).take(8192)).lines();
        let head: Vec<String> =
            lines.map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or("/");
        self.log(path);
        let mut body = Vec::new();
        let content_type = match path {
            "/heap.svg" => {
                start.allocated_since().write(Format::Svg, &mut body).map(|()| "image/svg+xml")
            }
            "/heap.pprof" => start
                .allocated_since()
                .write(Format::Pprof, &mut body)
                .map(|()| "application/octet-stream"),
            _ => writeln!(body, "session {}", self.open_session()).map(|()| "text/plain"),
        }?;
        let head = format!(
            "HTTP/1.0 200 OK\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        client.write_all(&[head.into_bytes(), body].concat())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let port = std::env::args().nth(1).map_or(Ok(7878), |port| port.parse())?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    println!("listening on http://{}/", listener.local_addr()?);
    let (mut server, start) = (Server::default(), Checkpoint::now());
    for client in listener.incoming() {
        if let Err(error) = client.and_then(|client| server.answer(client, &start)) {
            eprintln!("a request failed: {error}");
        }
    }
    Ok(())
}
