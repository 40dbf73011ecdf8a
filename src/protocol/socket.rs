//! Reaches a session from another process: one line of JSON each way. The socket and its token live in the
//! store, out of the sandbox's reach.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::attach::Line;
use super::link::Service;
use super::message::{Command, Overview, Reply, VERSION};
use crate::approvals::{Answer, Approval, Ask};
use crate::changes::undo::Plan;
use crate::error::{Context, Error, Result};
use crate::event::{Access, Grant, SessionId};
use crate::timeline::Store;

/// In place of a command, of any version. The connection then becomes a `Line`.
const ATTACH: &str = "Attach";
const MAX_MESSAGE_BYTES: u64 = 256 << 20;
/// Further clients wait their turn.
const MAX_CLIENTS: usize = 16;
const GLANCE_TIME: Duration = Duration::from_millis(300);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// The command is left unparsed until the version is known.
#[derive(Serialize, Deserialize)]
struct Request {
    version: u32,
    token: String,
    command: serde_json::Value,
}

impl Request {
    fn check(&self, token: &str) -> Result<()> {
        // Hashes compare in constant time.
        if blake3::hash(self.token.as_bytes()) != blake3::hash(token.as_bytes()) {
            return Err(Error::new("wrong control token"));
        }
        Ok(())
    }

    fn open(self, token: &str) -> Result<Command> {
        self.check(token)?;
        if self.version != VERSION {
            let cause = format!(
                "the session speaks version {VERSION} of the protocol, and this chiton {}",
                self.version
            );
            return Err(Error::new(cause)
                .hint("use the chiton that started the session, or end the session first"));
        }
        serde_json::from_value(self.command).context("the session does not know this command")
    }
}

fn token_path(store: &Store, session: &SessionId) -> PathBuf {
    store.run_folder().join(format!("{session}.token"))
}

