//! Sizes, durations and counts.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::text::{InvalidValue, text_value};

/// `digits`, which may have a decimal point, times `scale`, rounded down.
fn scaled(digits: &str, scale: u64) -> Option<u64> {
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let joined = format!("{whole}{fraction}");
    if !joined.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    u64::try_from(joined.parse::<u128>().ok()?.checked_mul(scale.into())? / divisor).ok()
}

/// A number of bytes, from 1 MiB to 1024 TiB. Units are powers of 1024 however they are spelt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub(crate) u64);

impl Size {
    pub fn bytes(self) -> u64 {
        self.0
    }
}

impl FromStr for Size {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let invalid = || {
            InvalidValue::new(text, "is not a size; write a number and a unit, such as `512MiB` or `1.5g`")
        };
        let lower = text.trim().to_ascii_lowercase();
        let (digits, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let shift = match unit {
            "" | "b" => 0,
            "k" | "kb" | "ki" | "kib" => 10,
            "m" | "mb" | "mi" | "mib" => 20,
            "g" | "gb" | "gi" | "gib" => 30,
            "t" | "tb" | "ti" | "tib" => 40,
            _ => return Err(invalid()),
        };
        match scaled(digits.trim_end(), 1 << shift).ok_or_else(invalid)? {
            bytes if bytes < 1 << 20 => Err(InvalidValue::new(
                text,
                "is under 1MiB; write a larger size with its unit, such as `512MiB`",
            )),
            bytes if bytes > 1 << 50 => Err(InvalidValue::new(text, "is over 1024TiB; write a smaller size")),
            bytes => Ok(Self(bytes)),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        let (shift, unit) =
            units.into_iter().find(|(shift, _)| self.0.trailing_zeros() >= *shift).unwrap_or((0, "B"));
        write!(formatter, "{}{unit}", self.0 >> shift)
    }
}

text_value!(Size, "a size, such as \"512MiB\" or \"2g\"", numbers: true, { "type": ["string", "integer"] });

/// A duration with units, rounded down. `humantime` gets one term at a time, since its own sum can panic.
fn milliseconds(text: &str) -> Option<u64> {
    let mut terms =
        text.as_bytes().chunk_by(|last, next| !last.is_ascii_alphabetic() || next.is_ascii_alphabetic());
    let sum = terms.try_fold(Duration::ZERO, |sum, term| {
        Some(sum.saturating_add(humantime::parse_duration(str::from_utf8(term).ok()?).ok()?))
    })?;
    text.ends_with(char::is_alphabetic).then(|| sum.as_millis().try_into().unwrap_or(u64::MAX))
}

/// A time limit in whole milliseconds, from one to a year.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout(pub(crate) Duration);

impl Timeout {
    pub fn duration(self) -> Duration {
        self.0
    }
}

impl FromStr for Timeout {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        // Lower case first: to `humantime`, `10M` is ten months.
        let lower = text.trim().to_lowercase();
        let milliseconds = scaled(&lower, 1000).or_else(|| milliseconds(&lower)).ok_or_else(|| {
            InvalidValue::new(text, "is not a duration; write one such as `90s`, `10m` or `1h30m`")
        })?;
        let duration = Duration::from_millis(milliseconds);
        if !(Duration::from_millis(1)..=Duration::from_hours(365 * 24)).contains(&duration) {
            return Err(InvalidValue::new(text, "is out of range; write a duration from `1ms` to `365d`"));
        }
        Ok(Self(duration))
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.as_secs(), self.0.subsec_millis()) {
            (seconds, 0) if seconds % 3600 == 0 => write!(formatter, "{}h", seconds / 3600),
            (seconds, 0) if seconds % 60 == 0 => write!(formatter, "{}m", seconds / 60),
            (seconds, 0) => write!(formatter, "{seconds}s"),
            _ => write!(formatter, "{}ms", self.0.as_millis()),
        }
    }
}

text_value!(Timeout, "a duration, such as \"90s\" or \"10m\"", numbers: true, { "type": ["string", "number"] });

/// How long something is kept, from a second to a century. It has a unit, since `30` for 30 days would keep nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Age(pub(crate) Duration);

impl Age {
    pub fn duration(self) -> Duration {
        self.0
    }
}

