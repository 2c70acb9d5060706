//! Short byte strings that live about as long as a call, many to an allocation.

use std::cell::Cell;

use bytes::{Bytes, BytesMut};

/// A slab is used again, or freed, once all that was cut from it has been dropped. So this is also
/// the most that one short string keeps alive.
const SLAB: usize = 4096;
/// A longer string gets an allocation of its own.
const SHORT: usize = SLAB / 2;

thread_local! {
    static UNUSED: Cell<BytesMut> = Cell::default();
}

/// What `write` appends, which is at most `length` bytes.
#[inline]
pub(super) fn cut(length: usize, write: impl FnOnce(&mut BytesMut)) -> Bytes {
    if length > SHORT {
        let mut own = BytesMut::with_capacity(length);
        write(&mut own);
        return own.freeze();
    }
    // A thread that is ending may have dropped its slab already.
    let mut unused = UNUSED.try_with(Cell::take).unwrap_or_default();
    if !unused.try_reclaim(length) {
        unused = BytesMut::with_capacity(SLAB);
    }
    write(&mut unused);
    let written = unused.split().freeze();
    let _ = UNUSED.try_with(|slot| slot.set(unused));
    written
}

#[cfg(test)]
mod tests {
    use bytes::BufMut;

    use super::*;

    #[test]
    fn strings_that_are_kept_are_not_overwritten_by_later_ones() {
        let make = |length: usize| cut(length, |out| out.put_bytes(length as u8, length));
        let kept: Vec<Bytes> = (0..SLAB + 10).map(make).step_by(7).collect();
        for (bytes, length) in kept.iter().zip((0..).step_by(7)) {
            assert_eq!(bytes, &vec![length as u8; length]);
        }
    }
}
