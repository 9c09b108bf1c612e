//! Keeps a node's paused sandboxes, snapshots and templates in the object store, so that another node can take them over.
//!
//! Each has one *holder*, which has it on its disk and answers for it, and a SavedCopy in Kubernetes, which names the
//! holder and has the hash of what is in the store. The holder *withdraws* that offer before it resumes or changes the
//! thing. A successor takes it by changing the same object, so only one of the two can succeed.

mod arrive;
mod bundle;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{date, hash, lock, log};
use cofferdam_fleet::copies::SavedCopy;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Failure, Result};
use serde_json::json;

use self::bundle::{Bundle, Item};
use crate::counters::EndCause;
use crate::published::{Published, Publisher, tenant_prefix};
use crate::records::{Build, Facts, State, Tokens};
use crate::state::{Sandbox, Server};

const RETRY_TIME: Duration = Duration::from_secs(5);
/// How long a node still answers for what has left it, while the gateways learn of that.
const PARTING_TIME: Duration = Duration::from_secs(3);
/// Stands for an offer that may or may not have reached Kubernetes.
const UNCERTAIN: &str = "";

/// By id, when it is next looked at, and what happened the last time.
pub(crate) type Retries = BTreeMap<String, (Instant, Outcome)>;

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Outcome {
    Done,
    /// Another node has it now.
    Parting,
    Failed(String),
}

fn failure(Refusal(_, cause): Refusal) -> Failure {
    Failure::new("keep the object store up to date", cause)
}

impl Item {
    fn of_sandbox(facts: Facts, public_id: String) -> Self {
        // It may be held still here, but is stopped for any other node.
        let state = if facts.state == State::Running { State::Running } else { State::Stored };
        // Every node can read the bucket.
        let tokens = facts.tokens.iter().map(Tokens::hashed).collect();
        Self::Sandbox(Box::new(Facts { state, tokens, public_id: Some(public_id), ..facts }))
    }

    /// What an offer of it must match. A sandbox that is running is not offered.
    fn fingerprint(&self) -> Option<String> {
        let is_running = matches!(self, Self::Sandbox(facts) if facts.state == State::Running);
        (!is_running).then(|| hash(json!(self).to_string()))
    }

    /// Its folder, and its snapshot's name there, unless that is missing.
    fn snapshot(&self) -> Option<(Handle, String)> {
        let handle = Handle::find(self.folder()).ok()?;
        let name = match self {
            Self::Sandbox(_) => handle.paused_snapshot()?.name,
            Self::Snapshot(snapshot) => {
                handle.snapshots().into_iter().find(|listed| listed.name == snapshot.id)?.name
            }
        };
        Some((handle, name))
    }
}

impl Server {
    pub(crate) fn publisher(&self) -> Option<&Publisher> {
        self.member.as_ref()?.publisher.as_ref()
    }

    /// Call it before anything that is saved is resumed or changed. After this, no other node can take it over.
    pub(crate) fn withdraw(&self, id: &str) -> Answer<()> {
        let Some(publisher) = self.publisher() else { return Ok(()) };
        let Some(note) = publisher.note(id).filter(|note| note.offered.is_some()) else { return Ok(()) };
        let attempt = || match publisher.read(id)? {
            None => Ok(!note.is_arriving),
            Some(copy) if !copy.is_genuine(id) => Ok(true),
            Some(copy) if copy.holder != publisher.node => Ok(false),
            Some(copy) if copy.distrusted => Ok(true),
            Some(copy) => {
                publisher.write(id, &SavedCopy { index: None, successor: None, ..copy }).map(|()| true)
            }
        };
        // The controller may have named a successor between the read and the write.
        match attempt().or_else(|_: Failure| attempt()) {
            Ok(true) => {
                Ok(publisher.keep(&self.store, &Published { offered: None, is_arriving: false, ..note })?)
            }
            Ok(false) => Err(Refusal::moving()),
            Err(failure) => {
                log::error(failure);
                Err(Refusal(
                    503,
                    "the node cannot reach Kubernetes, and so cannot tell that this is still its own".into(),
                ))
            }
        }
    }

