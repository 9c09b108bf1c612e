//! The page says what the inputs say, and nothing looks like a pass that was not one.

use cofferdam_report::{Inputs, render};
use serde_json::json;

use crate::samples::{Sample, between, tiles};

#[test]
fn absent_parts_give_their_reasons() {
    let page = render(&Inputs {
        generated: "",
        selftest: Err("runsc is missing"),
        doctor: Err("no kernel release"),
        log: Err("no log yet"),
    });
    assert_eq!(tiles(&page), ["unknown"; 3]);
    assert!(!between(&page, "<body>", "</body>").contains("good"));
    for (id, reason) in
        [("layers", "runsc is missing"), ("host", "no kernel release"), ("timeline", "no log yet")]
    {
        assert!(between(&page, &format!("id=\"{id}\""), "</section>").contains(reason));
    }
}

#[test]
fn empty_parts_are_no_pass() {
    let sample =
        Sample { selftest: json!({}), doctor: json!({}), records: vec![], ..Sample::new("container") };
    assert_eq!(tiles(&sample.render()), ["unknown"; 3]);
}

#[test]
fn each_verdict_follows_its_worst_finding() {
    let verdicts = |change: &dyn Fn(&mut Sample)| {
        let mut sample = Sample::new("container");
        sample.records.retain(|record| record["kind"] != "alert");
        change(&mut sample);
        tiles(&sample.render()).join(" ")
    };
    assert_eq!(verdicts(&|_| ()), "good good good");
    for (result, tone) in
        [("weakened", "warning"), ("breached", "bad"), ("skipped", "good"), ("new", "unknown")]
    {
        let found = verdicts(&|sample| sample.selftest["probes"][0]["result"] = result.into());
        assert_eq!(found, format!("{tone} good good"));
    }
    // This probe is the only one in its group.
    assert_eq!(
        verdicts(&|sample| sample.selftest["probes"][17]["result"] = "skipped".into()),
        "unknown good good"
    );
    for (status, tone) in [("vulnerable", "bad"), ("reboot-needed", "bad"), ("unknown", "unknown")] {
        let found = verdicts(&|sample| sample.doctor["advisories"][0]["status"] = status.into());
        assert_eq!(found, format!("good {tone} good"));
    }
    assert_eq!(verdicts(&|sample| sample.doctor["checks"][1]["status"] = "problem".into()), "good bad good");
    assert_eq!(verdicts(&|sample| sample.is_intact = false), "good good bad");
    for (severity, tone) in [("low", "warning"), ("critical", "bad")] {
        let found = verdicts(&|sample| sample.records.push(json!({ "kind": "alert", "severity": severity })));
        assert_eq!(found, format!("good good {tone}"));
    }
}

#[test]
fn each_tier_has_its_own_walls() {
    for (tier, walls) in
        [("container", [false, false]), ("gvisor", [true, false]), ("microvm", [false, true])]
    {
        let page = Sample::new(tier).render();
        assert_eq!(["<h3>runsc", "<h3>VMM"].map(|wall| page.contains(wall)), walls);
        assert!(page.contains("No network card") && page.contains("<h3>Proxy"));
    }
}

#[test]
fn only_escaped_probes_vouch_for_a_guests_jail() {
    let mut sample = Sample::new("microvm");
    let jail = |sample: &Sample| between(&sample.render(), "<h3>Jail", "<h3>VMM").to_owned();
    sample.selftest["probes"][0]["result"] = "breached".into();
    assert!(jail(&sample).contains("held") && !jail(&sample).contains("breached"));
    sample.selftest["probes"][1]["result"] = "breached".into();
    assert_eq!(jail(&sample).matches("breached").count(), 2, "both of the probe's guards");
    sample.selftest["probes"].as_array_mut().unwrap().retain(|probe| probe["position"] == "inside");
    assert!(jail(&sample).contains("not probed") && !jail(&sample).contains("held"));
}

#[test]
fn an_emulated_machine_is_no_boundary() {
    let [plain, mut tested, mut logged] = ["microvm"; 3].map(Sample::new);
    tested.selftest["emulated"] = true.into();
    logged.records[0]["emulated"] = true.into();
    let labels =
        [plain, tested, logged].map(|sample| sample.render().matches("no security boundary").count());
    assert_eq!(labels, [0, 2, 1]);
}

#[test]
fn unknown_kinds_and_layers_are_shown() {
    let mut sample = Sample::new("container");
    sample.selftest["probes"][0]["layer"] = "moat".into();
    sample.records.push(json!({ "kind": "tide.rise", "height": "two metres" }));
    let page = sample.render();
    assert!(between(&page, "<figure>", "</figure>").contains("moat"));
    assert!(page.contains("tide.rise") && page.contains("two metres"));
}

#[test]
fn the_page_refers_to_nothing_outside_itself() {
    let page = Sample::new("microvm").render();
    assert!(page.contains("content=\"default-src 'none'; style-src 'sha256-"));
    assert_eq!(page.matches("href=").count(), page.matches("href=\"#").count());
    for reference in ["src=", "url(", "@import", "<link", "<script", " style="] {
        assert!(!page.contains(reference), "{reference}");
    }
}
