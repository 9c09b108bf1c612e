//! The binary by itself. The conformance suite has the cases that need sandboxes.

use std::process::Command;

#[test]
fn each_command_is_shown_as_users_type_it() {
    for name in ["serve", "key", "tenant", "drain", "backup", "restore", "gateway", "controller"] {
        let help =
            Command::new(env!("CARGO_BIN_EXE_cofferdam-server")).args([name, "--help"]).output().unwrap();
        let text = String::from_utf8(help.stdout).unwrap();
        assert!(help.status.success() && text.contains(&format!("Usage: cofferdam {name}")), "{text}");
    }
}
