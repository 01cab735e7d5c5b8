//! A real PostgreSQL server on loopback, in a folder of its own.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

const NOBODY: u32 = 65534;

pub struct Server {
    folder: tempfile::TempDir,
    programs: PathBuf,
    port: u16,
    /// A command that runs the server, such as `taskset`.
    wrapper: Vec<String>,
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?} needs PostgreSQL's programs: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

/// Runs a statement with `psql`, and returns its rows.
pub fn sql(url: &str, statement: &str) -> String {
    output(Command::new("psql").args([url, "-XAtqc", statement]))
}

impl Server {
    pub fn start(wrapper: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // The server refuses to run as root.
        if folder.path().metadata().unwrap().uid() == 0 {
            chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let server = Self {
            programs: output(Command::new("pg_config").arg("--bindir")).into(),
            port: std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port(),
            wrapper: wrapper.iter().map(|word| word.to_string()).collect(),
            folder,
        };
        server.run("initdb", &["--auth=trust", "--username=rookery", "--encoding=UTF8", "--locale=C", "--no-sync"]);
        server.set(&format!("port = {}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''", server.port));
        server.resume();
        server
    }

    fn run(&self, program: &str, arguments: &[&str]) {
        let owner = self.folder.path().metadata().unwrap();
        let mut command = Command::new("env");
        command.args(&self.wrapper).arg(self.programs.join(program)).args(arguments).current_dir(self.folder.path());
        output(command.env("PGDATA", "data").uid(owner.uid()).gid(owner.gid()));
    }

    /// Adds lines to `postgresql.conf`, for the next start.
    pub fn set(&self, lines: &str) {
        let file = self.folder.path().join("data/postgresql.conf");
        std::fs::write(&file, format!("{}\n{lines}\n", std::fs::read_to_string(&file).unwrap())).unwrap();
    }

    pub fn write(&self, name: &str, text: &str) {
        let (file, owner) = (self.folder.path().join("data").join(name), self.folder.path().metadata().unwrap());
        std::fs::write(&file, text).unwrap();
        std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
        chown(file, Some(owner.uid()), Some(owner.gid())).unwrap();
    }

    /// Stops it as a crash would.
    pub fn crash(&self) {
        self.run("pg_ctl", &["stop", "--mode=immediate"]);
    }

    pub fn resume(&self) {
        self.run("pg_ctl", &["start", "--log=log"]);
    }

    pub fn url(&self, database: &str) -> String {
        format!("postgres://rookery@127.0.0.1:{}/{database}", self.port)
    }

    pub fn sql(&self, database: &str, statement: &str) -> String {
        sql(&self.url(database), statement)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if self.folder.path().join("data/postmaster.pid").exists() {
            self.crash();
        }
    }
}
