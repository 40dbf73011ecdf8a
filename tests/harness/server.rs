//! A server on loopback that remembers what it heard.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Debug, Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: Vec<String>,
    pub body: String,
    pub bytes: Vec<u8>,
}

pub trait Duplex: Read + Write {}
impl<T: Read + Write> Duplex for T {}

pub struct Server {
    pub port: u16,
    /// How many were opened, and how many of them were closed.
    connections: Arc<[AtomicUsize; 2]>,
    requests: Arc<Mutex<Vec<Request>>>,
}

fn reply(stream: &mut dyn Duplex, found: Option<(&str, String)>) {
    let status = if found.is_some() {
        "200 OK"
    } else {
        "404 Not Found"
    };
    let (kind, body) = found.unwrap_or(("application/json", "{}".into()));
    let head = format!(
        "Content-Type: {kind}\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    let _ = stream.write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes());
}

impl Server {
    pub fn start() -> Self {
        Self::secure(None)
    }

    pub fn secure(tls: Option<Arc<ServerConfig>>) -> Self {
        Self::handling(tls, |_, stream| {
            reply(stream, Some(("text/plain", "served\n".into())));
        })
    }

    /// `answer` gives the content type and the body, or None for a 404.
    pub fn answering(
        tls: Option<Arc<ServerConfig>>,
        answer: impl Fn(&Request) -> Option<(&'static str, String)> + Send + Sync + 'static,
    ) -> Self {
        Self::handling(tls, move |request, stream| reply(stream, answer(request)))
    }

    /// One request for each connection, to which `handle` writes the whole reply.
    pub fn handling(
        tls: Option<Arc<ServerConfig>>,
        handle: impl Fn(&Request, &mut dyn Duplex) + Send + Sync + 'static,
    ) -> Self {
        let requests = Arc::new(Mutex::new(Vec::new()));
        let heard = requests.clone();
        let serve = move |stream: &mut dyn Duplex| {
            let Some(request) = Request::read(stream) else {
                return;
            };
            heard.lock().unwrap().push(request.clone());
            handle(&request, stream);
        };
        let server = Self::raw(move |mut stream| {
            let Some(config) = tls.clone() else {
                return serve(&mut stream);
            };
            let mut stream = StreamOwned::new(ServerConnection::new(config).unwrap(), stream);
            serve(&mut stream);
            stream.conn.send_close_notify();
            let _ = stream.conn.write_tls(&mut stream.sock);
        });
        Self { requests, ..server }
    }

    pub fn raw(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&listener, 2048).unwrap();
        let port = listener.local_addr().unwrap().port();
        let server = Self {
            port,
            connections: Arc::default(),
            requests: Arc::default(),
        };
        let connections = server.connections.clone();
        let serve = Arc::new(serve);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                connections[0].fetch_add(1, SeqCst);
                let connections = connections.clone();
                let serve = serve.clone();
                std::thread::spawn(move || (serve(stream), connections[1].fetch_add(1, SeqCst)));
            }
        });
        server
    }

    pub fn host(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.host())
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn paths(&self) -> Vec<String> {
        self.requests()
            .into_iter()
            .map(|request| request.path)
            .collect()
    }

    pub fn connections(&self) -> usize {
        self.connections[0].load(SeqCst)
    }

    pub fn open_connections(&self) -> usize {
        let closed = self.connections[1].load(SeqCst);
        self.connections() - closed
    }
}

impl Request {
    /// Empty if there is no such header.
    pub fn header(&self, name: &str) -> &str {
        let mut headers = self.headers.iter().filter_map(|line| line.split_once(':'));
        headers
            .find(|(own, _)| own.eq_ignore_ascii_case(name))
            .map_or("", |(_, value)| value.trim())
    }

    pub fn read(stream: &mut dyn Duplex) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let mut lines = (&mut reader)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty());
        let first = lines.next()?;
        let headers = lines.collect();
        let mut words = first.split(' ').map(String::from);
        let mut request = Self {
            method: words.next()?,
            path: words.next()?,
            headers,
            body: String::new(),
            bytes: Vec::new(),
        };
        while !request.header("transfer-encoding").is_empty() {
            let size = u64::from_str_radix(&(&mut reader).lines().next()?.ok()?, 16).ok()?;
            (&mut reader)
                .take(size)
                .read_to_end(&mut request.bytes)
                .ok()?;
            reader.read_line(&mut String::new()).ok()?;
            if size == 0 {
                break;
            }
        }
        reader
            .take(request.header("content-length").parse().unwrap_or(0))
            .read_to_end(&mut request.bytes)
            .ok()?;
        request.body = String::from_utf8_lossy(&request.bytes).into();
        Some(request)
    }
}
