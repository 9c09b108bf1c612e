//! The database. Keys are in it only as hashes.

use std::time::{Duration, SystemTime};

use cofferdam_runtime::{Failure, Result, Step, random_hex, state_directory};
use rusqlite::{Connection, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

/// Each takes the database from the version of its index to the next. None is ever changed.
const MIGRATIONS: [&str; 1] = ["
    CREATE TABLE keys (id TEXT PRIMARY KEY, hash BLOB NOT NULL UNIQUE, tenant TEXT NOT NULL, created TEXT NOT NULL);
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE snapshots (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE builds (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
"];

/// A table of JSON, by id.
#[derive(Clone, Copy)]
pub(crate) enum Table {
    Sandboxes,
    Snapshots,
    Builds,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Sandboxes => "sandboxes",
            Self::Snapshots => "snapshots",
            Self::Builds => "builds",
        }
    }
}

pub struct Key {
    /// It gives nothing of the key away.
    pub id: String,
    pub tenant: String,
    pub created: String,
}

/// Where the hashes of keys are kept.
pub trait Keys {
    /// Returns the key, which is not kept.
    fn create_key(&self, tenant: &str) -> Result<String>;

    fn keys(&self) -> Result<Vec<Key>>;

    /// By its id, or the key itself.
    fn revoke_key(&self, wanted: &str) -> Result<()>;
}

pub(crate) fn new_key() -> Result<String> {
    Ok(format!("e2b_{}{}", random_hex(16)?, random_hex(4)?))
}

pub(crate) fn no_such_key() -> Failure {
    Failure::new("revoke the key", "there is no such key").remedy("see `cofferdam key ls`")
}

pub struct Store(Connection);

impl Store {
    pub fn open() -> Result<Self> {
        let step = "open the server's database";
        let mut database = Connection::open(state_directory("server")?.join("server.db")).step(step)?;
        database.busy_timeout(Duration::from_secs(10)).step(step)?;
        database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL").step(step)?;
        let change =
            database.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate).step(step)?;
        let version: u32 = change.query_row("PRAGMA user_version", [], |row| row.get(0)).step(step)?;
        let due = MIGRATIONS
            .get(version as usize..)
            .ok_or_else(|| Failure::new(step, "a later release wrote it").remedy("upgrade Cofferdam"))?;
        due.iter().try_for_each(|migration| change.execute_batch(migration)).step(step)?;
        change
            .execute_batch(&format!("PRAGMA user_version = {}", MIGRATIONS.len()))
            .and_then(|()| change.commit())
            .step(step)?;
        Ok(Self(database))
    }
}

impl Keys for Store {
    fn create_key(&self, tenant: &str) -> Result<String> {
        let (key, now) = (new_key()?, humantime::format_rfc3339_seconds(SystemTime::now()));
        let row = params![random_hex(4)?, Sha256::digest(&key).to_vec(), tenant, now.to_string()];
        self.0.execute("INSERT INTO keys VALUES (?, ?, ?, ?)", row).step("store the key").map(|_| key)
    }

    fn keys(&self) -> Result<Vec<Key>> {
        let read =
            |row: &rusqlite::Row<'_>| Ok(Key { id: row.get(0)?, tenant: row.get(1)?, created: row.get(2)? });
        let query = self.0.prepare("SELECT id, tenant, created FROM keys ORDER BY rowid");
        query.and_then(|mut query| query.query_map([], read)?.collect()).step("list the keys")
    }

    fn revoke_key(&self, wanted: &str) -> Result<()> {
        let (step, hash) = ("revoke the key", Sha256::digest(wanted).to_vec());
        let count =
            self.0.execute("DELETE FROM keys WHERE id = ? OR hash = ?", params![wanted, hash]).step(step)?;
        (count > 0).then_some(()).ok_or_else(no_such_key)
    }
}

impl Store {
    pub(crate) fn tenant_of(&self, key: &[u8]) -> Result<Option<String>> {
        self.0
            .query_row("SELECT tenant FROM keys WHERE hash = ?", [Sha256::digest(key).to_vec()], |row| {
                row.get(0)
            })
            .optional()
            .step("check the key")
    }

    pub(crate) fn put(&self, table: Table, id: &str, facts: &impl Serialize) -> Result<()> {
        self.write("FULL", table, id, facts)
    }

    /// Outlasts the server but perhaps not the host, as a new sandbox does. It does not wait for the disk.
    pub(crate) fn put_lightly(&self, table: Table, id: &str, facts: &impl Serialize) -> Result<()> {
        self.write("NORMAL", table, id, facts)
    }

    fn write(&self, care: &str, table: Table, id: &str, facts: &impl Serialize) -> Result<()> {
        let (step, query) =
            ("write to the database", format!("INSERT OR REPLACE INTO {} VALUES (?, ?)", table.name()));
        self.0.pragma_update(None, "synchronous", care).step(step)?;
        self.0.execute(&query, [id, &serde_json::to_string(facts).step(step)?]).step(step).map(drop)
    }

    pub(crate) fn delete(&self, table: Table, id: &str) -> Result<()> {
        self.0
            .execute(&format!("DELETE FROM {} WHERE id = ?", table.name()), [id])
            .step("write to the database")
            .map(drop)
    }

    pub(crate) fn all<T: DeserializeOwned>(&self, table: Table) -> Result<Vec<T>> {
        let (step, query) = (
            "read the database",
            self.0.prepare(&format!("SELECT facts FROM {} ORDER BY rowid", table.name())),
        );
        let rows: Vec<String> =
            query.and_then(|mut query| query.query_map([], |row| row.get(0))?.collect()).step(step)?;
        rows.iter().map(|facts| serde_json::from_str(facts).step(step)).collect()
    }
}
