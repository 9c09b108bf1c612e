//! `cofferdam tenant`, `drain`, `backup` and `restore`.

use std::time::{Duration, SystemTime};

use cofferdam_manager::{self as manager, Contents, Holdings};
use cofferdam_options::print;
use cofferdam_options::server::operate::{Backup, Drain, Tenant, TenantCommand};
use cofferdam_supervisor::Handle;
use serde_json::{Value, json};

use crate::Status;

/// How often a drain says what it is waiting for.
const NEWS_TIME: Duration = Duration::from_secs(10);

fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub fn tenant(Tenant { command }: Tenant) -> Status {
    match command {
        TenantCommand::Ls { json: true } => {
            let describe = |(name, Holdings { keys, sandboxes, snapshots, templates })| json!({ "name": name, "keys": keys, "sandboxes": sandboxes, "snapshots": snapshots, "templates": templates });
            print::line(manager::list_tenants()?.into_iter().map(describe).collect::<Value>())?;
        }
        TenantCommand::Ls { .. } => {
            let row = |(name, has): (String, Holdings)| {
                let [keys, sandboxes, snapshots, templates] =
                    [has.keys, has.sandboxes, has.snapshots, has.templates].map(|count| count.to_string());
                [name, keys, sandboxes, snapshots, templates]
            };
            print::table(
                ["NAME", "KEYS", "SANDBOXES", "SNAPSHOTS", "TEMPLATES"],
                manager::list_tenants()?.into_iter().map(row),
            )?;
        }
        TenantCommand::Rm { tenant, kubernetes: true, wait } => {
            cofferdam_fleet::remove_tenant(&tenant, wait.duration())?;
            print::line(format_args!("removed {tenant} from every node; its audit logs are kept there"))?;
        }
        TenantCommand::Rm { tenant, .. } => {
            let Holdings { keys, sandboxes, snapshots, templates } = manager::remove_tenant(&tenant)?;
            print::line(format_args!(
                "removed {tenant}, with {}, {}, {} and {}; its audit logs are kept, and so are any terms in the tenants file",
                counted(keys, "key", "keys"),
                counted(sandboxes, "sandbox", "sandboxes"),
                counted(snapshots, "snapshot", "snapshots"),
                counted(templates, "template", "templates"),
            ))?;
        }
    }
    Ok(0)
}

pub fn drain(Drain { deadline, cancel }: Drain) -> Status {
    let deadline = SystemTime::now() + deadline.map_or(Duration::ZERO, |time| time.duration());
    let mut next = NEWS_TIME;
    if !cancel {
        print::note("if you interrupt this, the drain goes on until `cofferdam drain --cancel`");
    }
    manager::orders::drain((!cancel).then_some(deadline), |waited| {
        if waited >= next {
            next += NEWS_TIME;
            let all = Handle::list().map(|(handles, _)| handles).unwrap_or_default();
            let live = all.iter().filter(|handle| handle.tenant().is_some() && handle.is_alive() == Ok(true));
            let waiting = counted(live.count(), "sandbox", "sandboxes");
            print::note(format_args!(
                "waiting for {waiting}; the server's log names any that cannot be saved"
            ));
        }
    })?;
    print::line(if cancel {
        "the drain is called off"
    } else {
        "drained: every sandbox is saved. The server takes no new one until a reboot, or `cofferdam drain --cancel`"
    })?;
    Ok(0)
}

fn describe(contents: &Contents) -> String {
    format!(
        "{}, {} and {}",
        counted(contents.keys, "key", "keys"),
        counted(contents.sandboxes, "sandbox", "sandboxes"),
        counted(contents.snapshots, "snapshot or template", "snapshots and templates"),
    )
}

/// The status is 1 if the file lacks something.
pub fn backup(Backup { file }: Backup) -> Status {
    let contents = manager::back_up(&file)?;
    contents.omissions.iter().for_each(print::note);
    let but = if contents.omissions.is_empty() { "" } else { ", but not those above" };
    print::line(format_args!(
        "backed up {} from {}{but}",
        describe(&contents),
        cofferdam_state::state_path()?.display()
    ))?;
    Ok(u8::from(!contents.omissions.is_empty()))
}

pub fn restore(Backup { file }: Backup) -> Status {
    let contents = manager::restore(&file)?;
    print::line(format_args!(
        "restored {}; keys that were revoked since the backup work again",
        describe(&contents)
    ))?;
    Ok(0)
}
