//! Lists, a page at a time. Each item has a key that keeps its place when others come and go.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::reply;
use crate::reply::{Answer, Refusal, Reply};

pub const NEXT: &str = "x-next-token";
/// The keys of a page's items, by which a gateway merges pages.
pub const KEYS: &str = "x-cofferdam-keys";

/// A page ends once it has this much, however few items that is.
const MAX_BYTES: usize = 256 << 10;

pub type Items = Vec<(u128, Value)>;

#[derive(serde::Serialize, serde::Deserialize)]
pub struct Paging {
    limit: u8,
    start: Option<u128>,
    is_ascending: bool,
}

impl Paging {
    pub fn of(query: &BTreeMap<String, String>) -> Answer<Self> {
        let number = |name: &str| {
            let parse = |text: &String| {
                text.parse::<u128>().map_err(|_| Refusal::bad(format!("{name} is not valid")))
            };
            query.get(name).map(parse).transpose()
        };
        Ok(Self {
            limit: u8::try_from(number("limit")?.unwrap_or(100).clamp(1, 100)).unwrap_or(100),
            start: number("nextToken")?,
            is_ascending: query.get("order").is_some_and(|order| order == "asc"),
        })
    }

    /// Leaves the page, in order, and the first item of the next.
    pub fn cut(&self, items: &mut Items) {
        let order =
            |one: &u128, other: &u128| if self.is_ascending { one.cmp(other) } else { other.cmp(one) };
        items.retain(|(key, _)| self.start.is_none_or(|start| order(&start, key).is_le()));
        items.sort_by(|(one, _), (other, _)| order(one, other));
        // Two nodes have an item for a moment while it moves between them.
        items.dedup_by(|one, other| one.0 == other.0 && one.1 == other.1);
        items.truncate(usize::from(self.limit) + 1);
    }

    /// A null holds the place of an item that is not at hand, so the page ends before it.
    pub fn reply(&self, mut items: Items) -> Reply {
        self.cut(&mut items);
        let mut bytes = 0;
        let fits = |(_, item): &&(u128, Value)| {
            let has_room = bytes < MAX_BYTES;
            bytes += item.to_string().len();
            has_room && !item.is_null()
        };
        let count = items.iter().take(self.limit.into()).take_while(fits).count();
        let next = items.get(count).map(|(key, _)| *key).filter(|_| count > 0);
        let (keys, page): (Vec<_>, Vec<_>) =
            items.into_iter().take(count).map(|(key, item)| (key.to_string(), item)).unzip();
        let mut reply = reply::json(200, &page.into());
        reply.headers.push((KEYS.into(), keys.join(",")));
        reply.headers.extend(next.map(|next| (NEXT.into(), next.to_string())));
        reply
    }
}
