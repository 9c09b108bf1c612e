//! The control plane's operations. Where E2B's JSON has a body, these have its names too.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::network::NetworkRequest;
use crate::page::Paging;

pub const MAX_FORKS: usize = 100;

#[derive(Serialize, Deserialize)]
pub enum Operation {
    Create(NewSandbox, Sizing),
    List(Filter, Paging),
    /// By its public id.
    OnSandbox(String, OnSandbox),
    ListSnapshots {
        sandbox: Option<String>,
        name: Option<String>,
        paging: Paging,
    },
    DeleteTemplate(String),
    FindAlias(String),
    ListTemplates(Paging),
    /// By its name or its id.
    ShowTemplate(String, TemplateView),
    AssignTags(AssignTags),
    RemoveTags(RemoveTags),
    RequestBuild(NewBuild, Sizing),
    OfferUpload {
        build: String,
        hash: String,
    },
    /// With a recipe that could not be read, the build fails for that cause.
    StartBuild(String, Result<Recipe, String>),
    BuildStatus {
        build: String,
        from_line: usize,
    },
}

#[derive(Serialize, Deserialize)]
pub enum TemplateView {
    Summary,
    Tags,
    Builds { statuses: Option<Vec<String>>, tags: Option<Vec<String>>, paging: Paging },
}

#[derive(Serialize, Deserialize)]
pub struct AssignTags {
    /// The build, as `NAME:TAG` or `NAME`.
    pub target: String,
    pub tags: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct RemoveTags {
    pub name: String,
    pub tags: Vec<String>,
}

impl Operation {
    /// What the logs call it, unless it changes nothing.
    pub fn change(&self) -> Option<&'static str> {
        Some(match self {
            Self::Create(..) => "create",
            Self::OnSandbox(_, operation) => match operation {
                OnSandbox::Kill => "kill",
                OnSandbox::SetTimeout(_) => "set-timeout",
                OnSandbox::SetRetention(_) => "set-retention",
                OnSandbox::Pause { .. } => "pause",
                OnSandbox::Connect { .. } => "connect",
                OnSandbox::Fork(_) => "fork",
                OnSandbox::Snapshot { .. } => "snapshot",
                OnSandbox::SetNetwork(_) => "set-network",
                OnSandbox::Grant { .. } => "grant",
                OnSandbox::Revoke(_) => "revoke",
                OnSandbox::Describe
                | OnSandbox::Metrics { .. }
                | OnSandbox::Log { .. }
                | OnSandbox::Grants => {
                    return None;
                }
            },
            Self::DeleteTemplate(_) => "delete-template",
            Self::AssignTags(_) => "assign-tags",
            Self::RemoveTags(_) => "remove-tags",
            Self::RequestBuild(..) => "request-build",
            Self::StartBuild(..) => "build",
            Self::List(..)
            | Self::ListSnapshots { .. }
            | Self::FindAlias(_)
            | Self::ListTemplates(_)
            | Self::ShowTemplate(..)
            | Self::OfferUpload { .. }
            | Self::BuildStatus { .. } => return None,
        })
    }

    /// The sandbox, snapshot or template that it names.
    pub fn subject(&self) -> Option<&str> {
        match self {
            Self::OnSandbox(id, _) | Self::DeleteTemplate(id) | Self::StartBuild(id, _) => Some(id),
            Self::AssignTags(AssignTags { target: name, .. })
            | Self::RemoveTags(RemoveTags { name, .. })
            | Self::RequestBuild(NewBuild { name, .. }, _) => Some(name),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum OnSandbox {
    Describe,
    Kill,
    SetTimeout(u32),
    SetRetention(Option<u32>),
    Pause { keeps_memory: bool },
    Connect { seconds: Option<u32>, keeps_memory: bool, sizing: Sizing },
    Metrics { start: Option<u64>, end: Option<u64> },
    Fork(Forks),
    Snapshot { name: Option<String>, keeps_memory: bool },
    SetNetwork(NetworkRequest),
    Log { from: usize, only_alerts: bool },
    Grants,
    Grant { host: String, seconds: u32 },
    Revoke(String),
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sizing {
    #[serde(rename = "cpuCount")]
    pub cpus: Option<u32>,
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template: Option<String>,
    pub timeout: Option<u32>,
    pub metadata: Option<BTreeMap<String, String>>,
    pub env_vars: Option<BTreeMap<String, String>>,
    pub auto_pause: Option<bool>,
    pub auto_pause_memory: Option<bool>,
    pub auto_resume: Option<AutoResume>,
    pub paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    pub network: Option<NetworkRequest>,
}

#[derive(Serialize, Deserialize)]
pub struct AutoResume {
    pub enabled: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub struct Filter {
    pub metadata: BTreeMap<String, String>,
    pub states: Option<Vec<String>>,
    pub template: Option<String>,
    pub started_after: Option<SystemTime>,
}

#[derive(Serialize, Deserialize)]
pub struct Forks {
    pub count: Option<usize>,
    pub timeout: Option<u32>,
}

impl Forks {
    /// The most that a request with this body can start.
    pub fn count_in(body: &[u8]) -> u64 {
        serde_json::from_slice(body).ok().and_then(|asked: Self| asked.count).unwrap_or(1).min(MAX_FORKS)
            as u64
    }
}

#[derive(Serialize, Deserialize)]
pub struct NewBuild {
    #[serde(alias = "alias")]
    pub name: String,
    pub tags: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Recipe {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    #[serde(default)]
    pub steps: Vec<Instruction>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    /// No step comes from the cache.
    pub force: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Instruction {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    /// Neither this step nor a later one comes from the cache.
    pub force: Option<bool>,
}
