//! What a tenant does to a served sandbox, as the server sees it from outside.

use serde::{Deserialize, Serialize};

use crate::Event;

/// One request to a sandbox. It has the names of variables, and neither their values nor the content of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activity {
    /// `bytes` is the length of all the words, of which a long command keeps only the start.
    Command {
        user: Option<String>,
        words: Vec<String>,
        bytes: usize,
        directory: Option<String>,
        variables: Vec<String>,
    },
    Code {
        language: Option<String>,
        context: Option<String>,
        code: String,
        bytes: usize,
        variables: Vec<String>,
    },
    File {
        call: String,
        user: Option<String>,
        path: String,
        destination: Option<String>,
    },
    /// Any other call to E2B's service, to the code interpreter or to the control plane.
    Call(String),
    /// A connection to a port of the workload's.
    Port(u16),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Access {
    /// The id of the caller's key. A public port needs none.
    pub key: Option<String>,
    /// The request's id, as in the server's log.
    pub request: String,
    pub activity: Activity,
}

impl From<Access> for Event {
    fn from(Access { key, request, activity }: Access) -> Self {
        match activity {
            Activity::Command { user, words, bytes, directory, variables } => {
                Self::ApiCommand { key, request, user, command: words, bytes, directory, variables }
            }
            Activity::Code { language, context, code, bytes, variables } => {
                Self::ApiCode { key, request, language, context, code, bytes, variables }
            }
            Activity::File { call, user, path, destination } => {
                Self::ApiFile { key, request, call, user, path, destination }
            }
            Activity::Call(call) => Self::ApiCall { key, call },
            Activity::Port(port) => Self::ApiPort { key, port },
        }
    }
}
