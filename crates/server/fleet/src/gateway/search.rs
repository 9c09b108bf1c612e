//! What only many nodes together can answer: lists, a tenant's names, and URLs that name no sandbox.

use std::time::Duration;

use bytes::Bytes;
use cofferdam_api::page::{Items, KEYS, NEXT, Paging};
use cofferdam_api::protocol::Caller;
use cofferdam_api::{Signed, Usage, lock};
use cofferdam_frontend::gateways::{SIGNER, Vouched};
use cofferdam_frontend::pace::Lane;
use cofferdam_frontend::reply::{Answer, Refusal, form, header};
use futures_util::{Stream, StreamExt, stream};
use hyper::{Method, Response};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::Gateway;
use super::control::ControlCall;
use super::link::{Question, Target, path_of, remove_ours, unanswered};
use crate::view::Node;

const AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(5);

/// With a null in the place of the first item that the node left out.
fn items(page: &Response<Bytes>) -> Option<Items> {
    let values: Vec<Value> = serde_json::from_slice(page.body()).ok()?;
    let keys = header(page.headers(), KEYS)?.split_terminator(',').chain(header(page.headers(), NEXT));
    keys.zip(values.into_iter().chain([Value::Null]))
        .map(|(key, value)| Some((key.parse().ok()?, value)))
        .collect()
}

impl Gateway {
    fn targets(&self, is_wanted: impl Fn(&Node<'_>) -> bool) -> Vec<Target> {
        lock(&self.view).nodes().filter(is_wanted).filter_map(Target::of).collect()
    }

    fn holds_something(&self, call: &ControlCall, node: &Target) -> bool {
        lock(&self.view)
            .node(&node.tag)
            .is_some_and(|node| !node.is_gone() && node.entry.usage(&call.tenant) != Usage::default())
    }

    /// The answer of each node that could have something of the tenant's, since another gateway may just have put it
    /// there. One that is known to have something must answer.
    fn ask_all<'a>(
        &'a self,
        call: &'a ControlCall,
        path: &'a str,
    ) -> impl Stream<Item = Answer<Option<(Target, Response<Bytes>)>>> {
        let wanted = self.wanted(call);
        let nodes =
            self.targets(|node| wanted.suits(node) || node.entry.usage(wanted.tenant) != Usage::default());
        let ask = move |node: Target| async move {
            let vouched = Vouched {
                tenant: call.tenant.clone(),
                caller: Caller { key: call.key.clone(), request: call.trace.id.clone(), ..Caller::default() },
            };
            let question =
                Question { vouched, method: &Method::GET, path, body: Bytes::new(), patience: PATIENCE };
            match self.ask(&node, question).await? {
                Some(answer) if [200, 400, 404].contains(&answer.status().as_u16()) => {
                    Ok(Some((node, answer)))
                }
                _ if self.holds_something(call, &node) => Err(unanswered()),
                _ => Ok(None),
            }
        };
        stream::iter(nodes).map(ask).buffer_unordered(AT_ONCE)
    }

    pub(super) async fn list(&self, call: &ControlCall) -> Answer {
        let (paging, mut merged) = (Paging::of(&form(call.uri.query().unwrap_or_default()))?, Items::new());
        let mut pages = self.ask_all(call, path_of(&call.uri));
        while let Some(page) = pages.next().await {
            let Some((node, page)) = page? else { continue };
            match items(&page) {
                Some(items) => merged.extend(items),
                None if page.status() == 400 => {
                    let told: Value = serde_json::from_slice(page.body()).unwrap_or_default();
                    return Err(Refusal::bad(told["message"].as_str().unwrap_or_default()));
                }
                None if self.holds_something(call, &node) => return Err(unanswered()),
                None => {}
            }
            paging.cut(&mut merged);
        }
        if self.awaits_take_over(&call.tenant) {
            return Err(Refusal::moving());
        }
        let mut reply = cofferdam_frontend::reply::render(paging.reply(merged));
        remove_ours(reply.headers_mut());
        Ok(reply)
    }

    /// The nodes that have a snapshot or a build of this id or name, with the newest last.
    pub(super) async fn find_template(&self, call: &ControlCall, name: &str) -> Answer<Vec<Target>> {
        let id = name.strip_suffix(":default").unwrap_or(name);
        if let Some(node) =
            self.holder_of(id).filter(|_| id.starts_with("snapshot-") || id.starts_with("template-"))
        {
            return Ok(vec![node]);
        }
        if name.len() > 200 {
            return Ok(Vec::new());
        }
        let path = format!("/templates/aliases/{}", utf8_percent_encode(name, NON_ALPHANUMERIC));
        let (mut answers, mut found) = (self.ask_all(call, &path), Vec::new());
        while let Some(answer) = answers.next().await {
            let Some((node, answer)) = answer? else { continue };
            let told: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
            // While a thing moves, two nodes have it, and only its holder can use it.
            let is_holder = told["templateID"]
                .as_str()
                .and_then(|id| self.holder_of(id))
                .is_none_or(|holder| holder.tag == node.tag);
            found
                .extend(told["createdAt"].as_str().filter(|_| is_holder).map(|time| (time.to_owned(), node)));
        }
        if self.awaits_take_over(&call.tenant) {
            return Err(Refusal::moving());
        }
        found.sort_by(|(one, _), (other, _)| one.cmp(other));
        Ok(found.into_iter().map(|(_, node)| node).collect())
    }

    /// Only a node that proves it has the sandbox is shown the URL.
    pub(super) async fn find_signer(&self, url: &Signed) -> Answer<Option<Target>> {
        // These need no key, so all callers share one allowance.
        let (_turn, body) = (self.pace.enter(Lane::Traffic, "").await?, &Bytes::from(json!(url).to_string()));
        let ask = |node: Target| async move {
            let (vouched, method, body) = (Vouched::default(), &Method::POST, body.clone());
            let answer =
                self.ask(&node, Question { vouched, method, path: SIGNER, body, patience: PATIENCE }).await;
            let proof: [u8; 32] = serde_json::from_slice(answer.ok()??.body()).ok()?;
            url.is_signature(&proof).then_some(node)
        };
        let mut answers = stream::iter(self.targets(|_| true)).map(ask).buffer_unordered(AT_ONCE);
        while let Some(answer) = answers.next().await {
            if answer.is_some() {
                return Ok(answer);
            }
        }
        Ok(None)
    }
}
