//! The retry loop. Every attempt is admitted by the permit, which also decides every retry.

use std::time::{Duration, SystemTime};

use http::Response;
use http::header::RETRY_AFTER;
use tokio::time::timeout;

use super::admission::{NotAdmitted, wait_for_admission};
use super::classification::{ResponseOptions, classify_request};
use super::context::RequestContext;
use crate::body::{MemoryReservation, RequestBody};
use crate::gate::Permit;
use crate::metrics::Outcome;
use crate::pacing::{AttemptFailure, NoRetry, Rejection, RejectionCause};
use crate::proxy::error_response::{ErrorResponse, round_retry_after};
use crate::proxy::state::PacingServices;
use crate::rate_headers::{self, BodyEndScanner, BodyInspection, ResponseView, ThrottleStatus};
use crate::upstream::{UpstreamBody, UpstreamError};

/// How long to wait for the start of a response body, which delays the client's response.
const PEEK_TIMEOUT: Duration = Duration::from_secs(1);
/// The largest throttled response body that is read, to free its connection before a retry.
const MAX_SAVED_BODY_BYTES: usize = 64 << 10;
/// The memory that a response head retains: the initial size of hyper's read buffer.
const SAVED_HEAD_BYTES: usize = 8 << 10;

/// The upstream response that the client receives.
pub struct FinalResponse {
    pub response: Response<UpstreamBody>,
    /// The permit, while its attempt is in flight.
    pub permit: Option<Box<Permit>>,
    /// Present if the permit has yet to observe the response, at the end of its body.
    pub scanner: Option<Box<BodyEndScanner>>,
}

/// A complete throttled response, which the client receives if the retry is rejected.
struct SavedResponse {
    response: Response<UpstreamBody>,
    _reservation: MemoryReservation,
}

/// Sends the request until the permit allows no further attempt, and sets the context's outcome
/// for a response or a rejection.
pub async fn send_with_retries(
    context: &mut RequestContext<'_>,
    services: &PacingServices,
    body: &mut RequestBody,
) -> Result<FinalResponse, ErrorResponse> {
    let (mut permit, mut options) = classify_request(context, services, body, |info, policy| {
        Box::new(services.gate.create_permit(info, policy))
    });
    let mut saved_response = None;
    let (mut is_retry, mut has_lost_attempt) = (false, false);
    let error = loop {
        match wait_for_admission(context, services, &mut permit, body).await {
            Ok(()) => saved_response = None,
            Err(NotAdmitted::Reloaded) => {
                context.refresh_settings()?;
                ((), options) = classify_request(context, services, body, |info, policy| {
                    permit.reclassify(info, policy)
                });
                continue;
            }
            Err(NotAdmitted::Rejected(rejection)) => {
                match reject_request(context, rejection, saved_response) {
                    Ok(response) => {
                        return Ok(FinalResponse { response, permit: None, scanner: None });
                    }
                    Err(error) => break error,
                }
            }
            Err(NotAdmitted::MemoryExhausted) => {
                context.outcome = Outcome::Rejected(RejectionCause::QueueFull);
                break ErrorResponse::memory_exhausted(context.origin.get_name());
            }
            Err(NotAdmitted::BodyAborted) => {
                break context.handle_upstream_error(&UpstreamError::RequestBodyAborted);
            }
        }

        if std::mem::replace(&mut is_retry, true) {
            context.record_retry();
        }
        let mut response = match context.send_attempt(body).await {
            Ok(response) => response,
            Err(error) => {
                let failure = classify_failure(&error);
                let can_resend = error.is_transient() && body.cancel_attempt();
                if let Err(reason) = permit.observe_failure(failure, can_resend) {
                    tracing::debug!(origin = context.origin.get_name(), ?failure, %reason, "not resending");
                    break context.handle_upstream_error(&error);
                }
                has_lost_attempt |= failure == AttemptFailure::ConnectionLost;
                continue;
            }
        };

        context.session.proxy.metrics.responses.inc();
        let (decision, scanner) = match inspect_response(&mut response, &options).await {
            BodyInspection::Finished(mut info) => {
                (observe_response(context, &mut permit, &mut info, body), None)
            }
            BodyInspection::NeedsEnd(scanner) => (Err(NoRetry::NotThrottled), Some(scanner)),
        };
        context.outcome = match decision {
            Ok(()) => {
                saved_response = Box::pin(save_response(context, response)).await;
                continue;
            }
            Err(NoRetry::NotThrottled) => {
                detect_bare_forbidden(context, services, &response);
                Outcome::Forwarded
            }
            Err(reason) => Outcome::Throttled(reason),
        };
        return Ok(FinalResponse { response, permit: Some(permit), scanner });
    };
    Err(if has_lost_attempt { error.after_lost_attempt() } else { error })
}

