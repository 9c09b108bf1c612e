//! Tests of the rendered page, as a string and in a browser.

mod bounds;
mod browser;
mod hostile;
mod meaning;
mod samples;
