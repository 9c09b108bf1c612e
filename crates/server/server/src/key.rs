//! `cofferdam key`.

use cofferdam_api::{Key, Keys};
use cofferdam_fleet::ClusterKeys;
use cofferdam_manager::Store;
use cofferdam_options::print;
use cofferdam_options::server::key::{Arguments, Command};
use serde_json::{Value, json};

use crate::Status;

pub fn run(Arguments { command, kubernetes }: Arguments) -> Status {
    if let Some(state) = Store::missing().ok().flatten().filter(|_| !kubernetes) {
        print::note(format_args!(
            "starting a new database in {}; the server needs the same COFFERDAM_HOME",
            state.display()
        ));
    }
    let store: Box<dyn Keys> = if kubernetes { Box::new(ClusterKeys) } else { Box::new(Store::open()?) };
    match command {
        Command::Create { tenant } => print::line(store.create_key(&tenant)?)?,
        Command::Ls { json: true } => {
            let describe =
                |Key { id, tenant, created }| json!({ "id": id, "tenant": tenant, "created": created });
            print::line(store.keys()?.into_iter().map(describe).collect::<Value>())?;
        }
        Command::Ls { .. } => print::table(
            ["ID", "TENANT", "CREATED"],
            store.keys()?.into_iter().map(|key| [key.id, key.tenant, key.created]),
        )?,
        Command::Revoke { key } => store.revoke_key(&key)?,
    }
    Ok(0)
}
