//! Spells a typed value as a file would, so that one parser checks both.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::document::Raw;
use super::quantity::format_duration;
use crate::protocol::Endpoint;
use crate::quota::TokenQuota;

/// What a setter of [`Config`](super::Config) takes for a key of type `T`.
///
/// That is a `T`; a `&str` for a name, a URL or a path; an array or a `Vec` for a list; and, for a
/// key that can be off, also an `Option`.
pub trait IntoSetting<T> {
    #[doc(hidden)]
    fn into_raw(self) -> Raw;
}

/// Lets `$from` stand for a key of type `$key`, given how it is spelled.
macro_rules! spelled {
    ($from:ty as $key:ty: |$value:ident| $text:expr) => {
        impl $crate::policy::IntoSetting<$key> for $from {
            fn into_raw(self) -> $crate::policy::document::Raw {
                let $value = self;
                $crate::policy::document::Raw::Text($text.to_string())
            }
        }

        impl $crate::policy::IntoSetting<Option<$key>> for $from {
            fn into_raw(self) -> $crate::policy::document::Raw {
                $crate::policy::IntoSetting::<$key>::into_raw(self)
            }
        }
    };
}
pub(crate) use spelled;

spelled!(bool as bool: |flag| flag);
spelled!(u32 as u32: |count| count);
spelled!(usize as usize: |count| count);
spelled!(f64 as f64: |number| number);
spelled!(Duration as Duration: |time| format_duration(time));
spelled!(String as String: |text| text);
spelled!(&str as String: |text| text);
spelled!(Endpoint as Endpoint: |endpoint| endpoint.url());
spelled!(String as Endpoint: |url| url);
spelled!(&str as Endpoint: |url| url);
spelled!(TokenQuota as TokenQuota: |quota| super::values::Value::Quota(quota));
spelled!(&str as TokenQuota: |quota| quota);
spelled!(PathBuf as PathBuf: |path| path.display());
spelled!(&Path as PathBuf: |path| path.display());
spelled!(&str as PathBuf: |path| path);

impl<T: IntoSetting<T>> IntoSetting<Option<T>> for Option<T> {
    fn into_raw(self) -> Raw {
        self.map_or(Raw::Null, T::into_raw)
    }
}

impl<T, V: IntoSetting<T>> IntoSetting<Vec<T>> for Vec<V> {
    fn into_raw(self) -> Raw {
        Raw::List(self.into_iter().map(V::into_raw).collect())
    }
}

impl<T, V: IntoSetting<T>> IntoSetting<Option<Vec<T>>> for Vec<V> {
    fn into_raw(self) -> Raw {
        IntoSetting::<Vec<T>>::into_raw(self)
    }
}

impl<T, V: IntoSetting<T>, const N: usize> IntoSetting<Vec<T>> for [V; N] {
    fn into_raw(self) -> Raw {
        IntoSetting::<Vec<T>>::into_raw(Vec::from(self))
    }
}

impl<T, V: IntoSetting<T>, const N: usize> IntoSetting<Option<Vec<T>>> for [V; N] {
    fn into_raw(self) -> Raw {
        IntoSetting::<Vec<T>>::into_raw(self)
    }
}
