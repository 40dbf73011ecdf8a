//! A throw-away machine for one test: an ordinary user, a HOME, a project, and chiton on the PATH.

mod certificates;
pub mod issuer;
mod programs;
mod script;
mod server;
mod terminal;

use std::ffi::OsString;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Gid, Pid, Signal, Uid};
use serde_json::Value;

pub use certificates::Authority;
pub use script::Script;
pub use server::{Request, Server};
pub use terminal::{PREFIX, Terminal};

pub const SECRET: &str = "dummy-secret-7f3a";
/// Below HOME.
pub const STORE: &str = if cfg!(target_os = "linux") {
    ".local/share/chiton"
} else {
    "Library/Application Support/chiton"
};
const CONFIG: &str = if cfg!(target_os = "linux") {
    ".config/chiton"
} else {
    STORE
};
const NOBODY: u32 = 65534;
/// Only a failing test waits this long. It is enough for an emulated processor.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct World {
    pub root: PathBuf,
    pub home: PathBuf,
    pub workspace: PathBuf,
    pub env: Vec<(OsString, OsString)>,
}

#[cfg(not(target_os = "linux"))]
fn become_user(_id: u32) -> bool {
    assert!(
        !rustix::process::geteuid().is_root(),
        "run the tests as an ordinary user"
    );
    false
}

/// Each test has its own thread, and Linux keeps ids per thread. The saved id leaves a way back.
#[cfg(target_os = "linux")]
fn become_user(id: u32) -> bool {
    let user = Uid::from_raw(id);
    let group = Gid::from_raw(id);
    if rustix::thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT).is_err() {
        return false;
    }
    rustix::thread::set_thread_groups(&[]).unwrap();
    rustix::thread::set_thread_res_gid(group, group, group).unwrap();
    rustix::thread::set_thread_res_uid(user, user, Uid::ROOT).unwrap();
    true
}

