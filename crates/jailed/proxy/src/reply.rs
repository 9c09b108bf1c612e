//! The answers that the proxy gives by itself.

use bytes::Bytes;
use cofferdam_policy::{Destination, Refusal};
use http_body_util::{Either, Full};
use hyper::header::HeaderValue;
use hyper::{Response, StatusCode, header};

use crate::body::Masked;
use crate::gate::{Closed, Gate, Internet};

pub(crate) type Reply = Response<Either<Masked, Full<Bytes>>>;

pub(crate) fn explain(destination: &Destination, closed: Closed, gate: &Gate<impl Internet>) -> Reply {
    let refusal = match closed {
        Closed::Denied(refusal) => refusal,
        Closed::Unreachable(cause) => {
            return text(
                StatusCode::BAD_GATEWAY,
                &format!("Cofferdam allows {destination}, but cannot reach it: {cause}."),
            );
        }
    };
    let status = match refusal {
        Refusal::Capped(_) => StatusCode::TOO_MANY_REQUESTS,
        Refusal::Ambiguous => StatusCode::BAD_REQUEST,
        _ => StatusCode::FORBIDDEN,
    };
    let grant = gate.sandbox.as_ref().filter(|_| gate.egress().may_ask(destination)).map(|sandbox| {
        format!(
            "\nAsk your user to run this outside the sandbox: cofferdam grant {sandbox} {} --for 1h",
            destination.rule()
        )
    });
    let remedy = refusal
        .remedy(destination)
        .map(|flag| format!("{}\nTo permit it, start the sandbox with: {flag}", grant.unwrap_or_default()));
    text(status, &format!("Cofferdam blocked {destination}: {refusal}.{}", remedy.unwrap_or_default()))
}

pub(crate) fn text(status: StatusCode, message: &str) -> Reply {
    let mut response = Response::new(Either::Right(Full::from(format!("{message}\n"))));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    response
}
