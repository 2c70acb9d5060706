//! Thread-local cells, for the path that every call takes.
//!
//! `LocalKey`'s own `get` and `set` may panic and are not always inlined. Either makes the compiler
//! copy the whole future that a layer is building. A cell with no destructor is always there.

use std::cell::Cell;
use std::thread::LocalKey;

#[inline(always)]
pub(crate) fn get<T: Copy + Default>(key: &'static LocalKey<Cell<T>>) -> T {
    key.try_with(Cell::get).unwrap_or_default()
}

#[inline(always)]
pub(crate) fn set<T: Copy>(key: &'static LocalKey<Cell<T>>, value: T) {
    let _ = key.try_with(|cell| cell.set(value));
}