    pub(crate) fn withdraw_sandbox(&self, sandbox: &Sandbox) -> Answer<()> {
        self.withdraw(&sandbox.look(|facts| self.public_id(facts)))
    }

    /// `build` is that of the thing with this id, or of one that was made from it.
    pub(crate) fn check_trusted(&self, id: &str, build: &Build) -> Answer<()> {
        let is_distrusted = self.publisher().is_some_and(|Publisher { copies, .. }| {
            copies.get(id).is_some_and(|copy| copy.distrusted && copy.is_genuine(id))
                || build.hosts.iter().any(|uid| copies.is_tainted(uid))
        });
        let cause =
            "that has been on a host which was since found tainted, so it is neither started nor copied";
        if is_distrusted { Err(Refusal(409, cause.into())) } else { Ok(()) }
    }

    /// A draining node refuses to start anything, but the caller need only wait for what is on its way to another.
    pub(crate) fn unless_moving(&self, id: &str, refusal: Refusal) -> Refusal {
        let is_offered = self.publisher().is_some() && lock(&self.ledger).drain().is_some();
        let has_left = self
            .publisher()
            .is_some_and(|own| own.copies.get(id).is_some_and(|copy| copy.holder != own.node));
        if refusal.0 == 503 && (is_offered || has_left) { Refusal::moving() } else { refusal }
    }

    fn item(&self, id: &str) -> Option<Item> {
        let sandbox = self.by_public_id(id).map(|sandbox| Item::of_sandbox(sandbox.facts(), id.into()));
        sandbox
            .or_else(|| Some(self.item_of(lock(&self.snapshots).iter().find(|snapshot| snapshot.id == id)?)))
    }

    fn item_of(&self, snapshot: &crate::records::Snapshot) -> Item {
        let public_sandbox = Some(self.public_sandbox_of(snapshot));
        Item::Snapshot(Box::new(crate::records::Snapshot { public_sandbox, ..snapshot.clone() }))
    }

    /// By public id.
    fn items(&self) -> BTreeMap<String, Item> {
        let sandboxes = self.all().into_iter().map(|sandbox| sandbox.facts()).map(|facts| {
            let id = self.public_id(&facts);
            (id.clone(), Item::of_sandbox(facts, id))
        });
        let mut all: BTreeMap<_, _> = sandboxes.collect();
        all.extend(
            lock(&self.snapshots).iter().map(|snapshot| (snapshot.id.clone(), self.item_of(snapshot))),
        );
        all
    }

    /// The identity of a Tenant whose things are to be kept.
    fn identity_of(&self, tenant: &str) -> Option<String> {
        self.member.as_ref()?.settled_identity(tenant)
    }

    /// How many saved things a replacement of this host would lose.
    pub(crate) fn count_unpublished(&self) -> usize {
        let Some(publisher) = self.publisher() else { return 0 };
        let notes = publisher.summaries();
        let is_lacking = |(id, item): &(&String, &Item)| {
            let copy = publisher.copies.get(id).filter(|copy| copy.is_genuine(id));
            let is_offered = |now: String| {
                notes.get(*id).is_some_and(|(offered, _)| *offered == Some(now))
                    && copy.as_ref().is_some_and(SavedCopy::is_offered)
            };
            item.fingerprint().is_some_and(|now| !is_offered(now))
                && copy.as_ref().is_none_or(|copy| !copy.distrusted && copy.holder == publisher.node)
                && self.identity_of(&item.build().tenant).is_some()
                && item.snapshot().is_some()
        };
        self.items().iter().filter(is_lacking).count()
    }

