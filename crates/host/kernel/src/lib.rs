//! The store of guest kernels.
//!
//! A distribution's kernel becomes the two files that a VMM boots: the uncompressed ELF kernel, and an
//! initramfs with the few modules that a guest needs.

pub mod apt;
mod compression;
mod cpio;
mod image;
mod modules;
mod package;
mod source;
mod store;

pub use cpio::Cpio;
pub use source::Prepared;
pub use store::{Kernel, Store};
