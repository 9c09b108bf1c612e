//! A tenant's templates, their builds and their tags, in E2B's words. A template is all the builds of one name.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use cofferdam_api::operation::{AssignTags, RemoveTags, TemplateView};
use cofferdam_api::page::Paging;
use cofferdam_api::reply::{Answer, Refusal};
use cofferdam_api::{USUAL_MEMORY_BYTES, date, lock, no_template, reply};
use cofferdam_state::check_name;
use serde_json::{Value, json};

use crate::describe::ENVD_VERSION;
use crate::job::{Job, MAX_TAGS, Status, build_id};
use crate::quota::Account;
use crate::records::Snapshot;
use crate::state::Server;
use crate::store::Table;

/// The tag of the build that a bare name starts.
const DEFAULT: &str = "default";

fn key(time: SystemTime) -> u128 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos()
}

fn tag_of(name: &str) -> &str {
    name.split_once(':').map_or(DEFAULT, |(_, tag)| tag)
}

/// The template that a build of these names is of.
pub(crate) fn template_in(names: &[String]) -> &str {
    names.first().and_then(|name| name.split(':').next()).unwrap_or_default()
}

/// The names that these tags make, each of which may come as `TAG` or as `TEMPLATE:TAG`.
pub(crate) fn names_for(template: &str, tags: &[String]) -> Answer<Vec<String>> {
    if !(1..=MAX_TAGS).contains(&tags.len()) {
        return Err(Refusal::bad(format!("give from 1 to {MAX_TAGS} tags")));
    }
    let name = |tag: &String| {
        let tag = tag.strip_prefix(template).and_then(|rest| rest.strip_prefix(':')).unwrap_or(tag);
        let tag = check_name(tag).map_err(|rule| Refusal::bad(format!("a tag is not valid: {rule}")))?;
        Ok(if tag == DEFAULT { template.into() } else { format!("{template}:{tag}") })
    };
    tags.iter().map(name).collect()
}

/// The tags that lead to the build at `index`. A later build takes a name from an earlier one.
fn tags_of(builds: &[Snapshot], index: usize) -> Vec<&str> {
    let is_its = |name: &&String| builds[index + 1..].iter().all(|later| !later.names.contains(name));
    builds[index].names.iter().filter(is_its).map(|name| tag_of(name)).collect()
}

fn describe_build(builds: &[Snapshot], index: usize) -> Value {
    let (Snapshot { id, build, created, .. }, tags) = (&builds[index], tags_of(builds, index));
    json!({
        "buildID": build_id(id), "status": Status::Ready, "tags": tags, "envdVersion": ENVD_VERSION,
        "createdAt": date(*created), "updatedAt": date(*created), "finishedAt": date(*created),
        "cpuCount": build.cpus, "memoryMB": build.memory_bytes >> 20, "diskSizeMB": build.disk_bytes >> 20,
    })
}

fn describe_job(job: &Job) -> Value {
    json!({
        "buildID": build_id(&job.id), "status": job.status, "tags": job.names.iter().map(|name| tag_of(name)).collect::<Vec<_>>(),
        "createdAt": date(job.created), "updatedAt": date(job.log.last().map_or(job.created, |(time, _)| *time)),
        "cpuCount": job.sizing.cpus.unwrap_or(1),
        "memoryMB": job.sizing.memory_mib.map_or(USUAL_MEMORY_BYTES >> 20, u64::from),
    })
}

/// `builds` are those of one template, oldest first. E2B's versions of the answer are served as one.
fn summarize(builds: &[Snapshot]) -> Option<Value> {
    let (first, last, name) = (builds.first()?, builds.last()?, builds.last()?.template_name()?);
    let all: Vec<_> = (0..builds.len()).rev().map(|index| describe_build(builds, index)).collect();
    let mut told = json!({
        "templateID": last.id, "buildID": build_id(&last.id), "names": [name], "aliases": [name], "public": false,
        "isDefault": false, "createdAt": date(first.created), "updatedAt": date(last.created), "createdBy": null,
        "lastSpawnedAt": null, "spawnCount": 0, "buildCount": builds.len(), "buildStatus": Status::Ready,
        "envdVersion": ENVD_VERSION, "cpuCount": last.build.cpus, "memoryMB": last.build.memory_bytes >> 20,
        "diskSizeMB": last.build.disk_bytes >> 20, "builds": all.iter().take(20).collect::<Vec<_>>(),
    });
    if let Some(build) =
        all.iter().find(|build| build["tags"].as_array().is_some_and(|tags| tags.contains(&DEFAULT.into())))
    {
        told["defaultBuild"] = build.clone();
    }
    Some(told)
}

impl Server {
    /// Oldest first.
    pub(crate) fn builds_of(&self, tenant: &str, template: &str) -> Vec<Snapshot> {
        let is_its =
            |build: &&Snapshot| build.build.tenant == tenant && build.template_name() == Some(template);
        let mut builds: Vec<_> = lock(&self.snapshots).iter().filter(is_its).cloned().collect();
        builds.retain(|build| self.still_has(build));
        builds
    }

