use std::fmt;

/// Why telemetry could not be set up. It names the variable at fault, and never its value.
#[derive(Debug)]
pub struct Error(String);

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// Gives a function for `map_err` that says what was being done.
    pub(crate) fn doing<E: fmt::Display>(what: &str) -> impl Fn(E) -> Self {
        move |cause| Self(format!("cannot {what}: {cause}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}
