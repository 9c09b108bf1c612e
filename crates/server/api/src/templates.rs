//! The templates that every server has.

use crate::reply::Refusal;

pub const BASE: &str = "base";
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";
/// What the SDKs ask for unless they are told otherwise.
pub const OTHER_NAMES_OF_BASE: [&str; 2] = [INTERPRETER_TEMPLATE, "e2bdev/base"];
pub const USUAL_MEMORY_BYTES: u64 = 512 << 20;

pub fn no_template(name: &str) -> Refusal {
    let name = cofferdam_policy::printable(name.as_bytes(), 100);
    Refusal(
        404,
        format!("the template {name} was not found; build it, or ask the operator for an image of that name"),
    )
}