    /// The name of the template that has this id, this name, or this name and tag.
    fn template_named(&self, tenant: &str, wanted: &str) -> String {
        let found = self.find_snapshot(tenant, wanted);
        found.as_ref().and_then(Snapshot::template_name).unwrap_or(wanted).into()
    }

    pub fn list_templates(&self, account: &Account, paging: &Paging) -> reply::Reply {
        let mut templates = BTreeMap::<String, Vec<_>>::new();
        for snapshot in
            lock(&self.snapshots).iter().filter(|snapshot| snapshot.build.tenant == account.tenant)
        {
            if let Some(name) = snapshot.template_name() {
                templates.entry(name.into()).or_default().push(snapshot.clone());
            }
        }
        templates.values_mut().for_each(|builds| builds.retain(|build| self.still_has(build)));
        let item = |builds: &Vec<Snapshot>| Some((key(builds.last()?.created), summarize(builds)?));
        paging.reply(templates.values().filter_map(item).collect())
    }

    pub fn show_template(&self, account: &Account, wanted: &str, view: TemplateView) -> Answer {
        let name = self.template_named(&account.tenant, wanted);
        let builds = self.builds_of(&account.tenant, &name);
        let summary = summarize(&builds).ok_or_else(|| no_template(wanted));
        match view {
            TemplateView::Summary => Ok(reply::json(200, &summary?)),
            TemplateView::Tags => {
                let tags = builds.iter().enumerate().flat_map(|(index, build)| {
                    let describe = |tag| json!({ "tag": tag, "buildID": build_id(&build.id), "createdAt": date(build.created) });
                    tags_of(&builds, index).into_iter().map(describe)
                });
                summary.map(|_| reply::json(200, &tags.collect()))
            }
            TemplateView::Builds { statuses, tags, paging } => {
                let ready = builds
                    .iter()
                    .enumerate()
                    .map(|(index, build)| (key(build.created), describe_build(&builds, index)));
                let jobs = lock(&self.builds);
                let others = jobs.iter().filter(|job| {
                    job.tenant == account.tenant
                        && job.status != Status::Ready
                        && template_in(&job.names) == name
                });
                let mut items: Vec<_> =
                    ready.chain(others.map(|job| (key(job.created), describe_job(job)))).collect();
                if items.is_empty() {
                    return Err(no_template(wanted));
                }
                let is_among = |wanted: &Option<Vec<String>>, own: &[Value]| {
                    wanted
                        .as_ref()
                        .is_none_or(|wanted| wanted.iter().any(|one| own.iter().any(|its| its == one)))
                };
                items.retain(|(_, item)| {
                    is_among(&statuses, std::slice::from_ref(&item["status"]))
                        && is_among(&tags, item["tags"].as_array().map_or(&[], Vec::as_slice))
                });
                Ok(paging.reply(items))
            }
        }
    }

    pub fn assign_tags(&self, account: &Account, AssignTags { target, tags }: &AssignTags) -> Answer {
        let build = self.find_snapshot(&account.tenant, target).ok_or_else(|| no_template(target))?;
        let template =
            build.template_name().ok_or_else(|| Refusal::bad("only a template's build takes tags"))?;
        let names = names_for(template, tags)?;
        if build.names.iter().filter(|name| !names.contains(name)).count() + names.len() > MAX_TAGS + 1 {
            return Err(Refusal::bad(format!("a build may have {MAX_TAGS} tags")));
        }
        self.move_names(account, template, &names, Some(&build.id))?;
        let tags: Vec<_> = names.iter().map(|name| tag_of(name)).collect();
        Ok(reply::json(201, &json!({ "tags": tags, "buildID": build_id(&build.id) })))
    }

    pub fn remove_tags(&self, account: &Account, RemoveTags { name, tags }: &RemoveTags) -> Answer {
        let template = self.template_named(&account.tenant, name);
        if self.builds_of(&account.tenant, &template).is_empty() {
            return Err(no_template(name));
        }
        self.move_names(account, &template, &names_for(&template, tags)?, None).map(|()| reply::done())
    }

    /// Takes the names from all the template's builds, and gives them to the one with the id `to`.
    pub(crate) fn move_names(
        &self,
        account: &Account,
        template: &str,
        names: &[String],
        to: Option<&str>,
    ) -> Answer<()> {
        let is_affected =
            |build: &Snapshot| Some(&*build.id) == to || build.names.iter().any(|name| names.contains(name));
        let mut affected = self.builds_of(&account.tenant, template);
        affected.retain(is_affected);
        affected.iter().try_for_each(|build| self.withdraw(&build.id))?;
        // The target comes first, so that no crash leaves a tag with no build.
        affected.sort_by_key(|build| Some(&*build.id) != to);
        let mut all = lock(&self.snapshots);
        for id in affected.iter().map(|build| &build.id) {
            let Some(build) = all.iter_mut().find(|build| build.id == *id) else { continue };
            let mut changed = Snapshot { template: Some(template.into()), ..build.clone() };
            changed.names.retain(|name| !names.contains(name));
            if Some(id.as_str()) == to {
                changed.names.extend(names.iter().cloned().collect::<std::collections::BTreeSet<_>>());
            }
            lock(&self.store).put(Table::Snapshots, id, &changed)?;
            *build = changed;
        }
        Ok(())
    }
}
