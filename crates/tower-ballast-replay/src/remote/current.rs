//! A target's current release, and what comes of trying to replace it.

/// Says of the current release whether it is to stay.
pub(super) type GivesWay<'a> = &'a (dyn Fn(&str) -> bool + Sync);

pub(crate) struct Current {
    pub(crate) release: String,
    pub(crate) previous: Option<String>,
}

pub(crate) enum Published {
    At {
        location: String,
        previous: Option<String>,
    },
    /// It gave way to the current release, and left nothing behind.
    Superseded,
}
