//! Resumes a download that is cut, unseen by its reader.
//!
//! Each resume is a call of the same stack, so breakers, governance and limits apply to it.

mod body;
mod content;
mod download;

pub(super) use body::watch;
pub(super) use download::{Asked, Download, Reply, SendAgain};
