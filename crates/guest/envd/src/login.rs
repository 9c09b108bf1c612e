//! The SDKs run each command in a login shell, whose profile may reset PATH. What was asked for goes back in front.

pub(crate) const SAVED: &str = "COFFERDAM_PATH";

/// Goes before a script, on its first line.
pub(crate) const RESTORE: &str = r#"case :$PATH: in *:"$COFFERDAM_PATH":*) ;; *) PATH=$COFFERDAM_PATH:$PATH ;; esac; unset COFFERDAM_PATH; "#;

/// The words that run a script as the SDKs would.
pub fn shell(script: &str) -> [&str; 5] {
    let login = r#"export COFFERDAM_PATH=$PATH; shell=/bin/bash; [ -x $shell ] || shell=sh; exec $shell -l -c "$0$1""#;
    ["sh", "-c", login, RESTORE, script]
}
