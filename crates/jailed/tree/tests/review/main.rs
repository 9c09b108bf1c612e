//! Real edits, in a real overlay and in a guest's copy, reviewed and applied to real directories.

mod conflicts;
mod equivalence;
mod faults;
mod frozen;
mod holds;
mod patch;
mod scene;
