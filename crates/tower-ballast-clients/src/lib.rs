//! The tower-ballast stack around the clients that you already use. Each module is a cargo feature
//! of the same name, and none is on by default.

#[cfg(feature = "publish")]
pub mod publish;
