//! Boxes that live about as long as a call, and are used again by the thread that drops them.
//!
//! A response or a future is moved many times, so it must be small. This makes it so without an
//! allocation for each call.

use std::cell::RefCell;
use std::thread::LocalKey;

/// For each thread and type. Any more are freed.
const MAX_SPARES: usize = 128;

pub(super) type Spares<T> = RefCell<Vec<Box<T>>>;

pub(super) trait Recycle: Default + 'static {
    fn spares() -> &'static LocalKey<Spares<Self>>;

    /// Drops all that belongs to the call.
    fn clear(&mut self);
}

/// Empty until it is first written to.
#[derive(Default)]
pub(super) struct Recycled<T: Recycle>(Option<Box<T>>);

impl<T: Recycle> Recycled<T> {
    #[inline]
    pub(super) fn get(&self) -> Option<&T> {
        self.0.as_deref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self) -> Option<&mut T> {
        self.0.as_deref_mut()
    }

    #[inline]
    pub(super) fn fill(&mut self) -> &mut T {
        self.0.get_or_insert_with(|| {
            // A thread that is ending may have dropped its spares already.
            let spare = T::spares().try_with(|spares| spares.borrow_mut().pop());
            spare.ok().flatten().unwrap_or_default()
        })
    }
}

impl<T: Recycle> Drop for Recycled<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(used) = self.0.take() {
            give_back(used);
        }
    }
}

fn give_back<T: Recycle>(mut used: Box<T>) {
    used.clear();
    let _ = T::spares().try_with(|spares| {
        let mut spares = spares.borrow_mut();
        if spares.len() < MAX_SPARES {
            spares.push(used);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Secret(String);

    thread_local!(static SECRETS: Spares<Secret> = Spares::default());

    impl Recycle for Secret {
        fn spares() -> &'static LocalKey<Spares<Self>> {
            &SECRETS
        }

        fn clear(&mut self) {
            self.0.clear();
        }
    }

    #[test]
    fn a_bounded_number_of_boxes_come_back_and_are_clear() {
        let mut burst = Vec::from_iter((0..1_000).map(|_| Recycled::<Secret>::default()));
        burst.iter_mut().for_each(|it| it.fill().0.push('x'));
        drop(burst);
        assert_eq!(SECRETS.with_borrow(Vec::len), MAX_SPARES);

        let mut next = Recycled::<Secret>::default();
        assert_eq!(next.fill().0, "");
        assert_eq!(SECRETS.with_borrow(Vec::len), MAX_SPARES - 1);
    }
}
