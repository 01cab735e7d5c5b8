//! Typed access to the small records of the state store: logins, keys and the like.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Document, DocumentWrite, StateStore, StoreError, StoreResult};
use crate::model::login::{FormerLogin, Login};
use crate::model::selector::Selector;
use crate::model::time::Moment;

pub trait Record: Serialize + DeserializeOwned {
    const KIND: &str;
    /// A record that never changes once written may be cached. A removal is still in force when it returns.
    const IS_FIXED: bool = false;

    fn id(&self) -> &str;

    /// Labels by which records of this kind can be listed.
    fn tags(&self) -> Vec<String> {
        Vec::new()
    }
}

#[derive(Clone)]
pub struct Directory(pub Arc<dyn StateStore>);

impl Directory {
    pub async fn get<R: Record>(&self, id: &str) -> StoreResult<Option<R>> {
        let read = if R::IS_FIXED { self.0.fixed_document(R::KIND, id) } else { self.0.document(R::KIND, id) };
        read.await?.as_deref().map(decode).transpose()
    }

    /// Up to `limit` records with all of `tags`, in the order of their ids, from after the id `after`.
    pub async fn list<R: Record>(&self, tags: &[String], after: &str, limit: usize) -> StoreResult<Vec<R>> {
        self.0.documents(R::KIND, tags, after, limit).await?.iter().map(|document| decode(document)).collect()
    }

    pub async fn all<R: Record>(&self, tags: &[String]) -> StoreResult<Vec<R>> {
        self.list(tags, "", usize::MAX).await
    }

    /// Replaces a record by what `change` makes of it, `None` meaning no record, and returns the outcome.
    /// `change` runs again if another write came between.
    pub async fn update<R: Record>(
        &self,
        id: &str,
        mut change: impl FnMut(Option<R>) -> Option<R>,
    ) -> StoreResult<Option<R>> {
        loop {
            let old = self.0.document(R::KIND, id).await?;
            let record = change(old.as_deref().map(decode).transpose()?);
            let new = record.as_ref().map(encode).transpose()?;
            if old.as_deref() == new.as_ref()
                || self
                    .0
                    .write_document(DocumentWrite { kind: R::KIND, id: id.into(), old, new, is_fixed: R::IS_FIXED })
                    .await?
            {
                return Ok(record);
            }
        }
    }

    pub async fn put<R: Record + Clone>(&self, record: &R) -> StoreResult<()> {
        self.update(record.id(), |_| Some(record.clone())).await.map(drop)
    }

    /// Removes a record and returns what it was.
    pub async fn remove<R: Record>(&self, id: &str) -> StoreResult<Option<R>> {
        let mut removed = None;
        self.update(id, |old| {
            removed = old;
            None
        })
        .await?;
        Ok(removed)
    }

    /// The login with this id, if it is in force.
    pub async fn login(&self, id: &str) -> StoreResult<Option<Login>> {
        match self.get(id).await? {
            Some(login) => self.effective(login).await,
            None => Ok(None),
        }
    }

    /// The name of a login, also of one that is gone.
    pub async fn login_name(&self, id: &str) -> StoreResult<Option<String>> {
        match self.get::<Login>(id).await? {
            Some(login) => Ok(Some(login.name)),
            None => Ok(self.get::<FormerLogin>(id).await?.map(|login| login.name)),
        }
    }

    /// A stored selector as it woke its login at an earlier time.
    pub async fn with_rules_at(&self, login: &str, selector: Selector, time: Moment) -> StoreResult<Selector> {
        let login = self.get::<Login>(login).await?.unwrap_or_default();
        let parent = if let Some(parent) = &login.parent { self.get::<Login>(parent).await? } else { None };
        Ok(selector.with_rules(&[login.acts_as_at(time), parent.unwrap_or_default().acts_as_at(time)].concat(), None))
    }

    /// A stored selector as it wakes its login.
    pub async fn with_rules_of(&self, login: &str, selector: Selector) -> StoreResult<Selector> {
        Ok(self.login(login).await?.unwrap_or_default().with_rules(selector))
    }

    /// A stored login as it counts now: `None` once revoked, and never with more than its parent has.
    pub async fn effective(&self, mut login: Login) -> StoreResult<Option<Login>> {
        if let Some(parent) = &login.parent {
            let Some(parent) = self.get::<Login>(parent).await? else { return Ok(None) };
            login.scopes.retain(|scope| parent.holds(scope));
            login.only = parent.only;
            login.acts_as.retain(|name| !parent.acts_as.contains(name));
            login.acts_as.extend(parent.acts_as);
            login.wakes_per_hour = login.wakes_per_hour.into_iter().chain(parent.wakes_per_hour).min();
            login.dialect = login.dialect.or(parent.dialect);
        }
        Ok(Some(login).filter(|login| !login.is_revoked()))
    }
}

impl Record for Login {
    const KIND: &str = "login";

    fn id(&self) -> &str {
        &self.id
    }

    fn tags(&self) -> Vec<String> {
        let tags = [
            ("workspace", Some(&self.workspace)),
            ("parent", self.parent.as_ref()),
            ("subject", self.subject.as_ref()),
        ];
        tags.into_iter().filter_map(|(name, value)| Some(format!("{name}:{}", value?))).collect()
    }
}

impl Record for FormerLogin {
    const KIND: &str = "former_login";

    fn id(&self) -> &str {
        &self.id
    }
}

fn decode<R: Record>(document: &Document) -> StoreResult<R> {
    serde_json::from_str(&document.body).map_err(StoreError::failed)
}

fn encode<R: Record>(record: &R) -> StoreResult<Document> {
    Ok(Document { tags: record.tags(), body: serde_json::to_string(record).map_err(StoreError::failed)? })
}
