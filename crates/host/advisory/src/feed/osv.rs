//! OSV records of the Debian, Ubuntu and Linux ecosystems.

use serde::Deserialize;

use super::{Parsed, add_upstream, debian, entry, name};
use crate::list::{Advisories, Fix};
use crate::upstream::Upstream;
use crate::version::Version;

#[derive(Deserialize)]
pub(super) struct Record {
    id: String,
    withdrawn: Option<String>,
    summary: Option<String>,
    details: Option<String>,
    aliases: Option<Vec<String>>,
    upstream: Option<Vec<String>>,
    related: Option<Vec<String>>,
    affected: Option<Vec<Affected>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Affected {
    package: Package,
    ranges: Vec<Range>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Package {
    ecosystem: String,
    name: String,
}

#[derive(Deserialize)]
struct Range {
    #[serde(rename = "type")]
    kind: Option<String>,
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Event {
    Introduced(String),
    Fixed(String),
    LastAffected(String),
    Limit(serde::de::IgnoredAny),
}

impl Record {
    /// The CVEs that it is about. `related` may name other flaws, so it is the last resort.
    fn subjects(&self) -> Vec<&str> {
        if let Some(at) = self.id.find("CVE-") {
            return vec![&self.id[at..]];
        }
        let mut lists = [&self.upstream, &self.aliases, &self.related].into_iter().flatten().map(|ids| {
            ids.iter().map(String::as_str).filter(|id| id.starts_with("CVE-")).collect::<Vec<_>>()
        });
        lists.find(|ids| !ids.is_empty()).unwrap_or_else(|| vec![&self.id])
    }
}

impl Package {
    /// Its key in the list, if it is a kernel. Ecosystems look like `Debian:12` and `Ubuntu:Pro:20.04:LTS`.
    fn key(&self) -> Option<String> {
        let mut parts = self.ecosystem.split(':');
        let distribution = parts.next()?.to_lowercase();
        let release = parts.find(|part| part.starts_with(|first: char| first.is_ascii_digit()))?;
        let is_kernel = match (distribution.as_str(), self.name.strip_prefix("linux-")) {
            ("ubuntu", Some(rest)) => {
                !["firmware", "base", "atm", "ftpd"].iter().any(|it| rest.starts_with(it))
            }
            ("ubuntu" | "debian", _) => debian::is_kernel(&self.name),
            _ => false,
        };
        is_kernel.then_some(format!("{distribution}/{}/{}", name(release).ok()?, name(&self.name).ok()?))
    }
}

impl Affected {
    fn version_ranges(&self) -> impl Iterator<Item = &[Event]> {
        let ranges = self.ranges.iter().filter(|range| range.kind.as_deref() != Some("GIT"));
        ranges.map(|range| range.events.as_slice())
    }

    /// The last fix, unless some range has none.
    fn fix(&self) -> Parsed<Option<Fix>> {
        let mut strictest = None;
        for events in self.version_ranges() {
            let (mut starts, mut fixes) = (0, Vec::new());
            for event in events {
                match event {
                    Event::Introduced(_) => starts += 1,
                    Event::Fixed(version) => fixes.push(debian::fixed_in(version)?),
                    Event::LastAffected(_) | Event::Limit(_) => {}
                }
            }
            strictest =
                strictest.max(if starts > fixes.len() { Some(Fix::Open) } else { fixes.into_iter().max() });
        }
        Ok(strictest)
    }

    fn add_spans(&self, upstream: &mut Upstream) -> Parsed {
        for events in self.version_ranges() {
            // Events may come in any order. At one version, an end sorts before a start.
            let mut edges: Vec<(Version, bool)> = Vec::new();
            for event in events {
                match event {
                    Event::Introduced(version) => edges.push((version.parse()?, true)),
                    Event::Fixed(version) => edges.push((version.parse()?, false)),
                    Event::LastAffected(version) => {
                        edges.push((version.parse::<Version>()?.successor(), false))
                    }
                    Event::Limit(_) => {}
                }
            }
            edges.sort_by_key(|&(version, starts)| {
                (if starts { version.with_candidates() } else { version }, starts)
            });
            let (mut from, mut is_open) = (Version::FIRST, false);
            for (version, starts) in edges {
                match starts {
                    true if is_open => {}
                    true => from = version,
                    false => upstream.add_span(from, Some(version))?,
                }
                is_open = starts;
            }
            if is_open {
                upstream.add_span(from, None)?;
            }
        }
        Ok(())
    }
}

/// Each CVE of a notice gets a copy of its statements, and `budget` is how many more may be made.
pub(super) fn read(record: Record, found: &mut Advisories, budget: &mut usize) -> Parsed {
    let (mut upstream, mut fixes, mut is_on_kernel) = (Upstream::default(), Vec::new(), false);
    for affected in record.affected.iter().flatten().filter(|_| record.withdrawn.is_none()) {
        if affected.package.ecosystem == "Linux" {
            affected.add_spans(&mut upstream)?;
            is_on_kernel = true;
        } else if let Some(key) = affected.package.key() {
            fixes.extend(affected.fix()?.map(|fix| (key, fix)));
            is_on_kernel = true;
        }
    }
    let subjects = record.subjects();
    let copies = subjects.len().saturating_mul(1 + fixes.len() + upstream.affected.len());
    *budget = budget.saturating_sub(copies);
    if *budget == 0 {
        return Err("it names too many advisories and packages".into());
    }
    for id in subjects.into_iter().filter(|_| is_on_kernel) {
        let advisory = entry(found, id, record.summary.as_deref().or(record.details.as_deref()))?;
        add_upstream(advisory, &upstream)?;
        fixes.iter().for_each(|(key, fix)| advisory.add_fix(key.clone(), fix.clone()));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::Status::{Fixed, NotAffected, Vulnerable};
    use crate::feed::parse;
    use crate::upstream::tests::expect;

    fn affected(ecosystem: &str, name: &str, events: Value) -> Value {
        let commits = json!({ "type": "GIT", "events": [{ "introduced": "abc" }] });
        let ranges = json!([commits, { "type": "ECOSYSTEM", "events": events }]);
        json!({ "package": { "ecosystem": ecosystem, "name": name }, "ranges": ranges })
    }

    #[test]
    fn a_notice_speaks_for_each_of_its_cves_and_flavours() {
        let (open, fixed) =
            (json!([{ "introduced": "0" }]), json!([{ "introduced": "0" }, { "fixed": "5.4.0-9.9" }]));
        let feed = json!({ "vulns": [
            { "id": "USN-1-1", "related": ["CVE-2027-1", "CVE-2027-2", "USN-1-2"], "affected": [
                affected("Ubuntu:Pro:20.04:LTS", "linux", fixed.clone()),
                affected("Ubuntu:20.04:LTS", "linux", open.clone()),
                affected("Ubuntu:24.04:LTS", "linux-aws", open.clone()),
                affected("Ubuntu:24.04:LTS", "linux-firmware", open.clone()),
                affected("npm", "linux", open.clone()),
            ] },
            { "id": "DEBIAN-CVE-2027-3", "related": ["CVE-2027-4"], "affected": [affected("Debian:12", "linux", fixed)] },
            { "id": "CVE-2027-5", "withdrawn": "2027-01-01", "affected": [affected("Debian:12", "linux", open)] },
        ] });
        let found = parse(feed.to_string().as_bytes()).unwrap();
        assert!(found.keys().eq(["CVE-2027-1", "CVE-2027-2", "CVE-2027-3"]));
        let expected =
            json!({ "ubuntu/20.04/linux": { "fixed": "5.4.0-9.9" }, "ubuntu/24.04/linux-aws": "open" });
        assert_eq!(json!(found["CVE-2027-2"].packages), expected);
    }

    #[test]
    fn a_small_notice_cannot_grow_without_bound() {
        let ids: Value = (0..2000).map(|n| format!("CVE-2027-{n}")).collect();
        let packages = vec![affected("Debian:12", "linux", json!([{ "introduced": "0" }])); 2000];
        let feed = json!({ "id": "DSA-1", "upstream": ids, "affected": packages });
        assert!(parse(feed.to_string().as_bytes()).unwrap_err().contains("too many"));
    }

    #[test]
    fn events_of_the_linux_ecosystem_become_spans_in_any_order() {
        let events = json!([
            { "introduced": "6.2.0" }, { "last_affected": "6.6.9" }, { "introduced": "6.13.0" },
            { "introduced": "5.16.0" }, { "fixed": "6.1.190" },
        ]);
        let feed = json!({ "id": "CVE-2027-1", "affected": [affected("Linux", "Kernel", events)] });
        let upstream = &parse(feed.to_string().as_bytes()).unwrap()["CVE-2027-1"].upstream;
        expect(upstream, Vulnerable, "5.16 6.1.189 6.2-rc1 6.6.9 7.3");
        expect(upstream, Fixed, "6.1.190 6.6.10");
        expect(upstream, NotAffected, "5.15.1");
    }
}