/// Runs a step as whoever started the tests, who owns the checkout.
pub fn as_starter<T: Send>(step: impl FnOnce() -> T + Send) -> T {
    let run = || {
        become_user(0);
        step()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

impl World {
    pub fn new() -> Self {
        Self::under("/var/tmp")
    }

    pub fn under(folder: &str) -> Self {
        Self::build(folder, NOBODY)
    }

    /// With its HOME, and so its workspace and its store, on another disk.
    pub fn with_home_under(folder: &Path) -> Self {
        let mut world = Self::new();
        let old_home = world.home.clone();
        let home = tempfile::tempdir_in(folder).unwrap().keep();
        std::fs::copy(old_home.join(".gitconfig"), home.join(".gitconfig")).unwrap();
        world.workspace = home.join("project");
        world.home = home.clone();
        std::fs::create_dir(&world.workspace).unwrap();
        world.set("HOME", home);
        world
    }

    /// With the programs of `.ci/isolated` on its PATH. They call home, so there must be no network.
    pub fn with_installed_programs() -> Self {
        let devices = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
        let is_used = |line: &&str| {
            !line.trim_start().starts_with("lo:") && line.split_whitespace().nth(1) != Some("0")
        };
        assert_eq!(
            devices.lines().skip(2).find(is_used),
            None,
            "run these tests with .ci/isolated"
        );
        let mut world = Self::new();
        world.set(
            "PATH",
            format!("{}/bin:/usr/bin:/bin", world.root.display()),
        );
        for folder in &["node_modules/.bin", "python/bin"] {
            world.add_to_path(&installed().join(folder));
        }
        world
    }

    pub fn add_to_path(&mut self, folder: &Path) {
        let (_, path) = self.env.iter().find(|(name, _)| name == "PATH").unwrap();
        self.set("PATH", format!("{}:{}", folder.display(), path.display()));
    }

    /// For the tests of what chiton does when root starts it.
    pub fn of_root() -> Self {
        assert!(become_user(0), "this test must be started as root");
        Self::build("/var/tmp", 0)
    }

    fn build(folder: &str, user: u32) -> Self {
        let is_root = become_user(0);
        let root = tempfile::Builder::new()
            .prefix("chiton-test-")
            .tempdir_in(folder)
            .unwrap()
            .keep();
        let root = root.canonicalize().unwrap();
        let bin = root.join("bin");
        let home = root.join("home");
        programs::install(&bin);
        if is_root {
            for path in &[&root, &bin] {
                std::os::unix::fs::chown(path, Some(user), Some(user)).unwrap();
            }
            become_user(user);
        }
        let path = format!("{}:/usr/local/bin:/usr/bin:/bin", bin.display());
        let mut world = Self {
            workspace: home.join("project"),
            env: Vec::new(),
            home: home.clone(),
            root,
        };
        std::fs::create_dir_all(&world.workspace).unwrap();
        world.set("HOME", home);
        for (name, value) in [
            ("PATH", &*path),
            ("LANG", "C.UTF-8"),
            ("TERM", "xterm-256color"),
            ("SHELL", "/bin/bash"),
        ] {
            world.set(name, value);
        }
        world
            .env
            .extend(std::env::vars_os().filter(|(name, _)| name == "CHITON_LANDLOCK_ABI"));
        world.write(
            "~/.gitconfig",
            "[user]\nname = Test\nemail = test@example.test\n[init]\ndefaultBranch = main\n",
        );
        if is_on_a_machine() {
            world.config("");
        }
        world
    }

    pub fn set(&mut self, name: &str, value: impl Into<OsString>) {
        self.env.retain(|(old, _)| old != name);
        self.env.push((name.into(), value.into()));
    }

    /// Relative to the workspace, or with `~/` to HOME.
    pub fn path(&self, name: &str) -> PathBuf {
        name.strip_prefix("~/")
            .map_or_else(|| self.workspace.join(name), |rest| self.home.join(rest))
    }

    pub fn write(&self, name: &str, content: &str) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn config(&self, toml: &str) {
        let machine = if is_on_a_machine() {
            machine_config()
        } else {
            String::new()
        };
        self.write(
            &format!("~/{CONFIG}/config.toml"),
            &format!("{toml}{machine}"),
        );
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    pub fn command(&self, argv: &[&str]) -> Command {
        let argv = as_on_this_kernel(argv);
        let mut command = Command::new(&argv[0]);
        command
            .args(&argv[1..])
            .env_clear()
            .envs(self.env.iter().cloned())
            .current_dir(&self.workspace);
        command
    }

    pub fn start(&self, argv: &[&str]) -> Running {
        let [out, err] = [(); 2].map(|()| {
            tempfile::NamedTempFile::new_in(&self.root)
                .unwrap()
                .keep()
                .unwrap()
        });
        let child = self
            .command(argv)
            .stdin(Stdio::null())
            .stdout(out.0)
            .stderr(err.0)
            .spawn();
        Running {
            child: child.unwrap_or_else(|error| panic!("{}: {error}", argv[0])),
            out: out.1,
            err: err.1,
        }
    }

    #[track_caller]
    pub fn chiton(&self, args: &[&str]) -> Ran {
        self.start(&[&["chiton"], args].concat()).wait()
    }

    /// A script with no sandbox, as the user would run it.
    #[track_caller]
    pub fn bare(&self, script: &str) -> Ran {
        self.start(&["bash", "-c", script]).wait()
    }

    /// A script in the sandbox, with nobody to answer its asks.
    #[track_caller]
    pub fn inside(&self, script: &str) -> Ran {
        self.inside_with(&[], script)
    }

    #[track_caller]
    pub fn inside_with(&self, flags: &[&str], script: &str) -> Ran {
        self.chiton(&[&["run"], flags, &["--", "bash", "-c", script]].concat())
    }

    /// A script in the sandbox whose asks wait for an answer.
    pub fn attended(&self, flags: &[&str], script: &str) -> Running {
        self.start(
            &[
                &["chiton", "run", "--ask-timeout", "600"],
                flags,
                &["--", "bash", "-c", script],
            ]
            .concat(),
        )
    }

    #[track_caller]
    pub fn next_ask(&self) -> Value {
        eventually("an ask", || {
            self.chiton(&["pending", "--json"])
                .json()
                .into_iter()
                .next()
        })
    }

    /// Waits for an ask that mentions `about`, and answers it with `approve` or `deny` and their flags.
    #[track_caller]
    pub fn answer(&self, about: &str, answer: &[&str]) -> Value {
        let ask = self.next_ask();
        assert!(
            ask.to_string().contains(about),
            "expected an ask about {about}: {ask}"
        );
        self.chiton(&[answer, &[ask["id"].as_str().unwrap()]].concat())
            .ok();
        ask
    }

    /// The events of one kind in the latest session.
    #[track_caller]
    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.chiton(&["log", "--json"])
            .json()
            .into_iter()
            .filter(|event| event["kind"] == kind)
            .collect()
    }

    #[track_caller]
    pub fn denials(&self) -> Vec<Value> {
        self.events("decision")
            .into_iter()
            .filter(|event| event["action"] == "deny")
            .collect()
    }

    /// The number of the first call whose summary holds `text`.
    #[track_caller]
    pub fn call(&self, text: &str) -> Value {
        let calls = self.events("call");
        let found = calls
            .iter()
            .find(|call| call["summary"].as_str().unwrap().contains(text));
        found.unwrap_or_else(|| panic!("no call with {text}: {calls:#?}"))["call"].clone()
    }

    /// Every path below `name`, with its type, mode and content.
    pub fn tree(&self, name: &str) -> Vec<String> {
        let top = self.path(name);
        let mut pending = vec![top.clone()];
        let mut found = Vec::new();
        let mut first_names = std::collections::HashMap::new();
        while let Some(path) = pending.pop() {
            let about = path.symlink_metadata().unwrap();
            pending.extend(
                about
                    .is_dir()
                    .then(|| children(&path))
                    .into_iter()
                    .flatten(),
            );
            let content = about
                .is_file()
                .then(|| std::fs::read(&path).ok())
                .flatten()
                .unwrap_or_default();
            let content = content
                .get(..=80)
                .map_or(content.escape_ascii().to_string(), |_| {
                    blake3::hash(&content).to_string()
                });
            // Names that are one file show as the first of them.
            let first = about.is_file().then(|| {
                first_names
                    .entry(about.ino())
                    .or_insert_with(|| path.strip_prefix(&top).unwrap().to_owned())
                    .clone()
            });
            let name = path.strip_prefix(&top).unwrap();
            let mode = about.permissions().mode();
            found.push(format!(
                "{name:?} {mode:o} {:?} {content}",
                first
                    .filter(|first| first != name)
                    .or(path.read_link().ok())
            ));
        }
        found.sort();
        found
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking()
            && let Ok(log) = self.command(&["chiton", "log"]).output()
        {
            println!(
                "--- the latest session\n{}",
                String::from_utf8_lossy(&log.stdout[..log.stdout.len().min(6000)])
            );
        }
        // A session with a screen outlives its terminal.
        for socket in children(&self.home.join(STORE).join("run")) {
            if socket
                .extension()
                .is_some_and(|extension| extension == "sock")
            {
                let _ = self
                    .command(&["chiton", "kill"])
                    .arg(socket.file_stem().unwrap())
                    .output();
            }
        }
        if self.home.exists() && std::fs::remove_dir_all(&self.home).is_err() {
            let _ = Command::new("chmod")
                .args(["-Rf", "u+rwX"])
                .arg(&self.home)
                .status();
            let _ = std::fs::remove_dir_all(&self.home);
        }
        let _ = std::fs::remove_dir_all(&self.root);
    }
}

thread_local! {
    static IS_ON_A_MACHINE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// From now on, each world of this test has the settings for `--backend vm`.
pub fn use_machines() {
    IS_ON_A_MACHINE.set(true);
}

pub fn is_on_a_machine() -> bool {
    IS_ON_A_MACHINE.get()
}

fn machine_config() -> String {
    let [kernel, modules] =
        ["vmlinuz", "modules"].map(|name| installed().join("kernel").join(name));
    format!(
        "\n[vm]\naccelerator = 'tcg'\nkernel = {kernel:?}\nmodules = {modules:?}\ncpus = 1\nmemory = '2 GiB'"
    )
}

pub fn toolchains() -> PathBuf {
    std::env::var_os("CHITON_TEST_TOOLCHAINS")
        .expect("run these tests with .ci/isolated")
        .into()
}

pub fn installed() -> PathBuf {
    std::env::var_os("CHITON_TEST_INSTALLED")
        .expect("run these tests with .ci/isolated")
        .into()
}

fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder
        .read_dir()
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths
}

/// With `CHITON_TEST_WITHOUT=pidfd_getfd`, chiton runs as it would under Docker's seccomp profile.
fn as_on_this_kernel(argv: &[&str]) -> Vec<String> {
    let missing = std::env::var("CHITON_TEST_WITHOUT")
        .ok()
        .filter(|_| argv[0] == "chiton");
    let wrapper = missing
        .into_iter()
        .flat_map(|call| ["without".into(), call]);
    wrapper
        .chain(argv.iter().map(|word| word.to_string()))
        .collect()
}

#[track_caller]
pub fn eventually<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    patiently(attempt).unwrap_or_else(|| panic!("waited in vain for {what}"))
}

pub fn patiently<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let limit = std::env::var("CHITON_TEST_PATIENCE")
        .map_or(PATIENCE, |s| Duration::from_secs(s.parse().unwrap()));
    let began = Instant::now();
    while began.elapsed() < limit {
        if let Some(found) = attempt() {
            return Some(found);
        }
        std::thread::sleep(
            (began.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)),
        );
    }
    None
}

