//! What an advisory says about kernel.org's releases.

use serde::{Deserialize, Serialize};

use crate::status::Status;
use crate::version::{Branch, Version};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Upstream {
    /// Every version in one of these is affected, up to its own branch's fix.
    pub affected: Vec<Span>,
    /// Each speaks for its own branch only. Of two on one branch, the later completes the fix.
    pub fixes: Vec<Version>,
    /// Versions outside the spans may be affected too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partial: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Span {
    pub from: Version,
    /// None while the mainline has no fix.
    pub before: Option<Version>,
}

impl Span {
    fn contains(&self, version: Version) -> bool {
        self.from.with_candidates() <= version && self.before.is_none_or(|end| version < end)
    }

    /// Where the flaw ends for later branches too. A flaw that was backported has no such place.
    fn lasting_end(&self) -> Option<Version> {
        self.before.filter(|_| !self.from.is_stable())
    }
}

impl Upstream {
    pub fn is_empty(&self) -> bool {
        self.affected.is_empty() && self.fixes.is_empty()
    }

    /// Records a span. If it ends at a stable release, that release is its branch's fix.
    pub fn add_span(&mut self, from: Version, before: Option<Version>) -> Result<(), String> {
        if let Some(end) = before.filter(|end| *end < from.with_candidates()) {
            return Err(format!("a range from {from} ends earlier, at {end}"));
        }
        self.affected.push(Span { from, before });
        self.fixes.extend(before.filter(|end| end.is_stable()));
        Ok(())
    }

    pub fn fix_on(&self, branch: Branch) -> Option<Version> {
        self.fixes.iter().copied().filter(|fix| fix.branch == branch).max()
    }

    pub fn is_open(&self) -> bool {
        self.affected.iter().any(|span| span.before.is_none())
    }

    fn ends(&self) -> impl Iterator<Item = Version> {
        self.affected.iter().filter_map(Span::lasting_end)
    }

    pub fn mainline_fix(&self) -> Option<Version> {
        self.ends().filter(|end| !end.is_stable() && !self.is_open()).max()
    }

    /// The nearest release above `version` that has the fix.
    pub fn next_fix(&self, version: Version) -> Option<Version> {
        let fixes = self.fixes.iter().copied().chain(self.mainline_fix());
        fixes.filter(|fix| *fix > version && self.fix_on(fix.branch).is_none_or(|last| last == *fix)).min()
    }

    pub fn judge(&self, version: Version) -> (Status, String) {
        let fix = self.fix_on(version.branch);
        let is_mended = |span: &Span| fix.is_some_and(|fix| span.from <= fix && fix <= version);
        let starts_later = |span: &Span| span.from.branch == version.branch && span.from > version;
        // A branch that needed a fix had the flaw, even if it is older than the flaw's first release.
        let awaits_fix = fix.is_some_and(|fix| version < fix) && !self.affected.iter().any(starts_later);
        if awaits_fix || self.affected.iter().any(|span| span.contains(version) && !is_mended(span)) {
            let detail = match self.next_fix(version) {
                Some(next) if next.branch == version.branch => format!("fixed in {next}"),
                Some(next) => format!("the {} branch has no known fix; fixed in {next}", version.branch),
                None => "no fix is known".into(),
            };
            return (Status::Vulnerable, detail);
        }
        let passed = || self.ends().filter(|end| *end <= version);
        let inherited = passed().filter(|end| !end.is_stable()).max();
        if let Some(fix) = fix.filter(|fix| *fix <= version).or(inherited) {
            return (Status::Fixed, format!("fixed in {fix}"));
        }
        let silent = (Status::Unknown, format!("the list has nothing on the {} branch", version.branch));
        match passed().max() {
            _ if self.is_partial || self.is_empty() => silent,
            // A stable fix says nothing of a branch in a gap, nor of candidates that were out at the time.
            Some(_) if self.affected.iter().any(|span| span.from > version) => silent,
            Some(last) if version.is_candidate() && version.branch.may_follow(last.branch) => silent,
            Some(last) => (Status::Fixed, format!("the last affected branch is {}", last.branch)),
            None => (Status::NotAffected, format!("the flaw is not in {version}")),
        }
    }

