//! The stages of a request for an upstream. The request's summary is written when its context drops.

use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderValue, Response, StatusCode};
use hyper::body::Incoming;

use super::attempts::{FinalResponse, send_with_retries};
use super::caching::{ObtainedResponse, obtain_through_cache};
use super::classification::prefetch_body;
use super::context::RequestContext;
use super::headers::prepare_response_headers;
use super::relay::relay_request;
use super::relay_reports::add_summary_header;
use crate::body::RequestBody;
use crate::metrics::Outcome;
use crate::proxy::error_response::ErrorResponse;
use crate::proxy::response_body::ResponseBody;
use crate::proxy::session::Upgrade;
use crate::proxy::state::Role;
use crate::upstream::{UpstreamError, expects_continue};

/// Returns the response to a request. If the client disconnects, the future is dropped.
pub async fn handle_request(
    context: &mut RequestContext<'_>,
    body: Incoming,
) -> Result<Response<ResponseBody>, ErrorResponse> {
    let session = context.session;
    let mut body = RequestBody::new(
        body,
        context.settings.config.limits.retry_body,
        &session.proxy.resources.memory,
    );
    if body.is_open() && expects_continue(context.head) {
        session.interim.set_continue_suppressed(true);
    }
    let result = obtain_response(context, &mut body).await;
    body.stop_recording();
    let result = result.and_then(|obtained| match obtained {
        ObtainedResponse::Upstream(response, recorder) => {
            let mut response = build_response(context, response, &body)?;
            response.body_mut().attach_recorder(recorder);
            Ok(response)
        }
        ObtainedResponse::Stored(mut response) => {
            prepare_response_headers(&mut response, context.head.version);
            Ok(response.map(ResponseBody::from_bytes))
        }
    });

    context.status =
        Some(result.as_ref().map_or_else(|error| error.status, Response::status).as_u16());
    if result.is_err() && matches!(context.outcome, Outcome::Disconnected | Outcome::Forwarded) {
        context.outcome = Outcome::Failed;
    }
    if context.relay_options.is_some() { add_summary_header(context, result) } else { result }
}

async fn obtain_response(
    context: &mut RequestContext<'_>,
    body: &mut RequestBody,
) -> Result<ObtainedResponse, ErrorResponse> {
    let services = match &context.session.proxy.role {
        Role::Pace(services) => services,
        Role::Relay(relay) => {
            let response = Box::pin(relay_request(context, relay, body)).await?;
            let response = FinalResponse { response, permit: None, scanner: None };
            return Ok(ObtainedResponse::Upstream(response, None));
        }
    };
    let address = context.origin.get_address();
    if context.settings.config.rules.caches_host(&address.host, address.port) {
        return Box::pin(obtain_through_cache(context, services, body)).await;
    }
    if body.is_open() {
        Box::pin(prefetch_body(context, body)).await?;
    }
    Ok(ObtainedResponse::Upstream(send_with_retries(context, services, body).await?, None))
}

fn build_response(
    context: &RequestContext<'_>,
    FinalResponse { mut response, permit, scanner }: FinalResponse,
    request_body: &RequestBody,
) -> Result<Response<ResponseBody>, ErrorResponse> {
    let RequestContext { session, head, .. } = context;
    prepare_response_headers(&mut response, head.version);
    if response.status() == StatusCode::SWITCHING_PROTOCOLS {
        let upstream = response.body_mut().take_upgraded_stream();
        let (Some(upstream), true) = (upstream, head.headers.contains_key(UPGRADE)) else {
            let error =
                UpstreamError::InvalidResponse("status 101 without a requested upgrade".into());
            return Err(context.handle_upstream_error(&error));
        };
        session.set_upgrade(Upgrade::Splice(upstream));
        return Ok(response.map(|_| ResponseBody::from_bytes(Bytes::new())));
    }
    // The client may omit a declined body, and its next request would then be read as that body.
    if !response.status().is_success()
        && request_body.is_open()
        && expects_continue(head)
        && !session.interim.has_sent_continue()
    {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    let mut response = response.map(ResponseBody::from_upstream);
    if let Some(permit) = permit {
        response.body_mut().attach_permit(permit, scanner);
    }
    Ok(response)
}