/// A process that ends with its test, at the latest.
pub struct Running {
    child: Child,
    out: PathBuf,
    err: PathBuf,
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once no thread runs, which is some time after the signal is sent.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        let runs = |thread: std::fs::DirEntry| {
            let stat = std::fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
            stat.contains(") R ") || stat.contains(") S ")
        };
        eventually("chiton to stop", || {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
            (!threads.flatten().any(runs)).then_some(())
        });
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn so_far(&self) -> Ran {
        let [out, err] = [&self.out, &self.err]
            .map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into());
        Ran {
            status: None,
            out,
            err,
        }
    }

    /// Waits for a line of output that starts with `start`, and returns the rest of it.
    #[track_caller]
    pub fn line(&self, start: &str) -> String {
        let find = || {
            self.so_far()
                .out
                .split_inclusive('\n')
                .find_map(|line| Some(line.strip_prefix(start)?.strip_suffix('\n')?.to_owned()))
        };
        patiently(find).unwrap_or_else(|| panic!("no line with {start}: {}", self.so_far()))
    }

    #[track_caller]
    pub fn wait(mut self) -> Ran {
        match patiently(|| self.child.try_wait().unwrap()) {
            Some(status) => Ran {
                status: status.code(),
                ..self.so_far()
            },
            None => panic!("it never ended: {}", self.so_far()),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Ran {
    pub status: Option<i32>,
    pub out: String,
    pub err: String,
}

impl std::fmt::Display for Ran {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "status {:?}\n--- stdout\n{}--- stderr\n{}",
            self.status, self.out, self.err
        )
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{self}");
        self
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn fails(self) -> Self {
        assert!(
            ![Some(0), Some(101), Some(125), Some(127)].contains(&self.status),
            "{self}"
        );
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(
            self.out.contains(text),
            "expected {text:?} on stdout: {self}"
        );
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.err.contains(text),
            "expected {text:?} on stderr: {self}"
        );
        self
    }

    #[track_caller]
    pub fn lacks(self, text: &str) -> Self {
        assert!(
            !self.out.contains(text) && !self.err.contains(text),
            "did not expect {text:?}: {self}"
        );
        self
    }

    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        self.ok()
            .out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

/// One word for the `syscalls` program: `call!(SYS_mkdirat, "-100 s:name {}", 0o755)`.
#[macro_export]
macro_rules! call {
    ($number:expr, $($arguments:tt)*) => {
        format!("'{} {}' ", $number, format_args!($($arguments)*))
    };
}
