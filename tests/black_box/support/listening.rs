//! A running `rookery listen`.

use std::fs::File;
use std::path::PathBuf;
use std::process::Child;

use rustix::process::{Pid, kill_process};

use super::{Process, Signal, Value, until};

pub struct Listening {
    child: Child,
    output: PathBuf,
}

impl Listening {
    /// Returns once it is listening.
    #[track_caller]
    pub fn start(router: &Process, arguments: &[&str]) -> Self {
        let listening = Self::spawn(router, arguments);
        listening.wait_to_say("Listening for");
        listening
    }

    pub fn spawn(router: &Process, arguments: &[&str]) -> Self {
        let output = router.path(&format!("listen-{}", rand::random::<u32>()));
        let mut command = router.command(&[&["listen"], arguments].concat());
        command.env("XDG_STATE_HOME", router.path("state"));
        command.stdout(File::create(&output).unwrap()).stderr(File::create(output.with_extension("err")).unwrap());
        Self { child: command.spawn().unwrap(), output }
    }

    /// Its standard error.
    pub fn said(&self) -> String {
        std::fs::read_to_string(self.output.with_extension("err")).unwrap()
    }

    #[track_caller]
    pub fn wait_to_say(&self, words: &str) {
        until(words, || self.said().contains(words).then_some(()));
    }

    /// The whole lines that it and its commands have printed.
    pub fn lines(&self) -> Vec<String> {
        let text = std::fs::read_to_string(&self.output).unwrap();
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(String::from).collect()
    }

    /// Waits for this many lines, and returns the event's id for each that is an event.
    #[track_caller]
    pub fn printed(&self, count: usize) -> Vec<String> {
        let id = |line: &str| Some(line.parse::<Value>().ok()?["eventId"].as_str()?.to_owned());
        let lines = until("lines", || Some(self.lines()).filter(|lines| lines.len() >= count));
        lines.into_iter().map(|line| id(&line).unwrap_or(line)).collect()
    }

    #[track_caller]
    pub fn exit(&mut self) -> Option<i32> {
        until("its exit", || self.child.try_wait().unwrap()).code()
    }

    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Option<i32> {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.exit()
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
        if std::thread::panicking() {
            eprintln!("listen said:\n{}", self.said());
        }
    }
}
