//! How listeners are stored and looked up.

use crate::model::listener::{FormerListener, Listener, SetAside};
use crate::store::Record;

pub mod tag {
    use crate::model::cursor::Position;

    /// Every listener that is not temporary.
    pub fn lasting() -> String {
        "lasting".into()
    }

    pub fn owner(id: &str) -> String {
        format!("owner:{id}")
    }

    pub fn workspace(workspace: &str) -> String {
        format!("workspace:{workspace}")
    }

    pub fn name(name: &str) -> String {
        format!("name:{name}")
    }

    pub fn event_type(name: &str) -> String {
        format!("type:{name}")
    }

    /// The events that a listener has set aside.
    pub fn listener(id: &str) -> String {
        format!("listener:{id}")
    }

    /// Those of them that it is to take again.
    pub fn queued(id: &str) -> String {
        format!("queued:{id}")
    }

    pub fn position(position: Position) -> String {
        format!("position:{position}")
    }
}

impl Record for Listener {
    const KIND: &str = "listener";

    fn id(&self) -> &str {
        &self.id
    }

    fn tags(&self) -> Vec<String> {
        let mut tags = vec![tag::owner(&self.owner_id())];
        if !self.is_temporary {
            tags.extend([tag::lasting(), tag::workspace(&self.workspace), tag::name(&self.name)]);
            tags.extend(self.interests.iter().map(|interest| tag::event_type(&interest.name)));
        }
        tags
    }
}

impl Record for FormerListener {
    const KIND: &str = "former_listener";

    fn id(&self) -> &str {
        &self.key
    }

    fn tags(&self) -> Vec<String> {
        self.listener.tags()
    }
}

impl Record for SetAside {
    const KIND: &str = "set_aside";

    fn id(&self) -> &str {
        &self.id
    }

    fn tags(&self) -> Vec<String> {
        let mut tags = vec![tag::listener(&self.listener), tag::position(self.position)];
        tags.extend(self.is_queued.then(|| tag::queued(&self.listener)));
        tags
    }
}
