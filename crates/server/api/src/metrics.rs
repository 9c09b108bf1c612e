//! Prometheus's text format. No metric names a tenant or a sandbox.

use std::fmt::{Display, Write};

#[derive(Clone, Copy)]
pub enum Family {
    /// Each has a name and a description.
    Counter(&'static str, &'static str),
    Gauge(&'static str, &'static str),
    Histogram(&'static str, &'static str),
}

#[derive(Default)]
pub struct Page(pub String);

impl Page {
    /// Starts a family, and returns the name of its samples.
    pub fn begin(&mut self, family: Family) -> String {
        let (kind, name, help) = match family {
            Family::Counter(name, help) => ("counter", name, help),
            Family::Gauge(name, help) => ("gauge", name, help),
            Family::Histogram(name, help) => ("histogram", name, help),
        };
        let _ = writeln!(self.0, "# HELP cofferdam_{name} {help}\n# TYPE cofferdam_{name} {kind}");
        format!("cofferdam_{name}")
    }

    #[must_use]
    pub fn one(mut self, family: Family, value: impl Display) -> Self {
        let name = self.begin(family);
        let _ = writeln!(self.0, "{name} {value}");
        self
    }

    #[must_use]
    pub fn each(
        mut self,
        family: Family,
        label: &str,
        rows: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) -> Self {
        let name = self.begin(family);
        for (row, value) in rows {
            let _ = writeln!(self.0, "{name}{{{label}=\"{row}\"}} {value}");
        }
        self
    }
}
