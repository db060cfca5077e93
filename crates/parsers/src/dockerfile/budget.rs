//! Limits the work of expanding one Dockerfile. Without a limit, forty lines of `ARG a=$a$a` would need a
//! terabyte.

use std::cell::Cell;

/// How many more bytes may be produced or compared.
pub struct Budget(Cell<usize>);

impl Default for Budget {
    fn default() -> Self {
        Self(Cell::new(32 << 20))
    }
}

impl Budget {
    pub fn spend(&self, bytes: usize) -> Result<(), String> {
        self.0.set(self.0.get().saturating_sub(bytes));
        match self.is_spent() {
            true => Err("the Dockerfile's variables expand to over 32MiB in total".into()),
            false => Ok(()),
        }
    }

    pub fn is_spent(&self) -> bool {
        self.0.get() == 0
    }
}
