//! What is known of one build.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cofferdam_api::Sizing;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Waiting,
    Building,
    Ready,
    Error,
}

/// One build. It is stored, so fields are only added.
#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// The template's too.
    pub id: String,
    pub tenant: String,
    pub names: Vec<String>,
    pub sizing: Sizing,
    pub created: SystemTime,
    pub status: Status,
    pub log: Vec<(SystemTime, String)>,
    pub reason: Option<String>,
    /// The one in which its steps run.
    pub sandbox: Option<String>,
    /// By the hash that the steps name them by.
    #[serde(skip)]
    pub uploads: BTreeMap<String, crate::archive::Upload>,
}

pub(crate) const MAX_TAGS: usize = 16;

/// E2B's id for the build that made this template, which its SDKs take to be a UUID.
pub(crate) fn build_id(template: &str) -> String {
    let digits = cofferdam_api::hash(template);
    format!(
        "{}-{}-8{}-8{}-{}",
        &digits[..8],
        &digits[8..12],
        &digits[13..16],
        &digits[17..20],
        &digits[20..32]
    )
}

impl Job {
    pub(crate) fn is_finished(&self) -> bool {
        matches!(self.status, Status::Ready | Status::Error)
    }
}
