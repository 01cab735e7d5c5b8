//! Watches the threads and tasks that the router cannot do without, and keeps the reason why the first of them ended.

use std::thread::JoinHandle;

use tokio::sync::watch;

#[derive(Clone, Default)]
pub struct Supervisor(watch::Sender<Option<String>>);

/// Reports that something has ended when it is dropped, which also happens in a panic.
pub struct Watched {
    supervisor: Supervisor,
    name: &'static str,
}

impl Supervisor {
    pub fn watch(&self, name: &'static str) -> Watched {
        Watched { supervisor: self.clone(), name }
    }

    pub fn thread(&self, name: &'static str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
        let watched = self.watch(name);
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let _watched = watched;
            work();
        })
    }

    /// Wraps a task's work, for the caller to spawn.
    pub fn task<F: Future>(&self, name: &'static str, work: F) -> impl Future<Output = ()> + use<F> {
        let watched = self.watch(name);
        async move {
            let _watched = watched;
            work.await;
        }
    }

    /// Reports something that only a new start can mend.
    pub fn fail(&self, reason: impl Into<String>) {
        self.0.send_modify(|first| _ = first.get_or_insert(reason.into()));
    }

    pub fn failure(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    /// Returns once the process has to exit and start again from its stores.
    pub async fn failed(&self) -> String {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
        self.failure().unwrap_or_default()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.supervisor.fail(format!("`{}` has stopped", self.name));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_first_thread_or_task_to_end_is_named() {
        let [threads, tasks] = [(); 2].map(|()| Supervisor::default());
        let _running = threads.watch("running");
        assert_eq!(threads.failure(), None);
        threads.thread("writer", || panic!("a planned panic")).unwrap();
        assert_eq!(threads.failed().await, "`writer` has stopped");
        threads.fail("a consequence");
        assert_eq!(threads.failed().await, "`writer` has stopped");

        tokio::spawn(tasks.task("follower", async { panic!("a planned panic") }));
        assert_eq!(tasks.failed().await, "`follower` has stopped");
    }
}
