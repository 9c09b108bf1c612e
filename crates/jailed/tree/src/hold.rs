//! Why a change is not applied.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Hold {
    Protected,
    NewlyProtected,
    Special,
    /// Only the bits are held back. The content is applied.
    SetId,
    LeavesTree,
    Conflict,
    Unreadable,
    TooLarge,
    Failed(String),
    /// Of an undo: someone has changed the path since the sandbox did.
    ChangedSince,
    /// Of an undo: the journal lacks what was there.
    NotKept,
    /// Of an undo: the sandbox moved the file here, and its old place is not being restored.
    OnlyCopy,
    /// Of an undo: git would take commands from the file, as it did not before.
    InRepository,
    /// Of what a sandbox did: the file has too many holes to read.
    Sparse,
    /// Of an undo: a directory that the sandbox made holds someone else's files.
    NotEmpty,
}

impl Hold {
    /// A stable name, for programs.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Protected => "protected",
            Self::NewlyProtected => "newly-protected",
            Self::Special => "special",
            Self::SetId => "set-id",
            Self::LeavesTree => "leaves-tree",
            Self::Conflict => "conflict",
            Self::Unreadable => "unreadable",
            Self::TooLarge => "too-large",
            Self::Failed(_) => "failed",
            Self::ChangedSince => "changed-since",
            Self::NotKept => "not-kept",
            Self::InRepository => "in-repository",
            Self::Sparse => "sparse",
            Self::NotEmpty => "not-empty",
            Self::OnlyCopy => "only-copy",
        }
    }
}

impl fmt::Display for Hold {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Protected => "it is protected, or holds what is; make this change by hand if you want it",
            Self::NewlyProtected => {
                "tools on the host would take commands from it; name it in `diff` to read it, and in `apply` to take it"
            }
            Self::Special => "it is a device, pipe or socket; make it by hand if you need it",
            Self::SetId => "its content is applied without the setuid or setgid bit; set that by hand if you need it",
            Self::LeavesTree => {
                "it makes a symbolic link lead out of the workspace; make it by hand if you trust the target"
            }
            Self::Conflict => {
                "the host changed it too; name it in `diff` to compare, and in `apply --overwrite` to replace the host's"
            }
            Self::Unreadable => {
                "it cannot be read, or lies too deep; fix its permissions or its place, in the sandbox or on the host"
            }
            Self::TooLarge => {
                "with it the changes are larger than --disk; unless it is mostly holes, name it in `diff` and `apply`, or else copy it out with `cofferdam cp`"
            }
            Self::ChangedSince => "it has changed since the sandbox wrote it; name it in `undo --overwrite` to put it back anyway",
            Self::OnlyCopy => "the sandbox moved it here, and there is no other copy; undo its old path too, or if you have edited it, move it back",
            Self::InRepository => "its directory has become a repository, and git would take commands from it; undo that first",
            Self::Sparse => "it is a large sparse file",
            Self::NotEmpty => "it holds files that the sandbox did not make",
            Self::NotKept => "what it was before the sandbox is not kept: that did not fit, or was moved and has changed since",
            Self::Failed(cause) => return write!(out, "{cause}; fix that and apply again"),
        })
    }
}
