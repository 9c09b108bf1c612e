//! What every request to the service shares.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use hyper::HeaderMap;
use serde::Deserialize;

use crate::accounts::Account;
use crate::body::{Request, Response};
use crate::error::{Code, Result};
use crate::options::Options;
use crate::{body, fields, lock};

/// How long to wait when a connection cannot be accepted, as when descriptors run out.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(crate) const USUAL_USER: &str = "user";

/// For a request that names none.
#[derive(Default, Deserialize)]
pub(crate) struct Defaults {
    #[serde(rename = "defaultUser")]
    user: Option<String>,
    #[serde(rename = "defaultWorkdir")]
    directory: Option<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Service {
    pub options: Options,
    defaults: Mutex<Defaults>,
    /// What `/init` has added to the environment.
    pub variables: Mutex<BTreeMap<String, String>>,
    pub children: crate::children::Children,
}

impl Service {
    pub fn new(options: Options) -> Self {
        Self { options, ..Self::default() }
    }

    pub fn account(&self, name: Option<&str>) -> Result<Account> {
        let default = lock(&self.defaults).user.clone();
        let account = Account::find(name.or(default.as_deref()).unwrap_or(USUAL_USER), USUAL_USER)?;
        Ok(Account { is_named: name.is_some(), ..account })
    }

    /// The account that a Connect request names.
    pub fn caller(&self, headers: &HeaderMap) -> Result<Account> {
        self.account(fields::user(headers).as_deref())
    }

    /// An empty path is the default directory.
    pub fn resolve(&self, account: &Account, path: &str) -> PathBuf {
        match &lock(&self.defaults).directory {
            Some(workdir) if path.is_empty() => account.home.join(workdir),
            _ => account.resolve(path),
        }
    }
}

pub(crate) async fn init(service: &Service, request: Request) -> Result<Response> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Init {
        env_vars: Option<BTreeMap<String, String>>,
        #[serde(flatten)]
        defaults: Defaults,
    }
    let Init { env_vars, defaults } = body::parse(&body::collect(request.into_body()).await?)?;
    let variables = env_vars.unwrap_or_default();
    // One such variable would make every later command fail.
    let unusable = |(name, value): &(&String, &String)| name.contains(['=', '\0']) || value.contains('\0');
    if let Some((name, _)) = variables.iter().find(unusable) {
        return Err(Code::Invalid.because(format_args!("{name:?} cannot be an environment variable")));
    }
    lock(&service.variables).extend(variables);
    *lock(&service.defaults) = defaults;
    Ok(body::no_content())
}
