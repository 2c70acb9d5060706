//! The two forms of the attempt loop. They differ in what their futures need to be `Send`.

/// See the module.
pub trait Form<Res>: Default {
    /// Whether attempts have time limits and permits.
    const GUARDS_ATTEMPTS: bool;

    /// Keeps a failed reply for a call whose retry may wait in vain, and gives up the one before.
    fn swap_reply(&mut self, _: Option<Res>) -> Option<Res> {
        None
    }
}

/// For `RetryLayer`, whose future never holds a response.
#[derive(Debug, Default)]
pub struct RetryOnly;

impl<Res> Form<Res> for RetryOnly {
    const GUARDS_ATTEMPTS: bool = false;
}

/// For a stack.
#[derive(Debug)]
pub struct Whole<Res>(Option<Res>);

impl<Res> Default for Whole<Res> {
    fn default() -> Self {
        Self(None)
    }
}

impl<Res> Form<Res> for Whole<Res> {
    const GUARDS_ATTEMPTS: bool = true;

    fn swap_reply(&mut self, reply: Option<Res>) -> Option<Res> {
        std::mem::replace(&mut self.0, reply)
    }
}
