//! Each thread's memory of the names that it has judged. The same few come with every request.

use std::cell::RefCell;
use std::collections::HashMap;

use super::Secrecy;
use super::names::Name;

/// A thread that has met more names than this starts afresh.
const MAX_NAMES: usize = 512;
/// A longer name is judged each time.
const MAX_LENGTH: usize = 64;

/// What a name says, whatever its value.
#[derive(Clone, Copy)]
pub(super) struct Judged {
    pub(super) as_header: Secrecy,
    pub(super) as_parameter: Secrecy,
    pub(super) is_referer: bool,
    pub(super) lists_protocols: bool,
}

thread_local! {
    static KNOWN: RefCell<HashMap<Box<str>, Judged, foldhash::fast::RandomState>> = RefCell::default();
}

pub(super) fn judge(name: &str) -> Judged {
    if let Ok(Some(known)) = KNOWN.try_with(|known| known.borrow().get(name).copied()) {
        return known;
    }
    let words = Name::new(name);
    let judged = Judged {
        as_header: words.as_header(),
        as_parameter: words.as_parameter(),
        is_referer: words.joined() == "referer",
        lists_protocols: words.joined() == "secwebsocketprotocol",
    };
    if name.len() <= MAX_LENGTH {
        let _ = KNOWN.try_with(|known| {
            let mut known = known.borrow_mut();
            if known.len() >= MAX_NAMES {
                known.clear();
            }
            known.insert(name.into(), judged);
        });
    }
    judged
}
