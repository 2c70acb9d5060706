//! Faults that a policy asks for, so that users can test their own handling.

use rand::RngExt;

use crate::node::Nodes;
use crate::outcome::{CallId, Effect, Error, ErrorKind, Failure};
use crate::policy::InjectSettings;

impl InjectSettings {
    /// The failure of an attempt that has been delayed, if it is to fail and so not be sent.
    pub(super) fn draw(&self, is_late: bool, nodes: &Nodes, call: CallId) -> Option<Error> {
        let failure = match is_late {
            true => Failure::from_code(Failure::TIMEOUT),
            false if nodes.draw(|rng| rng.random_bool(self.error_rate)) => {
                Failure::from_code(self.code.clone())
            }
            false => return None,
        };
        let message = "the policy's [inject] failed the attempt on purpose";
        Some(Error::new(
            ErrorKind::Injected,
            call,
            failure.with_effect(Effect::NotApplied),
            message,
        ))
    }
}