/// Runs `use_path` on a name for the socket that is short enough however deep the store lies.
fn with_socket<T>(
    store: &Store,
    session: &SessionId,
    use_path: impl FnOnce(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let folder = std::fs::File::open(store.run_folder())?;
    use_path(format!("{}/{session}.sock", crate::os::link_to(&folder)).into())
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

fn receive<T: DeserializeOwned>(stream: impl Read, limit: u64) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(limit)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

/// The session's end. Dropping it takes the socket and the token away.
pub struct Server {
    store: Arc<Store>,
    session: SessionId,
}

impl Server {
    pub fn start(store: Arc<Store>, session: SessionId, service: Arc<dyn Service>) -> Result<Self> {
        const STEP: &str = "cannot open the control socket";
        let token = hex::encode(crate::sync::random::<16>().context(STEP)?);
        let file = std::fs::File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(token_path(&store, &session));
        file.and_then(|mut file| file.write_all(token.as_bytes()))
            .context(STEP)?;
        let listener = with_socket(&store, &session, UnixListener::bind).context(STEP)?;
        std::thread::spawn(move || accept(&listener, &service, &token));
        Ok(Self { store, session })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = with_socket(&self.store, &self.session, std::fs::remove_file);
        let _ = std::fs::remove_file(token_path(&self.store, &self.session));
    }
}

/// Each client gets a thread, so that an answer does not wait behind a long undo.
fn accept(listener: &UnixListener, service: &Arc<dyn Service>, token: &str) {
    let clients = Arc::new(());
    for stream in listener.incoming().flatten() {
        let (service, token, client) = (service.clone(), token.to_owned(), clients.clone());
        let work = move || {
            // A client that goes away has nobody to be told.
            let _ = serve(&stream, &*service, &token);
            drop(client);
        };
        if Arc::strong_count(&clients) > MAX_CLIENTS {
            work();
        } else {
            std::thread::spawn(work);
        }
    }
}

fn serve(stream: &UnixStream, service: &dyn Service, token: &str) -> io::Result<()> {
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let request: Request = receive(stream, MAX_MESSAGE_BYTES)?;
    if request.command == ATTACH {
        let door = request.check(token).and_then(|()| service.door());
        send(stream, &door.as_ref().map(|_| Reply::Done))?;
        if let Ok(enter) = door {
            enter(Line(stream.try_clone()?));
        }
        return Ok(());
    }
    send(
        stream,
        &request
            .open(token)
            .and_then(|command| service.execute(command)),
    )
}

/// A client's end.
pub struct Remote<'a> {
    pub store: &'a Store,
    pub session: &'a SessionId,
}

impl Remote<'_> {
    pub fn execute(&self, command: Command) -> Result<Reply> {
        Ok(self.exchange(&command, None)?.0)
    }

    /// For a list of sessions, which one that has been stopped must not hold up.
    pub fn overview(&self) -> Result<Overview> {
        match self.exchange(&Command::Overview, Some(GLANCE_TIME))?.0 {
            Reply::Overview(overview) => Ok(overview),
            _ => Err(self.wrong_reply()),
        }
    }

    /// The session now waits for `Line::send_tty`.
    pub fn attach(&self) -> Result<Line> {
        let (_, stream) = self.exchange(&ATTACH, Some(CLIENT_TIMEOUT))?;
        Ok(Line(stream))
    }

    fn exchange(
        &self,
        command: &impl Serialize,
        limit: Option<Duration>,
    ) -> Result<(Reply, UnixStream)> {
        let exchange = || {
            let token = std::fs::read_to_string(token_path(self.store, self.session))?;
            let stream = with_socket(self.store, self.session, UnixStream::connect)?;
            stream.set_read_timeout(limit)?;
            send(
                &stream,
                &Request {
                    version: VERSION,
                    token,
                    command: serde_json::to_value(command)?,
                },
            )?;
            let reply = receive::<Result<Reply>>(&stream, MAX_MESSAGE_BYTES)?;
            io::Result::Ok(reply.map(|reply| (reply, stream)))
        };
        let hint = "it may have ended, or be of an older chiton; `chiton sessions` shows which are running";
        exchange()
            .context(format_args!("cannot reach session {}", self.session))
            .map_err(|error| error.hint(hint))?
    }

    pub fn pending(&self) -> Result<Vec<Ask>> {
        match self.execute(Command::Pending)? {
            Reply::Asks(asks) => Ok(asks),
            _ => Err(self.wrong_reply()),
        }
    }

    pub fn answer(&self, ask: &str, answer: Answer) -> Result<Vec<Grant>> {
        let ssh_agent = std::env::var_os("SSH_AUTH_SOCK").map(PathBuf::from);
        self.grants_from(Command::Answer(ask.into(), answer, ssh_agent))
    }

    pub fn grant(&self, access: Access, approval: Approval) -> Result<Vec<Grant>> {
        self.grants_from(Command::Grant(access, approval))
    }

    pub fn grants(&self) -> Result<Vec<Grant>> {
        self.grants_from(Command::Grants)
    }

    pub fn revoke(&self, id: &str) -> Result<bool> {
        match self.execute(Command::Revoke(id.into()))? {
            Reply::Found(was_found) => Ok(was_found),
            _ => Err(self.wrong_reply()),
        }
    }

    /// For a command that gives a plan.
    pub fn plan_from(&self, command: Command) -> Result<Plan> {
        match self.execute(command)? {
            Reply::Plan(plan) => Ok(*plan),
            _ => Err(self.wrong_reply()),
        }
    }

    fn grants_from(&self, command: Command) -> Result<Vec<Grant>> {
        match self.execute(command)? {
            Reply::Grants(grants) => Ok(grants),
            _ => Err(self.wrong_reply()),
        }
    }

    fn wrong_reply(&self) -> Error {
        Error::new(format!(
            "session {} gave a reply of the wrong kind",
            self.session
        ))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TOKEN: &str = "the token";
    const LIMIT: u64 = 200;

    fn read(bytes: &[u8]) -> Option<Result<Command>> {
        Some(receive::<Request>(bytes, LIMIT).ok()?.open(TOKEN))
    }

    fn line(version: u32, token: &str, command: &str) -> String {
        format!("{{\"version\":{version},\"token\":\"{token}\",\"command\":{command}}}\n")
    }

    #[test]
    fn another_version_is_told_what_to_do_before_its_command_is_read() {
        let error = read(line(VERSION + 1, TOKEN, "\"Newer\"").as_bytes())
            .unwrap()
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("use the chiton that started the session"),
            "{error}"
        );
        assert!(matches!(
            read(line(VERSION, TOKEN, "\"Settle\"").as_bytes()),
            Some(Ok(Command::Settle))
        ));
    }

    proptest! {
        #![proptest_config(crate::testing::config(256))]

        #[test]
        fn any_bytes_give_an_error_or_a_command_that_had_the_token(
            command in prop::sample::select(&[
                r#""Pending""#,
                r#"{"Answer":["a-1",{"Allow":{"pattern":null,"term":"Once"}},null]}"#,
                r#"{"Block":{"host":"a.test","port":443}}"#,
                r#"{"Why":"/a"}"#,
            ][..]),
            padding in 0..LIMIT as usize,
            edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..3),
        ) {
            let mut bytes = line(VERSION, TOKEN, &format!("{:padding$}{command}", "")).into_bytes();
            for (place, byte) in edits {
                let at = place.index(bytes.len());
                bytes[at] = byte;
            }
            if let Some(Ok(_)) = read(&bytes) {
                prop_assert!(bytes.len() as u64 <= LIMIT + 1);
                prop_assert!(memchr::memmem::find(&bytes, TOKEN.as_bytes()).is_some());
            }
        }
    }
}