    /// One round. The watch says what may need attention, and each such thing is then read afresh.
    pub(crate) fn hand_over(&self, retries: &mut Retries) {
        let Some(publisher) = self.publisher().filter(|_| !self.is_tainted()) else { return };
        let (items, notes, own) = (self.items(), publisher.summaries(), &publisher.node);
        let copies = publisher.copies.matching(|id, copy| {
            copy.holder == *own || copy.successor.as_ref() == Some(own) || notes.contains_key(id)
        });
        let is_in_order =
            |id: &&String| match (items.get(*id).map(Item::fingerprint), notes.get(*id), copies.get(*id)) {
                (None, None, copy) => copy.is_none_or(|copy| copy.deleted.is_some() || copy.distrusted),
                (None, Some(_), _) => false,
                (Some(now), None, _) => now.is_none(),
                (Some(None), Some((offered, has_chunks)), _) => offered.is_none() && !has_chunks,
                (Some(now), Some((offered, _)), copy) => copy.is_some_and(|copy| {
                    copy.holder == *own && (copy.distrusted || copy.index.is_some() && now == *offered)
                }),
            };
        let mut due: BTreeSet<_> = items.keys().chain(notes.keys()).chain(copies.keys()).collect();
        due.retain(|id| !is_in_order(id));
        retries.retain(|id, _| due.contains(id));
        publisher.backlog.store(if due.is_empty() { 0 } else { self.count_unpublished() }, Ordering::Relaxed);
        for id in due {
            let last = match retries.get(id) {
                Some((next, _)) if Instant::now() < *next => continue,
                last => last.map(|(_, outcome)| outcome.clone()),
            };
            let attended = self.attend(publisher, id, last == Some(Outcome::Parting));
            let outcome = attended.unwrap_or_else(|failure| Outcome::Failed(failure.to_string()));
            let pause = match &outcome {
                Outcome::Done => Duration::ZERO,
                Outcome::Parting => PARTING_TIME,
                Outcome::Failed(cause) => {
                    self.counters.failures.add("object-store", 1);
                    if last.as_ref() != Some(&outcome) {
                        log::error(format_args!("{id}: {cause}"));
                    }
                    RETRY_TIME
                }
            };
            retries.insert(id.clone(), (Instant::now() + pause, outcome));
        }
    }

    fn attend(&self, publisher: &Publisher, id: &str, has_waited: bool) -> Result<Outcome> {
        let (item, note, copy) = (self.item(id), publisher.note(id), publisher.read(id)?);
        if let Some(copy) = copy.as_ref().filter(|copy| !copy.is_genuine(id)) {
            return Err(Failure::new(
                "offer it",
                format_args!("{} has made a SavedCopy of that name", copy.origin),
            )
            .remedy("the controller deletes that; find out why the node made it"));
        }
        let is_holder = copy.as_ref().map(|copy| copy.holder == publisher.node);
        let is_arriving = note.as_ref().is_some_and(|note| note.is_arriving);
        match (item, note, copy) {
            // A take-over that did not go through, or one by another node.
            (Some(item), Some(_), copy) if is_holder == Some(false) || copy.is_none() && is_arriving => {
                if !has_waited && !is_arriving {
                    return Ok(Outcome::Parting);
                }
                self.let_go(&item)?;
                publisher.forget(&self.store, id)?;
            }
            (Some(_), None, Some(copy)) if is_holder == Some(false) => {
                return Err(Failure::new(
                    "offer it",
                    format_args!("its SavedCopy is held by {}", copy.holder),
                )
                .remedy("if this node's is the one to keep, delete that object"));
            }
            (Some(item), note, copy) => self.publish(publisher, id, &item, note, copy)?,
            // It has been deleted here.
            (None, Some(note), copy) if is_holder != Some(false) && !is_arriving => {
                if let Some(copy) = copy {
                    Self::retire(publisher, id, copy)?;
                }
                publisher.bucket.clear(&note.prefix, |_| false)?;
                publisher.forget(&self.store, id)?;
            }
            (None, Some(_), _) => publisher.forget(&self.store, id)?,
            (None, None, Some(copy)) if copy.deleted.is_none() && !copy.distrusted => match &copy.index {
                // A holder that has nothing has lost its disk, and takes it over from itself.
                Some(_) if is_holder == Some(true) || copy.successor.as_ref() == Some(&publisher.node) => {
                    self.take_over(publisher, id, copy)?;
                }
                None if is_holder == Some(true) => Self::retire(publisher, id, copy)?,
                _ => {}
            },
            (None, None, _) => {}
        }
        Ok(Outcome::Done)
    }

