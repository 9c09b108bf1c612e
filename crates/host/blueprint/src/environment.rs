//! The command's environment.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use cofferdam_wire::init::PROXY_PORT;

use crate::blueprint::Blueprint;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Named one by one, because `LC_` is a common prefix for smuggling other variables through SSH.
const INHERITED: &[&str] = &[
    "PATH",
    "TERM",
    "TZ",
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_ADDRESS",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_IDENTIFICATION",
    "LC_MEASUREMENT",
    "LC_MESSAGES",
    "LC_MONETARY",
    "LC_NAME",
    "LC_NUMERIC",
    "LC_PAPER",
    "LC_TELEPHONE",
    "LC_TIME",
];

pub fn build(
    Blueprint { id, spec, image, account, view, inside, .. }: &Blueprint,
) -> Vec<(OsString, OsString)> {
    let mut variables = BTreeMap::<OsString, OsString>::new();
    let mut set = |name: &str, value: OsString| variables.insert(name.into(), value);
    set("PATH", DEFAULT_PATH.into());
    set("HOME", view.home.clone().into());
    set("USER", account.name.clone().into());
    set("LOGNAME", account.name.clone().into());
    for (name, value) in
        image.iter().flat_map(|image| &image.config.env).filter_map(|variable| variable.split_once('='))
    {
        set(name, value.into());
    }
    set("COFFERDAM_SANDBOX", id.into());
    // Set even when nothing is allowed, so that a refusal can explain itself.
    for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
        set(name, format!("http://127.0.0.1:{PROXY_PORT}").into());
    }
    // Recent versions of Node follow those variables only when asked to.
    set("NODE_USE_ENV_PROXY", "1".into());
    for name in ["no_proxy", "NO_PROXY"] {
        set(name, "localhost,127.0.0.1,::1".into());
    }
    for (name, value) in &inside.variables {
        set(name, value.into());
    }
    // The caller's PATH names directories of the host's.
    let is_wanted = |name: &&&str| image.is_none() && !spec.is_served || **name != "PATH";
    let asked = &spec.policy.env.set;
    let inherited = INHERITED.iter().filter(is_wanted).map(|name| (*name, None));
    for (name, value) in
        inherited.chain(asked.iter().map(|variable| (variable.name.as_str(), variable.value.clone())))
    {
        if let Some(value) = value.or_else(|| std::env::var_os(name)) {
            set(name, value);
        }
    }
    for (name, placeholder) in &inside.placeholders {
        set(name, placeholder.into());
    }
    // An image has a /usr/local/bin that the service can write to.
    if let Some(path) = variables.get_mut(OsStr::new("PATH")).filter(|_| spec.is_served && image.is_none()) {
        *path = [crate::served::TOOLS.as_ref(), path.as_os_str()].join(OsStr::new(":"));
    }
    variables.into_iter().collect()
}
