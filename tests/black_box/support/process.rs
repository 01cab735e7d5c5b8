//! The real binary, in a folder of its own.

use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

pub const ADMIN_KEY: &str = "the-admin-key-of-this-test";
pub const SECRET_KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

pub struct Process {
    pub folder: std::sync::Arc<tempfile::TempDir>,
    pub variables: Vec<(String, String)>,
    pub program: String,
    /// A command that runs the binary, such as `taskset`.
    pub wrapper: Vec<String>,
    pub url: String,
    child: Option<Child>,
    log: PathBuf,
}

impl Process {
    /// Settings are named as in the environment, without `ROOKERY_`.
    pub fn new(config: &str, settings: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        std::fs::write(folder.path().join("config.toml"), config).unwrap();
        let mut process = Self {
            log: folder.path().join("log"),
            folder: folder.into(),
            variables: Vec::new(),
            program: env!("CARGO_BIN_EXE_rookery").into(),
            wrapper: Vec::new(),
            url: String::new(),
            child: None,
        };
        for (name, value) in [("ADMIN_KEY", ADMIN_KEY), ("SERVER__LISTEN", "127.0.0.1:0")].iter().chain(settings) {
            process.set(name, value);
        }
        process
    }

    /// Another process on the same folder and settings.
    pub fn twin(&self) -> Self {
        let log = self.path(&format!("log-{}", rand::random::<u32>()));
        Self {
            folder: self.folder.clone(),
            variables: self.variables.clone(),
            program: self.program.clone(),
            wrapper: self.wrapper.clone(),
            url: String::new(),
            child: None,
            log,
        }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.push((format!("ROOKERY_{name}"), value.into()));
    }

    pub fn use_postgres(&mut self, url: &str) {
        self.set("STORAGE__POSTGRES", url);
        self.set("SECRET_KEY", SECRET_KEY);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut words =
            self.wrapper.iter().map(String::as_str).chain([self.program.as_str()]).chain(arguments.iter().copied());
        let mut command = Command::new(words.next().unwrap());
        std::env::vars()
            .filter(|(name, _)| name.starts_with("ROOKERY_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.args(words).current_dir(self.folder.path()).envs(self.variables.iter().cloned()).stdin(Stdio::null());
        if !self.url.is_empty() {
            command.env("ROOKERY_URL", &self.url);
        }
        command
    }

    /// Runs a command to its end, and returns its exit code and all that it printed.
    pub fn run(&self, arguments: &[&str]) -> (i32, String) {
        let output = self.command(arguments).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    /// Starts to serve, or returns what the process said before it exited.
    pub fn try_start(&mut self) -> Result<(), String> {
        let mut child = self.command(&["serve"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // Through a pipe, so that a test's limit on file sizes does not hit the log.
        let (mut errors, mut log) =
            (child.stderr.take().unwrap(), std::fs::File::options().create(true).append(true).open(&self.log).unwrap());
        let logger = std::thread::spawn(move || std::io::copy(&mut errors.by_ref(), &mut log));
        let mut greeting = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut greeting).unwrap();
        let Some(url) = greeting.trim().strip_prefix("Rookery is listening on ") else {
            assert_eq!(child.wait().unwrap().code(), Some(1));
            logger.join().unwrap().unwrap();
            return Err(self.log());
        };
        (self.url, self.child) = (url.into(), Some(child));
        Ok(())
    }

    pub fn start(&mut self) {
        self.try_start().unwrap_or_else(|log| panic!("it did not start:\n{log}"));
    }

    /// Starts on the same port as before, where its clients look for it.
    pub fn start_again(&mut self) {
        let address = self.url.rsplit('/').next().unwrap().to_owned();
        self.set("SERVER__LISTEN", &address);
        // Another test's connection can hold the port for a moment.
        for _ in 0..600 {
            match self.try_start() {
                Ok(()) => return,
                Err(log) => assert!(log.trim_end().lines().last().unwrap().contains("cannot listen"), "{log}"),
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        panic!("{address} stays in use");
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().unwrap())
    }

    pub fn resident_bytes(&self) -> usize {
        let pages = std::fs::read_to_string(format!("/proc/{}/statm", self.pid())).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
    }

    /// The most by which resident memory grew while `work` ran.
    pub fn growth_during(&self, work: impl FnOnce()) -> usize {
        let peak = || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
            status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse::<usize>().unwrap() * 1024
        };
        // This resets the peak.
        std::fs::write(format!("/proc/{}/clear_refs", self.pid()), "5").unwrap();
        let before = peak();
        work();
        peak().saturating_sub(before)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn stop(&mut self, signal: Signal) -> ExitStatus {
        self.signal(signal);
        self.exit()
    }

    pub fn exit(&mut self) -> ExitStatus {
        self.child.take().unwrap().wait().unwrap()
    }

    /// What has been copied from the process so far. A line can get here after the answer that it preceded.
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.is_some() {
            self.stop(Signal::KILL);
        }
        if std::thread::panicking() {
            eprintln!("the router's log:\n{}", self.log());
        }
    }
}
