//! A stored form for values that JSON would change. It writes `null` for a float that is not finite,
//! and for `Some(None)` or `Some(())`, all of which would come back as `None`.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_value::Value;

use crate::outcome::BoxError;

pub(super) const FORMAT: &str = "exact/1";

/// Serde's data model, with each node tagged. Floats are their bits.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Exact {
    F32(u32),
    F64(u64),
    None,
    Some(Box<Exact>),
    Newtype(Box<Exact>),
    Bytes(Vec<u8>),
    Seq(Vec<Exact>),
    Map(Vec<(Exact, Exact)>),
    /// Whatever JSON keeps as it is.
    Plain(Value),
}

impl Exact {
    /// This form of `value`, if JSON would change it.
    pub(super) fn if_needed(value: &impl Serialize) -> Option<Self> {
        let tree = serde_value::to_value(value).ok()?;
        is_changed(&tree).then(|| tree.into())
    }

    pub(super) fn read<T: DeserializeOwned>(self) -> Result<T, BoxError> {
        Ok(Value::from(self).deserialize_into()?)
    }
}

fn is_changed(value: &Value) -> bool {
    match value {
        Value::F32(float) => !float.is_finite(),
        Value::F64(float) => !float.is_finite(),
        Value::Option(Some(inner)) => is_null(inner) || is_changed(inner),
        Value::Newtype(inner) => is_changed(inner),
        Value::Seq(items) => items.iter().any(is_changed),
        Value::Map(entries) => entries.values().any(is_changed),
        _ => false,
    }
}

fn is_null(value: &Value) -> bool {
    match value {
        Value::Newtype(inner) => is_null(inner),
        value => matches!(value, Value::Unit | Value::Option(None)),
    }
}

impl From<Value> for Exact {
    fn from(value: Value) -> Self {
        match value {
            Value::F32(float) => Self::F32(float.to_bits()),
            Value::F64(float) => Self::F64(float.to_bits()),
            Value::Option(None) => Self::None,
            Value::Option(Some(inner)) => Self::Some(Box::new((*inner).into())),
            Value::Newtype(inner) => Self::Newtype(Box::new((*inner).into())),
            Value::Bytes(bytes) => Self::Bytes(bytes),
            Value::Seq(items) => Self::Seq(items.into_iter().map(Into::into).collect()),
            Value::Map(map) => {
                Self::Map(map.into_iter().map(|(k, v)| (k.into(), v.into())).collect())
            }
            plain => Self::Plain(plain),
        }
    }
}

impl From<Exact> for Value {
    fn from(exact: Exact) -> Self {
        match exact {
            Exact::F32(bits) => Self::F32(f32::from_bits(bits)),
            Exact::F64(bits) => Self::F64(f64::from_bits(bits)),
            Exact::None => Self::Option(None),
            Exact::Some(inner) => Self::Option(Some(Box::new((*inner).into()))),
            Exact::Newtype(inner) => Self::Newtype(Box::new((*inner).into())),
            Exact::Bytes(bytes) => Self::Bytes(bytes),
            Exact::Seq(items) => Self::Seq(items.into_iter().map(Into::into).collect()),
            Exact::Map(map) => {
                Self::Map(map.into_iter().map(|(k, v)| (k.into(), v.into())).collect())
            }
            Exact::Plain(plain) => plain,
        }
    }
}
