//! Whatever is in a field, it stays text and causes no panic.

use cofferdam_report::{Inputs, render};
use serde_json::{Value, json};

use crate::samples::Sample;

/// Markup that leaves any quoted or raw-text context. Its script only renames the page.
pub const MARKUP: &str = "\"'></style><x-guest></x-guest><script>document.title='ran'</script>";
pub const ESCAPED: &str = "&quot;'&gt;&lt;/style&gt;&lt;x-guest&gt;&lt;/x-guest&gt;&lt;script&gt;document.title='ran'&lt;/script&gt;";
const CONTROLS: &str = "\0\x1b\r\u{85}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}";

/// The JSON pointer of every value, looking at only the first items of long arrays.
fn pointers(value: &Value, at: String, found: &mut Vec<String>) {
    match value {
        Value::Array(items) => {
            items
                .iter()
                .take(12)
                .enumerate()
                .for_each(|(key, item)| pointers(item, format!("{at}/{key}"), found));
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, item)| pointers(item, format!("{at}/{key}"), found))
        }
        _ => {}
    }
    found.push(at);
}

/// Renders the sample once for each of its values, with that one replaced.
fn with_each_replaced(replacement: &Value, check: impl Fn(&str, &str)) {
    let mut sample = Sample::new("microvm");
    sample.selftest["probes"].as_array_mut().unwrap().truncate(2);
    let whole = json!([sample.selftest, sample.doctor, sample.records]);
    let mut found = Vec::new();
    pointers(&whole, String::new(), &mut found);
    for pointer in found {
        let mut changed = whole.clone();
        *changed.pointer_mut(&pointer).unwrap() = replacement.clone();
        (sample.selftest, sample.doctor) = (changed[0].clone(), changed[1].clone());
        sample.records = changed[2].as_array().cloned().unwrap_or_default();
        check(&pointer, &sample.render());
    }
}

fn poison(value: &mut Value, keep: &[&str]) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| poison(item, keep)),
        Value::Object(fields) => {
            let others = fields.iter_mut().filter(|(name, _)| !keep.contains(&name.as_str()));
            others.for_each(|(_, item)| poison(item, keep));
            fields.insert(MARKUP.into(), MARKUP.into());
        }
        _ => *value = MARKUP.into(),
    }
}

/// A page with markup in every field: once with the keywords that choose a layout left alone, and once without.
pub fn poisoned_page() -> String {
    let mut sample = Sample::new("microvm");
    let mut records = sample.records.clone();
    records.iter_mut().for_each(|record| poison(record, &[]));
    sample.records.iter_mut().for_each(|record| poison(record, &["kind", "time"]));
    sample.records.append(&mut records);
    poison(&mut sample.selftest, &["isolation", "position"]);
    poison(&mut sample.doctor, &[]);
    sample.words = [MARKUP.into(), MARKUP.into()];
    sample.render()
}

fn assert_is_text(place: &str, page: &str) {
    assert!(!page.contains("<x-guest") && !page.contains("<script"), "{place} made an element");
    assert!(!page.contains(|character| CONTROLS.contains(character)), "{place} kept a control");
    let mut tags = page.split('<').filter_map(|rest| rest.split_once('>'));
    assert!(tags.all(|(tag, _)| !tag.contains("x-guest")), "{place} reached an attribute");
}

#[test]
fn markup_and_controls_in_any_one_field_stay_text() {
    with_each_replaced(&format!("{MARKUP}{CONTROLS}").into(), assert_is_text);
}

#[test]
fn markup_in_every_field_at_once_is_shown_escaped() {
    let page = poisoned_page();
    assert_is_text("a field", &page);
    assert!(page.matches(ESCAPED).count() > 200);
}

#[test]
fn controls_in_reasons_verdicts_and_field_names_are_visible() {
    let text = format!("{CONTROLS}{MARKUP}");
    let mut sample = Sample::new("container");
    sample.words = [text.clone(), text.clone()];
    sample.records.push(json!({ "kind": "new.kind", &text: { &text: 1 } }));
    let absent = Inputs { generated: &text, selftest: Err(&text), doctor: Err(&text), log: Err(&text) };
    for page in [sample.render(), render(&absent)] {
        assert_is_text("a string", &page);
        assert!(page.contains("\\u{202e}") && page.contains("\\u{1b}"));
    }
}

#[test]
fn odd_types_cause_no_panic() {
    let times = [json!("9999-12-31T23:59:59.999999999999999999999Z"), json!("2026-03-01T12:00:0é.Z")];
    let odd = [json!(null), json!(-1.5), json!(u64::MAX), json!(0), json!(""), json!([[]]), json!({})];
    for value in odd.iter().chain(&times) {
        with_each_replaced(value, |place, page| assert!(page.ends_with("</html>"), "{place}"));
    }
}
