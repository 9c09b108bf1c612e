//! Template builds. A template is a snapshot of the sandbox in which its steps ran.

mod cache;
mod steps;
pub(crate) mod upload;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cofferdam_api::operation::{NewBuild, Recipe};
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{Sizing, date, lock, log, reply};
use cofferdam_state::check_name;
use cofferdam_supervisor::Handle;
use cofferdam_wire::{Result, Step};
use serde_json::{Value, json};

use crate::job::{Job, MAX_TAGS, Status, build_id};
use crate::quota::Account;
use crate::state::Server;
use crate::store::Table;

/// For the files to arrive, and again for the steps to run.
const MAX_TIME: Duration = Duration::from_hours(1);
/// These two are for each tenant.
const MAX_UNFINISHED: usize = 4;
const MAX_REMEMBERED: usize = 20;
const MAX_LOG_LINES: usize = 2000;

impl Server {
    /// Those that the last server had not finished have failed.
    pub fn adopt_builds(&self) -> Result<()> {
        upload::clear()?;
        let jobs: Vec<Job> = lock(&self.store).all(Table::Builds)?;
        lock(&self.builds).clone_from(&jobs);
        for Job { id, sandbox, .. } in jobs.into_iter().filter(|job| !job.is_finished()) {
            if let Some(handle) = sandbox.and_then(|sandbox| Handle::find(&sandbox).ok()) {
                self.clear_build(&id, &handle.delegated()).unwrap_or_else(log::error);
            }
            let reason = (!self.has_template(&id)).then(|| "the server was restarted; build it again".into());
            self.finish_build(&id, reason)?;
        }
        Ok(())
    }

    fn has_template(&self, id: &str) -> bool {
        lock(&self.snapshots).iter().any(|snapshot| snapshot.id == id)
    }

    /// Ends a build's sandbox, and drops its snapshot unless that has become the template.
    fn clear_build(&self, id: &str, handle: &Handle) -> Result<()> {
        if !self.has_template(id) {
            let _ = handle.remove_snapshot(id);
        }
        self.discard(handle)
    }

    /// So that the next server clears it, if this one dies.
    fn record_sandbox(&self, id: &str, handle: &Handle) -> Answer<()> {
        self.log_build(id, format!("building in the sandbox {}", handle.id()));
        self.with_job(None, id, |job| {
            job.sandbox = Some(handle.id().into());
            Ok(lock(&self.store).put_lightly(Table::Builds, id, job)?)
        })
    }

    fn with_job<T>(
        &self,
        tenant: Option<&str>,
        id: &str,
        act: impl FnOnce(&mut Job) -> Answer<T>,
    ) -> Answer<T> {
        let mut jobs = lock(&self.builds);
        act(jobs
            .iter_mut()
            .find(|job| job.id == id && tenant.is_none_or(|tenant| tenant == job.tenant))
            .ok_or_else(|| Refusal::missing("build"))?)
    }

    fn log_build(&self, id: &str, line: String) {
        let _ = self.with_job(None, id, |job| {
            Ok((job.log.len() < MAX_LOG_LINES).then(|| job.log.push((SystemTime::now(), line))))
        });
    }

    fn finish_build(&self, id: &str, reason: Option<String>) -> Result<()> {
        let finish = |job: &mut Job| {
            (job.status, job.reason) = (if reason.is_some() { Status::Error } else { Status::Ready }, reason);
            job.uploads.clear();
            Ok(job.clone())
        };
        self.with_job(None, id, finish).map_or(Ok(()), |job| lock(&self.store).put(Table::Builds, id, &job))
    }

