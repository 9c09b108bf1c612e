//! The database. Keys are in it only as hashes.

use std::path::Path;
use std::time::{Duration, SystemTime};

use cofferdam_api::{Key, Keys, hash, new_key, no_such_key};
use cofferdam_state::state_directory;
use cofferdam_wire::{Failure, Result, Step, random_hex};
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Each takes the database from the version of its index to the next. None is ever changed.
const MIGRATIONS: [&str; 2] = ["
    CREATE TABLE keys (id TEXT PRIMARY KEY, hash BLOB NOT NULL UNIQUE, tenant TEXT NOT NULL, created TEXT NOT NULL);
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE snapshots (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE builds (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
", "
    UPDATE sandboxes SET facts = json_set(
        json_remove(facts, '$.access_token', '$.traffic_token'),
        '$.tokens',
        json_array(json_object('keys', json_array(), 'access', facts ->> 'access_token', 'traffic', facts ->> 'traffic_token'))
    );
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

pub struct Store(Connection);

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::new(format_args!("read the server's database {}", path.display()), cause).remedy(
        "restore it from a backup; or move it aside with its -wal and -shm files and make new keys, \
         which deletes no sandbox or snapshot",
    )
}

fn explain(path: &Path, error: &rusqlite::Error) -> Failure {
    let failure = Failure::new(format_args!("use the server's database {}", path.display()), error);
    match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => damaged(path, error),
        Some(ErrorCode::DiskFull) => failure.remedy("free space on its disk"),
        Some(_) => failure.remedy("check its disk, and its owner and mode"),
    }
}

/// Says whether the version is one that this release knows.
fn migrate(database: &mut Connection, upgrades: bool) -> rusqlite::Result<bool> {
    database.busy_timeout(Duration::from_secs(10))?;
    database.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")?;
    let change = database.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
    let version: u32 = change.query_row("PRAGMA user_version", [], |row| row.get(0))?;
    let Some(due) = MIGRATIONS.get(version as usize..) else { return Ok(false) };
    for (migration, reached) in due.iter().zip(version + 1..).filter(|_| upgrades || version == 0) {
        change.execute_batch(migration)?;
        change.pragma_update(None, "user_version", reached)?;
    }
    change.commit().map(|()| true)
}

impl Store {
    /// For its keys. It is not upgraded, since the last release's server may still be using it.
    pub fn open() -> Result<Self> {
        Self::connect(false)
    }

    /// Checks all of it, since damage could otherwise pass for rows that were never there.
    pub(crate) fn open_to_serve() -> Result<Self> {
        let store = Self::connect(true)?;
        let verdict: String =
            store.told(store.0.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0)))?;
        if verdict == "ok" { Ok(store) } else { Err(damaged(store.path(), verdict.replace('\n', " "))) }
    }

    fn connect(upgrades: bool) -> Result<Self> {
        let path = state_directory("server")?.join("server.db");
        let has_data = |path: &Path| path.metadata().is_ok_and(|file| file.len() > 0);
        // SQLite would start afresh, and delete that file, which holds the latest changes.
        if has_data(&path.with_extension("db-wal")) && !has_data(&path) {
            return Err(damaged(
                &path,
                "it is missing or empty, but server.db-wal, which is part of it, is there",
            ));
        }
        let mut database = Connection::open(&path).map_err(|error| explain(&path, &error))?;
        if !migrate(&mut database, upgrades).map_err(|error| explain(&path, &error))? {
            return Err(Failure::new(format_args!("open {}", path.display()), "a later release wrote it")
                .remedy("upgrade Cofferdam"));
        }
        Ok(Self(database))
    }

    /// So that a copy of `server.db` alone has everything.
    pub fn checkpoint(&self) -> Result<()> {
        self.told(self.0.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"))
    }

    pub(crate) fn path(&self) -> &Path {
        Path::new(self.0.path().unwrap_or_default())
    }

    fn told<T>(&self, result: rusqlite::Result<T>) -> Result<T> {
        result.map_err(|error| explain(self.path(), &error))
    }
}

impl Keys for Store {
    fn create_key(&self, tenant: &str) -> Result<String> {
        let (key, now) = (new_key()?, humantime::format_rfc3339_seconds(SystemTime::now()));
        let row = params![random_hex(4)?, hash(&key), tenant, now.to_string()];
        self.told(self.0.execute("INSERT INTO keys VALUES (?, unhex(?), ?, ?)", row)).map(|_| key)
    }

    fn keys(&self) -> Result<Vec<Key>> {
        let read =
            |row: &rusqlite::Row<'_>| Ok(Key { id: row.get(0)?, tenant: row.get(1)?, created: row.get(2)? });
        let query = self.0.prepare("SELECT id, tenant, created FROM keys ORDER BY rowid");
        self.told(query.and_then(|mut query| query.query_map([], read)?.collect()))
    }

    fn revoke_key(&self, wanted: &str) -> Result<()> {
        let count = self.told(
            self.0.execute("DELETE FROM keys WHERE id = ? OR hash = unhex(?)", [wanted, &hash(wanted)]),
        )?;
        (count > 0).then_some(()).ok_or_else(no_such_key)
    }
}

impl Store {
    pub(crate) fn tenant_of(&self, hash: &str) -> Result<Option<String>> {
        self.told(
            self.0
                .query_row("SELECT tenant FROM keys WHERE hash = unhex(?)", [hash], |row| row.get(0))
                .optional(),
        )
    }

    pub(crate) fn hashes_of(&self, tenant: &str) -> Result<Vec<String>> {
        let query = self.0.prepare("SELECT lower(hex(hash)) FROM keys WHERE tenant = ?");
        self.told(query.and_then(|mut query| query.query_map([tenant], |row| row.get(0))?.collect()))
    }

    pub(crate) fn put(&self, table: Table, id: &str, facts: &impl Serialize) -> Result<()> {
        self.write("FULL", table, id, facts)
    }

    /// Outlasts the server but perhaps not the host, as a new sandbox does. It does not wait for the disk.
    pub(crate) fn put_lightly(&self, table: Table, id: &str, facts: &impl Serialize) -> Result<()> {
        self.write("NORMAL", table, id, facts)
    }

    fn write(&self, care: &str, table: Table, id: &str, facts: &impl Serialize) -> Result<()> {
        let query = format!("INSERT OR REPLACE INTO {} VALUES (?, ?)", table.name());
        let facts = serde_json::to_string(facts).step("write to the database")?;
        self.told(self.0.pragma_update(None, "synchronous", care))?;
        self.told(self.0.execute(&query, [id, &facts])).map(drop)
    }

    pub(crate) fn delete(&self, table: Table, id: &str) -> Result<()> {
        self.told(self.0.execute(&format!("DELETE FROM {} WHERE id = ?", table.name()), [id])).map(drop)
    }

    pub(crate) fn all<T: DeserializeOwned>(&self, table: Table) -> Result<Vec<T>> {
        let query = self.0.prepare(&format!("SELECT facts FROM {} ORDER BY rowid", table.name()));
        let rows: Vec<String> =
            self.told(query.and_then(|mut query| query.query_map([], |row| row.get(0))?.collect()))?;
        rows.iter()
            .map(|facts| serde_json::from_str(facts).map_err(|error| damaged(self.path(), error)))
            .collect()
    }
}
