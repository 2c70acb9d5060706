//! Each layer's part of a service's settings, which a reload replaces.

use std::sync::Arc;

use super::plans::{Compiled, Side};
use crate::event::Events;
use crate::tuning::Dial;
use crate::{breaker, idempotency, retry, timeout};

macro_rules! dials {
    ($($layer:ident: $settings:ty = $($path:ident).+;)*) => {
        pub(super) struct Dials {
            $(pub(super) $layer: Dial<$settings>,)*
            pub(super) events: Events,
        }

        impl Dials {
            pub(super) fn new(compiled: &Compiled, side: Side) -> Self {
                Self {
                    $($layer: Dial::new(compiled.version(side, |plans| &plans.$($path).+)),)*
                    events: compiled.operation("").plans(side).total.events.clone(),
                }
            }

            pub(super) fn set(&self, compiled: &Compiled, side: Side) {
                $(self.$layer.set(compiled.version(side, |plans| &plans.$($path).+));)*
            }
        }
    };
}

dials! {
    total: timeout::Settings = total;
    keys: Option<Arc<idempotency::Plan>> = keys;
    retry: Arc<retry::Plan> = retry;
    breaker: Option<Arc<breaker::Plan>> = breakers.attempt;
    attempt: timeout::Settings = attempt;
}