fn classify_failure(error: &UpstreamError) -> AttemptFailure {
    match error {
        UpstreamError::Unprocessed(_) => AttemptFailure::Unprocessed,
        UpstreamError::ConnectionLost(_) => AttemptFailure::ConnectionLost,
        error if error.is_connect_error() => AttemptFailure::ConnectFailed,
        _ => AttemptFailure::Other,
    }
}

/// Parses the response's head and, only if the head is inconclusive, the start of its body.
async fn inspect_response(
    response: &mut Response<UpstreamBody>,
    options: &ResponseOptions,
) -> BodyInspection {
    if let Some(info) =
        rate_headers::inspect_head(create_view(response, options), SystemTime::now())
    {
        return BodyInspection::Finished(info);
    }
    peek_body(response, rate_headers::MAX_INSPECTED_BODY_BYTES).await;
    rate_headers::inspect_body(
        create_view(response, options),
        response.body().get_peeked(),
        SystemTime::now(),
    )
}

fn create_view<'a>(
    response: &'a Response<UpstreamBody>,
    options: &'a ResponseOptions,
) -> ResponseView<'a> {
    ResponseView {
        status: response.status(),
        headers: response.headers(),
        dialect: options.dialect.as_deref(),
        is_graphql: options.is_graphql,
    }
}

async fn peek_body(response: &mut Response<UpstreamBody>, min_bytes: usize) {
    Box::pin(timeout(PEEK_TIMEOUT, response.body_mut().peek_bytes(min_bytes))).await.ok();
}

/// Reports `info` to the permit, and returns its retry decision.
fn observe_response(
    context: &mut RequestContext<'_>,
    permit: &mut Permit,
    info: &mut rate_headers::RateLimitInfo,
    body: &RequestBody,
) -> Result<(), NoRetry> {
    if let Some(exchange) = &context.cache_exchange {
        info.is_free = exchange.observer.observe_response(SystemTime::now(), exchange.kind, info);
    }
    if info.throttle != ThrottleStatus::NotThrottled {
        context.throttled_count += 1;
        context.session.proxy.metrics.record_throttle(context.origin.get_name());
    }
    permit.observe_response(info, body.is_replayable())?;
    // The attempt is cancelled only for a retry, and may have outgrown the buffer in the meantime.
    if body.cancel_attempt() { Ok(()) } else { Err(NoRetry::BodyNotBuffered) }
}

/// Keeps `response` during the wait for a retry, if it is complete and fits the memory budget.
async fn save_response(
    context: &RequestContext<'_>,
    mut response: Response<UpstreamBody>,
) -> Option<Box<SavedResponse>> {
    peek_body(&mut response, MAX_SAVED_BODY_BYTES).await;
    let body = response.body().get_peeked();
    let mut reservation = context.session.proxy.resources.memory.create_reservation();
    let can_save =
        body.is_complete() && reservation.try_grow_to(SAVED_HEAD_BYTES + body.as_bytes().len());
    can_save.then(|| Box::new(SavedResponse { response, _reservation: reservation }))
}

/// Returns the upstream's last throttled response with the current delay, because its body has
/// the format that the client expects. Without one, returns paceline's own response.
fn reject_request(
    context: &mut RequestContext<'_>,
    rejection: Rejection,
    saved_response: Option<Box<SavedResponse>>,
) -> Result<Response<UpstreamBody>, ErrorResponse> {
    context.outcome = Outcome::Rejected(rejection.cause);
    match saved_response {
        Some(saved) if rejection.cause != RejectionCause::ShuttingDown => {
            let mut response = saved.response;
            let headers = response.headers_mut();
            headers.insert(RETRY_AFTER, round_retry_after(rejection.retry_after).into());
            // SDKs prefer these to `Retry-After`.
            headers.remove("retry-after-ms");
            headers.remove("x-ms-retry-after-ms");
            Ok(response)
        }
        _ => Err(ErrorResponse::from_rejection(
            context.origin.get_name(),
            rejection,
            &context.head.headers,
        )),
    }
}

fn detect_bare_forbidden(
    context: &RequestContext<'_>,
    services: &PacingServices,
    response: &Response<UpstreamBody>,
) {
    let origin = context.origin.get_name();
    if services.forbidden_detector.record_response(
        origin,
        context.head,
        response.status(),
        response.headers(),
    ) {
        let host = &context.origin.get_address().host;
        tracing::warn!(
            origin,
            "{origin} now responds only with 403 on a route that succeeded; if that is its rate \
             limit, add a [[rule]] with host = \"{host}\" and dialect.throttle_status = [403]"
        );
    }
}
