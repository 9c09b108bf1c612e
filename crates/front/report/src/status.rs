//! How a result looks: always a shape and a word as well as a colour.

use maud::{Markup, html};

use crate::text;

/// Ordered from the least to the most in need of attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tone {
    Neutral,
    Good,
    Unknown,
    Warning,
    Bad,
}

impl Tone {
    pub fn class(self) -> &'static str {
        match self {
            Self::Neutral => "neutral",
            Self::Good => "good",
            Self::Unknown => "unknown",
            Self::Warning => "warning",
            Self::Bad => "bad",
        }
    }

    pub fn icon(self) -> Markup {
        icon(match self {
            Self::Neutral => "M4.5 8h7",
            Self::Good => "M3 8.5l3.5 3.5L13 4.5",
            Self::Unknown => "M5 5.5a3 3 0 1 1 4.5 2.6Q8 9 8 10.2M8 13.5v.1",
            Self::Warning => "M8 2.5v7M8 13.2v.1",
            Self::Bad => "M4 4l8 8M12 4l-8 8",
        })
    }

    pub fn badge(self, word: &str) -> Markup {
        html! { span class={ "badge " (self.class()) } { (self.icon()) (word) } }
    }
}

/// A line drawing on a grid of 16 by 16.
pub fn icon(path: &'static str) -> Markup {
    html! { svg.icon viewBox="0 0 16 16" aria-hidden="true" { path d=(path) {} } }
}

/// Stands in for a part that is missing.
pub fn absent(reason: &str) -> Markup {
    html! { p.notice.unknown { (Tone::Unknown.badge("Not available")) span { (text::sentence(reason)) } } }
}

/// Says how many things a cap removed, if any.
pub fn left_out(count: usize, noun: &str) -> Markup {
    html! { @if count > 0 { p.note { (text::plural(count, &format!("more {noun}"))) " left out." } } }
}

/// The warning that goes wherever an emulated machine is described.
pub fn emulated(subject: &str) -> Markup {
    html! {
        p.notice.warning {
            (Tone::Warning.badge("Emulated"))
            span { (subject) " ran without KVM. An emulated machine is " b { "no security boundary" }
                ": only the jail around it is." }
        }
    }
}
