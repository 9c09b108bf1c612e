//! The file in which a program keeps a login's real tokens: the caller's own, or for a login made inside, its home's.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use cofferdam_policy::{Login, decode};
use cofferdam_proxy::{LoginPlaceholders, Tokens, unsigned};
use serde_json::{Value, json};

use crate::files::{digest, replace};
use crate::homes::Home;

#[derive(Clone)]
pub struct LoginFile {
    pub login: Login,
    callers: Option<PathBuf>,
    /// A sandbox never chooses the account that its caller's file is for, so its own login goes here.
    own: Option<PathBuf>,
}

/// Makes the objects on the way.
fn set(document: &mut Value, pointer: &str, value: Value) {
    let place = pointer.split('/').skip(1).fold(document, |above, name| {
        if !above.is_object() {
            *above = json!({});
        }
        &mut above[name]
    });
    *place = value;
}

impl LoginFile {
    pub fn new(login: &Login, home: Option<&Home>) -> Self {
        let name = format!("login-{}.json", digest(login.file.0.as_os_str().as_encoded_bytes(), 6));
        let callers = crate::caller_home().map(|home| home.join(&login.file.0));
        Self { login: login.clone(), callers, own: home.map(|home| home.path.join(name)) }
    }

    pub fn is_own(&self) -> bool {
        self.own.as_ref().is_some_and(|own| own.exists())
    }

    fn path(&self) -> Option<PathBuf> {
        if self.is_own() { &self.own } else { &self.callers }.as_ref()?.canonicalize().ok()
    }

    pub fn read(&self) -> Option<Value> {
        serde_json::from_str(&decode(&cofferdam_workspace::tree::read_small(&self.path()?)?)).ok()
    }

    fn field(&self, pointer: &str) -> Option<String> {
        let text = self.read()?.pointer(pointer)?.as_str()?.to_owned();
        (text.len() >= 4 && text.bytes().all(|byte| byte.is_ascii_graphic())).then_some(text)
    }

    pub fn access_token(&self) -> Option<String> {
        self.field(&self.login.access)
    }

    pub fn refresh_token(&self) -> Option<String> {
        self.field(&self.login.refresh)
    }

    /// The sandbox's version of the file.
    pub fn with_placeholders(&self, placeholders: &LoginPlaceholders) -> Option<Vec<u8>> {
        let Login { access, refresh, expires, identity, keep, .. } = &self.login;
        let (real, mut shown) = (self.read().filter(|real| real.pointer(access).is_some())?, json!({}));
        for pointer in keep.iter().chain(expires) {
            real.pointer(pointer).into_iter().for_each(|value| set(&mut shown, pointer, value.clone()));
        }
        if let Some((pointer, token)) =
            identity.as_ref().and_then(|pointer| Some((pointer, real.pointer(pointer)?.as_str()?)))
        {
            set(&mut shown, pointer, unsigned(token).into());
        }
        set(&mut shown, access, placeholders.access.clone().into());
        set(&mut shown, refresh, placeholders.refresh.clone().into());
        Some(shown.to_string().into())
    }

    /// While this is held, no other sandbox refreshes the login. `None` if one is doing so now.
    pub fn try_lock(&self) -> io::Result<Option<File>> {
        // Each refresh replaces the file, so the lock is on its directory.
        let directory = self.path().or(self.own.clone()).and_then(|path| Some(path.parent()?.to_owned()));
        let directory = directory.ok_or(io::ErrorKind::NotFound)?;
        // A home's own directory is locked for as long as it is in use.
        let is_homes = self.own.as_ref().is_some_and(|own| own.parent() == Some(&directory));
        let lock = File::open(if is_homes { directory.join("home.json") } else { directory })?;
        Ok(lock.try_lock().is_ok().then_some(lock))
    }

    /// Keeps all else that the file holds, or that it held `before` if its program is writing it just now.
    pub fn store(&self, tokens: &Tokens, before: &Value) -> io::Result<()> {
        let (path, mut document) = if tokens.is_new_login {
            (self.own.clone(), json!({ "version": 1 }))
        } else {
            (self.path(), self.read().unwrap_or_else(|| before.clone()))
        };
        let path = path.ok_or_else(|| io::Error::other("the sandbox has no lasting home; pass --home"))?;
        let Login { access, refresh, expires, identity, .. } = &self.login;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        let end = tokens.seconds.map(|seconds| now.saturating_add(seconds).saturating_mul(1000).into());
        let fields = [
            Some((access, tokens.access.clone().into())),
            Some(refresh).zip(tokens.refresh.clone().map(Value::from)),
            identity.as_ref().zip(tokens.identity.clone().map(Value::from)),
            expires.as_ref().zip(end),
        ];
        for (pointer, value) in fields.into_iter().flatten() {
            set(&mut document, pointer, value);
        }
        let content = serde_json::to_vec_pretty(&document)?;
        // The old tokens are spent, so on a full disk the file's own room is better used for the new.
        replace(&path, &content).or_else(|_| {
            let mut file = fs::OpenOptions::new().write(true).open(&path)?;
            file.write_all(&content).and_then(|()| file.set_len(content.len() as u64))
        })
    }
}
