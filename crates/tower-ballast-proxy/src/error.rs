use std::fmt;

use tower_ballast::policy::PolicyError;

/// Why the proxy cannot start.
#[derive(Debug)]
pub struct Error(pub(crate) anyhow::Error);

impl Error {
    /// Whether the [`RouteOptions`](crate::RouteOptions) are at fault, and not a file or the system.
    pub fn is_bad_option(&self) -> bool {
        self.0.is::<BadOption>()
    }

    /// The problems of a policy, if they are the cause.
    pub fn policy_error(&self) -> Option<&PolicyError> {
        self.0.downcast_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source()
    }
}

#[derive(Debug)]
pub(crate) struct BadOption(pub(crate) String);

impl fmt::Display for BadOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadOption {}
