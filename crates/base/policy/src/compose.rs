//! Lays one policy over those that it extends.

use toml::{Table, Value};

use crate::{Policy, toml_text};

/// The keys that some files have set. Lists add up, tables merge, and a later value replaces an earlier one.
#[derive(Default)]
pub struct Layers(Table);

impl Layers {
    /// `policy` is what `bytes` parse to, with its paths anchored.
    pub fn add(&mut self, bytes: &[u8], policy: &Policy) -> Result<(), String> {
        let written: Table = toml_text(bytes).parse().map_err(text)?;
        merge(&mut self.0, Table::try_from(policy).map_err(text)?, &written);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn finish(mut self) -> Result<Policy, String> {
        self.0.remove("extends");
        let policy: Policy = self.0.try_into().map_err(text)?;
        policy.watch.effective_rules().map_err(|(_, fault)| text(fault))?;
        Ok(policy)
    }
}

fn text(error: impl ToString) -> String {
    error.to_string()
}

fn merge(into: &mut Table, values: Table, written: &Table) {
    for (key, value) in values {
        match (written.get(&key), into.get_mut(&key), value) {
            (None, ..) => {}
            (_, Some(Value::Array(list)), Value::Array(more)) => {
                // In some lists the last entry for a name wins.
                list.retain(|item| !more.contains(item));
                list.extend(more);
            }
            (Some(Value::Table(written)), _, Value::Table(values)) => {
                if let Value::Table(inner) = into.entry(key).or_insert(Table::new().into()) {
                    merge(inner, values, written);
                }
            }
            (_, _, value) => drop(into.insert(key, value)),
        }
    }
}
