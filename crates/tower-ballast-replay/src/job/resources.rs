//! What a step asks of an executor that can reserve things.

use serde::{Deserialize, Serialize};

use super::fields::Field;

/// A petabyte, which no machine has.
const MAX_MEMORY: u64 = 1_000_000_000_000_000;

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
        let count = |key, least| field.get(key)?.integer(least..=100_000);
        Self {
            cpus: count("cpus", 1),
            memory: field
                .get("memory")
                .and_then(|size| size.size(1..=MAX_MEMORY)),
            gpus: count("gpus", 0),
        }
    }
}
