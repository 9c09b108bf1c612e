//! A request that is sent again with its `Idempotency-Key` gets the first answer, and nothing is done twice.

use std::time::{Duration, Instant, SystemTime};

use cofferdam_api::operation::Operation;
use cofferdam_api::reply::{Answer, Refusal, Reply};
use cofferdam_api::{hash, lock, log};
use cofferdam_wire::{Result, Step};
use serde::{Deserialize, Serialize};

use crate::lifecycle::MAX_TURN;
use crate::quota::Account;
use crate::state::Server;
use crate::store::Table;

const KEPT_FOR: Duration = Duration::from_hours(24);

/// It is stored, so fields are only added.
#[derive(Serialize, Deserialize)]
struct Answered {
    tenant: String,
    /// The hash of what was asked.
    operation: String,
    created: SystemTime,
    reply: Reply,
}

/// Holds off other requests with the same key.
struct Claim<'a>(&'a Server, &'a str);

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.0.unanswered).remove(self.1);
    }
}

impl Server {
    /// Runs the operation, unless the caller has had it run under this `key`. A refusal is not remembered.
    pub fn once(
        &self,
        account: &Account,
        key: Option<&str>,
        operation: Operation,
        run: impl FnOnce(Operation) -> Answer,
    ) -> Answer {
        let Some(key) = key else { return run(operation) };
        // An answer may have tokens, which belong to one API key.
        let id = hash(format!("{}/{key}", account.key));
        let asked = hash(serde_json::to_vec(&operation).step("read the request")?);
        let deadline = Instant::now() + MAX_TURN;
        while !lock(&self.unanswered).insert(id.clone()) {
            if Instant::now() > deadline {
                return Err(Refusal(409, "a request with that Idempotency-Key is still under way".into()));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        let (_claim, earlier) = (Claim(self, &id), lock(&self.store).get::<Answered>(Table::Answers, &id)?);
        match earlier {
            Some(earlier) if earlier.operation == asked => return Ok(earlier.reply),
            Some(_) => return Err(Refusal(409, "that Idempotency-Key was used for another request".into())),
            None => {}
        }
        let reply = run(operation)?;
        let answered =
            Answered { tenant: account.tenant.clone(), operation: asked, created: SystemTime::now(), reply };
        lock(&self.store).put_lightly(Table::Answers, &id, &answered).unwrap_or_else(log::error);
        Ok(answered.reply)
    }

    pub(crate) fn forget_old_answers(&self) -> Result<()> {
        lock(&self.store).delete_answers_before(SystemTime::now() - KEPT_FOR)
    }
}