impl FromStr for Age {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        // `6M` could be months or minutes.
        let duration = milliseconds(&text.trim().to_lowercase()).filter(|_| !text.trim().ends_with('M'));
        let range = Duration::from_secs(1)..=Duration::from_hours(100 * 366 * 24);
        duration.map(Duration::from_millis).filter(|age| range.contains(age)).map(Self).ok_or_else(|| {
            InvalidValue::new(
                text,
                "is not an age; write one with its unit, such as `12h`, `30d` or `7y`, up to `100y`",
            )
        })
    }
}

impl fmt::Display for Age {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_secs() {
            seconds if seconds % 86_400 == 0 => write!(formatter, "{}d", seconds / 86_400),
            _ => Timeout(self.0).fmt(formatter),
        }
    }
}

text_value!(Age, "an age, such as \"30d\"");

/// An amount of CPU time, in cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpus(u64);

impl Cpus {
    pub fn thousandths(self) -> u64 {
        self.0
    }
}

impl FromStr for Cpus {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let thousandths = scaled(text.trim(), 1000).filter(|value| (10..=4_096_000).contains(value));
        thousandths.map(Self).ok_or_else(|| {
            InvalidValue::new(
                text,
                "is not a number of CPUs; write one from 0.01 to 4096, such as `2` or `0.5`",
            )
        })
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.0 as f64 / 1000.0)
    }
}

text_value!(Cpus, "a number of CPUs, such as 2 or 0.5", numbers: true, { "type": ["number", "string"] });

/// A number of processes and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pids(pub(crate) u64);

impl Pids {
    pub fn count(self) -> u64 {
        self.0
    }
}

impl FromStr for Pids {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<Self, InvalidValue> {
        let count = text.trim().parse().ok().filter(|count| (1..=4_000_000).contains(count));
        count.map(Self).ok_or_else(|| {
            InvalidValue::new(text, "is not a number of processes; write a whole number from 1 to 4000000")
        })
    }
}

impl fmt::Display for Pids {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

text_value!(Pids, "a number of processes, such as 512", numbers: true, { "type": ["integer", "string"] });

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_size_means_the_same_however_it_is_spelt() {
        for text in
            ["2g", "2G", "2GB", "2gb", "2Gi", "2GiB", "2 GiB", " 2\u{a0}GiB ", "2048M", "2.0g", "2147483648"]
        {
            assert_eq!(text.parse(), Ok(Size(2 << 30)), "{text}");
        }
        assert_eq!("1.5g".parse(), Ok(Size(1536 << 20)));
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        for text in
            ["", "g", "512", "0", "-1g", "+1g", "1,5g", "1.2.3g", "2 gigs", "1e9", "99999999999999999999t"]
        {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for text in ["600", "600s", "10m", "10M", "10 min", "10 minutes", "9m60s"] {
            assert_eq!(text.parse(), Ok(Timeout(Duration::from_mins(10))), "{text}");
        }
        assert_eq!("0.5s".parse(), Ok(Timeout(Duration::from_millis(500))));
        for text in ["", "0", "0s", "-5s", "soon", "400d", "1s0"] {
            assert!(text.parse::<Timeout>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_is_kept_as_it_is_printed() {
        for text in ["1500us", "1500µs", "1ms 1ns", "0.0015"] {
            assert_eq!(text.parse(), Ok(Timeout(Duration::from_millis(1))), "{text}");
        }
    }

    #[test]
    fn a_duration_whose_terms_overflow_is_out_of_range() {
        let error = "18446744073709551615s 1000ms".parse::<Timeout>().unwrap_err();
        assert!(error.to_string().contains("out of range"), "{error}");
    }

    #[test]
    fn counts() {
        assert_eq!("0.5".parse(), Ok(Cpus(500)));
        assert!(["0", "0.001", "nan", "-1", "5000"].iter().all(|text| text.parse::<Cpus>().is_err()));
        assert!(["0", "-1", "1.5", "many"].iter().all(|text| text.parse::<Pids>().is_err()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn printed_values_parse_back(units in 1..1024u64, shift in 20..40u32, odd in 0..2u64, time in 1..9_000_000u64) {
            let size = Size((units << shift) + odd);
            prop_assert_eq!(size.to_string().parse(), Ok(size));
            let timeout = Timeout(Duration::from_millis(time * [1, 1000][usize::from(odd == 0)]));
            prop_assert_eq!(timeout.to_string().parse(), Ok(timeout));
            let cpus = Cpus(units + 9);
            prop_assert_eq!(cpus.to_string().parse(), Ok(cpus));
        }
    }
}