    pub fn request_build(
        &self,
        account: &Account,
        NewBuild { name, tags }: NewBuild,
        sizing: Sizing,
    ) -> Answer {
        let (name, tag) = name.split_once(':').map_or((&*name, None), |(name, tag)| (name, Some(tag.into())));
        let tags: Vec<String> = tags.into_iter().flatten().chain(tag).collect();
        tags.iter()
            .map(String::as_str)
            .chain([name])
            .try_for_each(|part| check_name(part).map(drop))
            .map_err(Refusal::bad)?;
        self.check_free_name(&account.tenant, name)?;
        if tags.len() > MAX_TAGS {
            return Err(Refusal::bad(format!("a template may have {MAX_TAGS} tags")));
        }
        let names =
            if tags.is_empty() { vec![name.into()] } else { crate::templates::names_for(name, &tags)? };
        let (id, tenant, created) = (self.new_id("template")?, account.tenant.clone(), SystemTime::now());
        let told = json!({ "templateID": id, "buildID": build_id(&id), "public": false, "names": [name], "tags": tags, "aliases": [name] });
        let job = Job {
            id,
            tenant,
            names,
            sizing,
            created,
            status: Status::Waiting,
            log: Vec::new(),
            reason: None,
            sandbox: None,
            uploads: BTreeMap::new(),
        };

        let mut jobs = lock(&self.builds);
        // Its tenant may have been removed since the key was checked.
        if !self.has_key(&account.tenant, &account.key) {
            return Err(Refusal::unknown_key(""));
        }
        let is_abandoned =
            |other: &Job| other.status == Status::Waiting && other.created + MAX_TIME < created;
        let mut surplus =
            jobs.iter().filter(|other| other.tenant == job.tenant).count().saturating_sub(MAX_REMEMBERED);
        let is_surplus = |other: &mut Job| {
            is_abandoned(other)
                || other.tenant == job.tenant
                    && other.is_finished()
                    && surplus.checked_sub(1).map(|less| surplus = less).is_some()
        };
        jobs.extract_if(.., is_surplus)
            .try_for_each(|old| lock(&self.store).delete(Table::Builds, &old.id))?;
        if jobs.iter().filter(|other| other.tenant == job.tenant && !other.is_finished()).count()
            >= MAX_UNFINISHED
        {
            return Err(Refusal(
                429,
                format!("you have {MAX_UNFINISHED} builds under way; wait for one, or delete its template"),
            ));
        }
        lock(&self.store).put(Table::Builds, &job.id, &job)?;
        jobs.push(job);
        Ok(reply::json(202, &told))
    }

    /// Returns whether there was one that had not started.
    pub fn cancel_build(&self, account: &Account, id: &str) -> Answer<bool> {
        let is_it =
            |job: &mut Job| job.id == id && job.tenant == account.tenant && job.status == Status::Waiting;
        let cancelled = lock(&self.builds).extract_if(.., is_it).count() > 0;
        Ok(cancelled.then(|| lock(&self.store).delete(Table::Builds, id)).transpose()?.is_some())
    }

    pub fn start_build(
        self: &Arc<Self>,
        account: &Account,
        id: &str,
        recipe: std::result::Result<Recipe, String>,
    ) -> Answer {
        let job = self.with_job(Some(&account.tenant), id, |job| {
            (job.status == Status::Waiting)
                .then_some(())
                .ok_or_else(|| Refusal(409, "that build has been started already".into()))?;
            job.status = Status::Building;
            Ok(job.clone())
        })?;
        let fail = |Refusal(_, reason): &Refusal| drop(self.finish_build(id, Some(reason.clone())));
        let recipe = recipe
            .map_err(Refusal::bad)
            .and_then(|recipe| steps::check(&recipe, &job).map(|()| recipe))
            .inspect_err(fail)?;
        let (server, account, request) =
            (Arc::clone(self), account.clone(), log::request().unwrap_or_default());
        let build = move || {
            log::set_request(&request);
            let reason = server.run_build(&account, &job, &recipe).err().map(|Refusal(_, reason)| reason);
            let fields = json!({ "tenant": job.tenant, "template": job.id, "succeeded": reason.is_none() });
            log::info("build.end", "the build has ended", fields);
            server.finish_build(&job.id, reason).unwrap_or_else(log::error);
        };
        std::thread::Builder::new()
            .spawn(build)
            .step("start the build")
            .map_err(Refusal::from)
            .inspect_err(fail)?;
        Ok(reply::json(202, &json!({})))
    }

    pub fn build_status(&self, account: &Account, id: &str, from: usize) -> Answer {
        self.with_job(Some(&account.tenant), id, |job| {
            let lines = || job.log.iter().skip(from).take(100);
            let entries: Value = lines().map(|(time, line)| json!({ "timestamp": date(*time), "level": "info", "message": line })).collect();
            let logs: Vec<_> = lines().map(|(_, line)| line).collect();
            let mut told = json!({ "templateID": id, "buildID": build_id(id), "status": job.status, "logs": logs, "logEntries": entries });
            job.reason.iter().for_each(|reason| told["reason"] = json!({ "message": reason }));
            Ok(reply::json(200, &told))
        })
    }

    pub fn find_alias(&self, account: &Account, name: &str) -> Answer {
        let told = match self.find_snapshot(&account.tenant, name) {
            Some(own) => json!({ "templateID": own.id, "public": false, "createdAt": date(own.created) }),
            None => {
                self.ceiling(&account.tenant, name).map(|_| json!({ "templateID": name, "public": true }))?
            }
        };
        Ok(reply::json(200, &told))
    }
}