    /// Adds newer knowledge. An affected version stays so unless a fix for it is named.
    pub fn merge(&mut self, newer: &Self) {
        for span in self.affected.iter_mut().filter(|span| span.before.is_none() && !newer.is_open()) {
            // A stable fix says nothing of later branches.
            span.before = newer.mainline_fix().filter(|last| span.from < *last);
        }
        self.affected.extend(&newer.affected);
        self.fixes.extend(&newer.fixes);
        self.is_partial |= newer.is_partial;
        // Once a release is out, records name it in place of the candidate that had the fix.
        let candidates: Vec<_> =
            self.ends().filter(|end| end.is_candidate() && *end != end.branch.start()).collect();
        for end in self.affected.iter_mut().filter_map(|span| span.before.as_mut()) {
            let of_release = candidates.iter().filter(|it| (it.branch, it.patch) == (end.branch, end.patch));
            *end = of_release.max().copied().unwrap_or(*end);
        }
        self.affected.sort();
        self.affected.dedup();
        self.fixes.sort();
        self.fixes.dedup();
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::Status::{Fixed, NotAffected, Unknown, Vulnerable};
    use crate::list::List;

    #[track_caller]
    pub fn expect(upstream: &Upstream, status: Status, versions: &str) {
        for version in versions.split(' ') {
            assert_eq!(upstream.judge(version.parse().unwrap()).0, status, "{version}");
        }
    }

    fn spans(text: &str) -> Upstream {
        let mut upstream = Upstream::default();
        for (from, before) in text.split(' ').map(|span| span.split_once("..").unwrap()) {
            upstream.add_span(from.parse().unwrap(), before.parse().ok()).unwrap();
        }
        upstream
    }

    fn built_in(id: &str) -> Upstream {
        List::built_in().unwrap().advisories[id].upstream.clone()
    }

    #[test]
    fn each_branch_has_its_own_fix() {
        let tap = built_in("CVE-2026-99999");
        expect(&tap, Fixed, "5.10.272 6.1.190 6.1.1000 7.2.11 7.3-rc7 7.3-rc10 7.3 7.4-rc1 8.0");
        expect(&tap, Vulnerable, "2.6.27 4.19.325 6.1.189 6.1.190-rc1 6.2 6.8.200 7.1.99 7.2.10 7.3-rc6");
        expect(&tap, NotAffected, "2.6.26");
    }

    #[test]
    fn candidates_may_have_the_flaw_and_lack_the_fix() {
        let ipv6 = built_in("CVE-2026-53362");
        expect(&ipv6, NotAffected, "5.15.1 5.19.17");
        expect(&ipv6, Vulnerable, "6.0-rc1 7.2-rc5");
    }

    #[test]
    fn a_fix_on_an_older_branch_shows_that_the_flaw_was_backported() {
        let mut upstream = spans("6.7..6.10 6.1.20..6.1.30 5.15.9..5.16");
        upstream.fixes.push("6.6.50".parse().unwrap());
        expect(&upstream, Vulnerable, "6.6.49 6.1.20 5.15.300");
        expect(&upstream, NotAffected, "6.1.19 5.15.8 5.17 6.5.3");
        expect(&upstream, Fixed, "6.6.50 6.1.30 6.10");
    }

    #[test]
    fn stable_fixes_do_not_vouch_for_gaps_or_for_what_follows_a_relapse() {
        let upstream = spans("6.1..6.1.190 6.12..6.12.113");
        expect(&upstream, Unknown, "6.6.50 6.13-rc2");
        expect(&upstream, Fixed, "6.13 6.14-rc1");
        expect(&spans("6.1..6.1.9 6.1.20.."), Vulnerable, "6.1.30");
        expect(&Upstream::default(), Unknown, "6.1");
    }

    #[test]
    fn merging_keeps_what_the_newer_source_omits() {
        let mut tap = built_in("CVE-2026-99999");
        tap.merge(&spans("6.7..6.12.120 6.19..7.3"));
        expect(&tap, Vulnerable, "6.1.189 6.12.119 7.3-rc6");
        expect(&tap, Fixed, "6.1.190 6.12.120 7.3-rc7");
        let mut open = spans("5.0..");
        open.merge(&spans("6.7..6.12.9"));
        expect(&open, Vulnerable, "6.18.1");
        let mut restated = spans("6.19..");
        restated.merge(&spans("6.19..7.2.11"));
        expect(&restated, Fixed, "7.2.11");
        expect(&restated, Vulnerable, "7.3");
        open.merge(&spans("6.0..7.4"));
        expect(&open, Vulnerable, "5.4.1 7.3.9");
        expect(&open, Fixed, "7.4");
    }
}
