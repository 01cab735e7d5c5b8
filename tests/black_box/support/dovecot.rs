//! A real Dovecot 2.3 on loopback, with one user whose mail is in a Maildir.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

/// It is the token for XOAUTH2 too.
pub const PASSWORD: &str = "pässword\"1";
const NOBODY: u32 = 65534;

pub struct Dovecot {
    folder: tempfile::TempDir,
    pub plain_port: u16,
    pub tls_port: u16,
    child: Option<Child>,
    delivered: AtomicU64,
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

impl Dovecot {
    /// `settings` come last in its configuration.
    pub fn start(certificate: &super::signing::Certificate, settings: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // It keeps no mail for root.
        if folder.path().metadata().unwrap().uid() == 0 {
            chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut server = Self { folder, plain_port: 0, tls_port: 0, child: None, delivered: 0.into() };
        server.write("cert.pem", certificate.pem.as_bytes());
        server.write("key.pem", certificate.key_pem.as_bytes());
        server.write("users", format!("me@example.com:{{PLAIN}}{PASSWORD}\n").as_bytes());
        server.make_maildir();
        // Another test can take a free port before Dovecot does.
        for _ in 0..5 {
            (server.plain_port, server.tls_port) = (free_port(), free_port());
            server.configure(settings);
            if server.try_resume() {
                return server;
            }
        }
        panic!("Dovecot does not start:\n{}", server.log());
    }

    fn configure(&self, settings: &str) {
        let name = |flag| {
            let output = self.command("id").arg(flag).output().unwrap();
            String::from_utf8(output.stdout).unwrap().trim().to_owned()
        };
        let (dir, user, group) = (self.folder.path().display(), name("-un"), name("-gn"));
        let config = format!(
            "base_dir = {dir}/run\nstate_dir = {dir}/state\nlog_path = {dir}/log\nprotocols = imap\nlisten = 127.0.0.1\n\
             default_login_user = {user}\ndefault_internal_user = {user}\ndefault_internal_group = {group}\n\
             ssl_cert = <{dir}/cert.pem\nssl_key = <{dir}/key.pem\nauth_mechanisms = plain xoauth2\nauth_failure_delay = 0\n\
             mail_location = maildir:{dir}/mail\nfirst_valid_uid = 1\n\
             passdb {{\n driver = passwd-file\n args = {dir}/users\n}}\n\
             userdb {{\n driver = static\n args = uid={user} gid={group} home={dir}\n}}\n\
             service anvil {{\n chroot =\n unix_listener anvil-auth-penalty {{\n mode = 0\n }}\n}}\n\
             service imap-login {{\n chroot =\n inet_listener imap {{\n port = {}\n }}\n inet_listener imaps {{\n port = {}\n }}\n}}\n\
             {settings}\n",
            self.plain_port, self.tls_port
        );
        self.write("dovecot.conf", config.as_bytes());
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn own(&self, name: &str) {
        let owner = self.folder.path().metadata().unwrap();
        chown(self.path(name), Some(owner.uid()), Some(owner.gid())).unwrap();
    }

    fn write(&self, name: &str, bytes: &[u8]) {
        std::fs::write(self.path(name), bytes).unwrap();
        std::fs::set_permissions(self.path(name), PermissionsExt::from_mode(0o600)).unwrap();
        self.own(name);
    }

    fn make_maildir(&self) {
        for name in ["mail", "mail/new", "mail/cur", "mail/tmp"] {
            std::fs::create_dir(self.path(name)).unwrap();
            self.own(name);
        }
    }

    fn command(&self, program: &str) -> Command {
        let (mut command, owner) = (Command::new(program), self.folder.path().metadata().unwrap());
        command.uid(owner.uid()).gid(owner.gid()).current_dir(self.folder.path()).stdin(Stdio::null());
        command
    }

    fn try_resume(&mut self) -> bool {
        let starts = self.log().matches("starting up").count();
        let mut command = self.command("/usr/sbin/dovecot");
        let child =
            command.arg("-Fc").arg(self.path("dovecot.conf")).process_group(0).spawn().expect("this needs Dovecot");
        self.child = Some(child);
        while self.log().matches("starting up").count() == starts {
            if self.child.as_mut().unwrap().try_wait().unwrap().is_some() {
                self.child = None;
                return false;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        true
    }

    pub fn resume(&mut self) {
        assert!(
            (0..100).any(|_| self.try_resume() || {
                std::thread::sleep(Duration::from_millis(100));
                false
            }),
            "{}",
            self.log()
        );
    }

    /// Ends it with all its connections.
    pub fn stop(&mut self) {
        if let Some(mut child) = self.child.take() {
            kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
            child.wait().unwrap();
        }
    }

    /// Has a stopped server give the mails new UIDs, under another UIDVALIDITY.
    pub fn renumber(&self, validity: u32) {
        let files = std::fs::read_dir(self.path("mail")).unwrap().map(|file| file.unwrap().path());
        files.filter(|file| file.is_file()).for_each(|file| std::fs::remove_file(file).unwrap());
        self.write("mail/dovecot-uidlist", format!("3 V{validity} N1000\n").as_bytes());
    }

    pub fn deliver(&self, mail: impl AsRef<[u8]>) {
        let name = format!("{}.test", 1_000_000_000 + self.delivered.fetch_add(1, SeqCst));
        self.write(&format!("mail/tmp/{name}"), mail.as_ref());
        std::fs::rename(self.path(&format!("mail/tmp/{name}")), self.path(&format!("mail/new/{name}"))).unwrap();
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("log")).unwrap_or_default()
    }
}

impl Drop for Dovecot {
    fn drop(&mut self) {
        self.stop();
        if std::thread::panicking() {
            eprintln!("Dovecot's log:\n{}", self.log());
        }
    }
}
