//! What a step asks of an executor that can reserve things.

use serde::{Deserialize, Serialize};

use super::fields::Field;

const UNITS: [(&str, u64); 6] = [
    ("MiB", 1 << 20),
    ("GiB", 1 << 30),
    ("TiB", 1 << 40),
    ("MB", 1_000_000),
    ("GB", 1_000_000_000),
    ("TB", 1_000_000_000_000),
];

/// A step's `resources`. What it leaves out is the executor's choice.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    cpus: Option<u32>,
    memory: Option<u64>,
    gpus: Option<u32>,
}

impl Resources {
    /// How many processors.
    pub fn cpus(&self) -> Option<u32> {
        self.cpus
    }

    /// How many bytes of memory.
    pub fn memory(&self) -> Option<u64> {
        self.memory
    }

    /// How many GPUs.
    pub fn gpus(&self) -> Option<u32> {
        self.gpus
    }

    pub(super) fn read(field: &Field<'_>) -> Self {
        field.only(&["cpus", "memory", "gpus"]);
        let count = |key, least| Some(field.get(key)?.integer(least..=100_000)?.cast_unsigned());
        Self {
            cpus: count("cpus", 1),
            memory: field.get("memory").and_then(|size| size.parsed(bytes)),
            gpus: count("gpus", 0),
        }
    }
}

fn bytes(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let size = UNITS.iter().find_map(|(unit, factor)| {
        let number = lower.strip_suffix(&unit.to_ascii_lowercase())?;
        Some(number.trim().parse::<f64>().ok()? * *factor as f64)
    });
    let size = size.filter(|size| (1.0..1e18).contains(size));
    size.map(|size| size as u64).ok_or_else(|| {
        format!(
            "{text:?} is not a size such as \"8GiB\"; the units are MiB, GiB, TiB, MB, GB and TB"
        )
    })
}
