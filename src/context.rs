//! What every handler shares. An interface keeps what only it needs in a state of its own.

use rookery_actors::model::time::Moment;
use rookery_actors::router::Router;

use crate::config::Config;
use crate::secrets::Sealer;
use crate::web::answers::Answers;
use crate::web::body::Bodies;

pub struct App {
    pub config: Config,
    pub router: Router,
    /// Without a trailing slash.
    pub public_url: String,
    /// The origins that browsers may call from, this server's own first.
    pub origins: Vec<String>,
    pub admin_key_hash: [u8; 32],
    pub bodies: Bodies,
    /// For requests that are read before anybody is known, so that strangers cannot use up the budget of the rest.
    pub open_bodies: Bodies,
    pub answers: Answers,
    pub sealer: Sealer,
    /// An issuer's tokens from before this are refused, because a salvage may have lost their revocation.
    pub salvaged_at: Option<Moment>,
}

impl App {
    pub fn mcp_url(&self) -> String {
        [&self.public_url, self.config.mcp_path()].concat()
    }
}
