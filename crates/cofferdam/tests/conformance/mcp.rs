//! `cofferdam mcp`, driven by the official Python client. `programs/mcp_cases.py` has the cases.

use crate::support::{Case, Finish, Suite};

crate::cases![an_agent_works_and_undoes[Shell, RootCaller], an_agent_cannot_widen_its_policy[Container, RootCaller]];

fn drive(case: &Case, name: &str) {
    case.write("../cases.py", include_str!("programs/mcp_cases.py"));
    let mut python = case.command(&[], Suite::fixtures().join("venv/bin/python").to_str().unwrap());
    python.args(["../cases.py", name]).args(case.tier.flags()).finish().succeeds();
}

fn an_agent_works_and_undoes(case: &Case) {
    drive(case, "an_agent_works_and_undoes");
}

fn an_agent_cannot_widen_its_policy(case: &Case) {
    drive(case, "an_agent_cannot_widen_its_policy");
}