    /// An earlier holder that has been away must learn that its copy is dead, so the object then stays for a while.
    fn retire(publisher: &Publisher, id: &str, copy: SavedCopy) -> Result<()> {
        if copy.deleted.is_some() {
            Ok(())
        } else if copy.hosts.len() > 1 && !copy.distrusted {
            let deleted = Some(date(SystemTime::now()));
            publisher.write(id, &SavedCopy { index: None, successor: None, deleted, ..copy })
        } else {
            publisher.delete(id, &copy)
        }
    }

    /// Removes this node's copy of what is another's now.
    fn let_go(&self, item: &Item) -> Result<()> {
        match item {
            Item::Snapshot(snapshot) => self.drop_snapshot(snapshot).map_err(failure),
            Item::Sandbox(facts) => {
                let Some(sandbox) = self.by_id(&facts.id) else { return Ok(()) };
                let _turn = self.take_turn(&sandbox).map_err(failure)?;
                self.forget(&sandbox, EndCause::Moved)
            }
        }
    }

    /// Makes the store, and the offer, match the item.
    fn publish(
        &self,
        publisher: &Publisher,
        id: &str,
        item: &Item,
        note: Option<Published>,
        copy: Option<SavedCopy>,
    ) -> Result<()> {
        let (build, uid) = (item.build(), self.member.as_ref().and_then(|member| member.uid()));
        let Some((identity, uid)) = self.identity_of(&build.tenant).zip(uid) else { return Ok(()) };
        let prefix = format!("{}{id}/", tenant_prefix(&build.tenant, &identity));
        let mut note = Published {
            is_arriving: false,
            ..note.unwrap_or(Published { id: id.into(), prefix, ..Published::default() })
        };
        let Some(fingerprint) = item.fingerprint() else {
            // It runs, and the object now only says where.
            self.withdraw(id).map_err(failure)?;
            publisher.bucket.clear(&note.prefix, |_| false)?;
            return publisher.keep(&self.store, &Published { offered: None, uploaded: None, ..note });
        };
        let Some((handle, name)) =
            item.snapshot().filter(|_| copy.as_ref().is_none_or(|copy| !copy.distrusted))
        else {
            return Ok(());
        };
        // The note comes first, so that what a crash leaves in the store is cleared.
        let earlier = note
            .uploaded
            .take()
            .filter(|(uploaded, chunks)| *uploaded == name && !chunks.is_empty() && copy.is_some());
        note.uploaded = Some(earlier.clone().unwrap_or_else(|| (name.clone(), Vec::new())));
        note.offered = publisher.note(id).and_then(|now| now.offered);
        publisher.keep(&self.store, &note)?;
        let bundle = Bundle::upload(
            &publisher.bucket,
            &note.prefix,
            item,
            (&handle, &name),
            earlier.map(|(_, chunks)| chunks),
        )?;
        let index = bundle.upload_index(&publisher.bucket, &note.prefix)?;

        let sandbox = self.by_public_id(id);
        let turn = sandbox.as_ref().map(|sandbox| self.take_turn(sandbox)).transpose().map_err(failure)?;
        (note.uploaded, note.offered) = (Some((name, bundle.chunks.clone())), Some(UNCERTAIN.into()));
        let copy = publisher.read(id)?;
        let is_own = copy.as_ref().is_none_or(|copy| copy.holder == publisher.node && !copy.distrusted);
        if !is_own || self.item(id).and_then(|now| now.fingerprint()).as_ref() != Some(&fingerprint) {
            return Ok(());
        }
        publisher.keep(&self.store, &note)?;
        let mut copy = SavedCopy {
            index: Some(index.clone()),
            deleted: None,
            template: build.origin.clone(),
            image: bundle.record.image.clone(),
            dedicated: self.terms(&build.tenant).is_dedicated,
            ..copy.unwrap_or_else(|| {
                SavedCopy::new(&build.tenant, &identity, &publisher.node, handle.isolation())
            })
        };
        copy.hosts.extend(build.hosts.iter().cloned().chain([uid]));
        publisher.write(id, &copy)?;
        publisher.keep(&self.store, &Published { offered: Some(fingerprint), ..note.clone() })?;
        drop(turn);
        let kept: BTreeSet<_> =
            bundle.chunks.iter().map(|chunk| chunk.sha256.as_str()).chain([&*index]).collect();
        publisher.bucket.clear(&note.prefix, |name| kept.contains(name))
    }
}
