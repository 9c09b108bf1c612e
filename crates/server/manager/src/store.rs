//! The database. Keys are in it only as hashes.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, SystemTime};

use cofferdam_api::{Key, KeyOwner, Keys, hash, new_key, no_such_key};
use cofferdam_state::state_directory;
use cofferdam_wire::{Failure, Result, Step, random_hex};
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Each takes the database from the version of its index to the next. None is ever changed.
const MIGRATIONS: [&str; 3] = ["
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
", "
    CREATE TABLE orders (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE answers (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE steps (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE identities (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
    CREATE TABLE published (id TEXT PRIMARY KEY, facts TEXT NOT NULL);
"];

pub(crate) const FILE: &str = "server.db";
/// Before a tenant's name, the id of the order to remove it.
const REMOVAL: &str = "remove/";

/// A table of JSON, by id.
#[derive(Clone, Copy)]
pub(crate) enum Table {
    Sandboxes,
    Snapshots,
    Builds,
    /// What the operator's commands ask of the server.
    Orders,
    /// To requests with an `Idempotency-Key`.
    Answers,
    /// The build cache.
    Steps,
    /// In a fleet, which Tenant has had each name.
    Identities,
    /// In a fleet, what this node has put in the object store.
    Published,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Sandboxes => "sandboxes",
            Self::Snapshots => "snapshots",
            Self::Builds => "builds",
            Self::Orders => "orders",
            Self::Answers => "answers",
            Self::Steps => "steps",
            Self::Identities => "identities",
            Self::Published => "published",
        }
    }
}

pub struct Store(Connection);

/// The lock that a server holds on its directory, unless another process has it.
pub(crate) fn try_lock() -> Result<Option<File>> {
    let directory = File::open(state_directory("server")?).step("open the server's directory")?;
    Ok(directory.try_lock().is_ok().then_some(directory))
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::new(format_args!("read the server's database {}", path.display()), cause).remedy(
        "use `cofferdam restore` on a backup; or move it aside with its -wal and -shm files and make new keys, \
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
    database
        .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")?;
    let change = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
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
        Self::connect(&state_directory("server")?, false)
    }

    /// Where the database would be made, if there is none yet.
    pub fn missing() -> Result<Option<std::path::PathBuf>> {
        let state = cofferdam_state::state_path()?;
        Ok((!state.join("server").join(FILE).exists()).then_some(state))
    }

    /// Checks all of it, since damage could otherwise pass for rows that were never there.
    pub(crate) fn open_to_serve(directory: &Path) -> Result<Self> {
        let store = Self::connect(directory, true)?;
        let verdict: String =
            store.told(store.0.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0)))?;
        if verdict == "ok" { Ok(store) } else { Err(damaged(store.path(), verdict.replace('\n', " "))) }
    }

    /// For a command that needs a server to have been set up here, and must not start an empty database.
    pub(crate) fn open_existing(step: &str) -> Result<Self> {
        let path = cofferdam_state::state_path()?.join("server").join(FILE);
        if !path.exists() {
            return Err(Failure::new(
                step,
                format_args!("there is no server's database at {}", path.display()),
            )
            .remedy("set COFFERDAM_HOME to the server's state directory, such as /var/lib/cofferdam"));
        }
        Self::open()
    }

    /// Whether it has been upgraded to this release's version.
    pub(crate) fn is_current(&self) -> Result<bool> {
        let version: usize = self.told(self.0.query_row("PRAGMA user_version", [], |row| row.get(0)))?;
        Ok(version == MIGRATIONS.len())
    }

    /// Writes all that it holds at one moment to a new file.
    pub(crate) fn copy_to(&self, path: &Path) -> Result<()> {
        self.told(self.0.execute("VACUUM INTO ?", [path.to_string_lossy()])).map(drop)
    }

    fn connect(directory: &Path, upgrades: bool) -> Result<Self> {
        let path = directory.join(FILE);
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
        let change =
            self.told(rusqlite::Transaction::new_unchecked(&self.0, TransactionBehavior::Immediate))?;
        if self.is_current()? && self.removals()?.iter().any(|name| name == tenant) {
            return Err(Failure::new("make a key", format_args!("the tenant {tenant} is being removed"))
                .remedy(format!("run `cofferdam tenant rm {tenant}`, which waits for that")));
        }
        self.told(
            change.execute("INSERT INTO keys VALUES (?, unhex(?), ?, ?)", row).and_then(|_| change.commit()),
        )?;
        Ok(key)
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
    pub(crate) fn owner_of(&self, hash: &str) -> Result<Option<KeyOwner>> {
        let read = |row: &rusqlite::Row<'_>| Ok(KeyOwner { tenant: row.get(0)?, id: row.get(1)? });
        self.told(
            self.0.query_row("SELECT tenant, id FROM keys WHERE hash = unhex(?)", [hash], read).optional(),
        )
    }

    /// Revokes all the tenant's keys, and in the same change orders the removal of the rest.
    pub(crate) fn begin_removal(&self, tenant: &str) -> Result<()> {
        let change =
            self.told(rusqlite::Transaction::new_unchecked(&self.0, TransactionBehavior::Immediate))?;
        self.told(change.execute("DELETE FROM keys WHERE tenant = ?", [tenant]))?;
        self.told(
            change.execute("INSERT OR REPLACE INTO orders VALUES (? || ?, 'null')", [REMOVAL, tenant]),
        )?;
        self.told(change.commit())
    }

    /// The tenants whose removal has been ordered, and is not done.
    pub(crate) fn removals(&self) -> Result<Vec<String>> {
        let query = self.0.prepare("SELECT id FROM orders");
        let ids: Vec<String> =
            self.told(query.and_then(|mut query| query.query_map([], |row| row.get(0))?.collect()))?;
        Ok(ids.iter().filter_map(|id| Some(id.strip_prefix(REMOVAL)?.into())).collect())
    }

    pub(crate) fn finish_removal(&self, tenant: &str) -> Result<()> {
        self.delete(Table::Orders, &format!("{REMOVAL}{tenant}"))
    }

    pub(crate) fn delete_rows_of(&self, tenant: &str) -> Result<()> {
        for table in [Table::Sandboxes, Table::Snapshots, Table::Builds, Table::Answers, Table::Steps] {
            let owner = "coalesce(facts ->> '$.build.tenant', facts ->> '$.tenant')";
            self.told(self.0.execute(&format!("DELETE FROM {} WHERE {owner} = ?", table.name()), [tenant]))?;
        }
        Ok(())
    }

    pub(crate) fn delete_answers_before(&self, time: SystemTime) -> Result<()> {
        let seconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs();
        let query = "DELETE FROM answers WHERE facts ->> '$.created.secs_since_epoch' < ?";
        self.told(self.0.execute(query, [seconds])).map(drop)
    }

    pub(crate) fn clear(&self, table: Table) -> Result<()> {
        self.told(self.0.execute(&format!("DELETE FROM {}", table.name()), [])).map(drop)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, table: Table, id: &str) -> Result<Option<T>> {
        let query = format!("SELECT facts FROM {} WHERE id = ?", table.name());
        let facts: Option<String> = self.told(self.0.query_row(&query, [id], |row| row.get(0)).optional())?;
        facts
            .map(|facts| serde_json::from_str(&facts).map_err(|error| damaged(self.path(), error)))
            .transpose()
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
        // A row keeps its place, since the order of snapshots says which has a name.
        let query =
            format!("INSERT INTO {} VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET facts = ?2", table.name());
        let facts = serde_json::to_string(facts).step("write to the database")?;
        self.told(self.0.pragma_update(None, "synchronous", care))?;
        self.told(self.0.execute(&query, [id, &facts])).map(drop)
    }

    pub(crate) fn delete(&self, table: Table, id: &str) -> Result<()> {
        // A sandbox's row means nothing without its folder, which has gone first.
        let care = if matches!(table, Table::Sandboxes) { "NORMAL" } else { "FULL" };
        self.told(self.0.pragma_update(None, "synchronous", care))?;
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
