//! The cache stage: carries out the decisions of `crate::cache` around the retry loop.

use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use http::Response;

use super::attempts::{FinalResponse, send_with_retries};
use super::classification::prefetch_body;
use super::context::{CacheExchange, RequestContext};
use crate::body::RequestBody;
use crate::cache::{
    BodyRecorder, CacheRequest, FlightGuard, Lookup, RequestKind, RequestView, ResponseCache,
    RevalidationResult,
};
use crate::http_syntax::BodyView;
use crate::metrics::{CacheOutcome, Outcome};
use crate::proxy::error_response::ErrorResponse;
use crate::proxy::state::PacingServices;

/// The response that a client receives.
pub enum ObtainedResponse {
    /// The upstream's, whose body the recorder copies into the cache.
    Upstream(FinalResponse, Option<Box<BodyRecorder>>),
    Stored(Response<Bytes>),
}

/// Returns the response to any request for a host that has the cache on.
pub async fn obtain_through_cache(
    context: &mut RequestContext<'_>,
    services: &PacingServices,
    body: &mut RequestBody,
) -> Result<ObtainedResponse, ErrorResponse> {
    let (session, head, origin) = (context.session, context.head, context.origin.clone());
    let (cache, address) = (&session.proxy.cache, origin.get_address());
    let credential = services.classifier.inspect_credential(head, SystemTime::now());
    let view = RequestView {
        origin: origin.get_name(),
        is_local: session.peer.ip.is_loopback(),
        head,
        account: credential.account,
    };
    let plain = CacheExchange {
        observer: view.create_observer(cache),
        kind: RequestKind::Plain,
        head: None,
        is_expected_free: false,
        elapsed: Duration::ZERO,
    };

    // A signature may cover the method or `If-None-Match`, and a key cannot cover a credential
    // that belongs to the connection.
    let is_eligible = body.inspect_bytes(|bytes| bytes == BodyView::Complete(&[]))
        && !credential.is_bound_to_request
        && !session.has_authenticated_connection();
    let rules = &context.settings.config.rules;
    let ttl = rules.resolve_cache_ttl(&address.host, address.port, head.uri.path());
    if let Some(request) =
        ttl.filter(|_| is_eligible).and_then(|ttl| CacheRequest::new(cache, view, ttl))
    {
        return obtain_cacheable(context, services, body, request, plain).await;
    }
    let _write = (!head.method.is_safe()).then(|| WriteGuard { cache, origin: view.origin });
    if body.is_open() {
        prefetch_body(context, body).await?;
    }
    Ok(ObtainedResponse::Upstream(send_exchange(context, services, body, plain).await?, None))
}

async fn obtain_cacheable(
    context: &mut RequestContext<'_>,
    services: &PacingServices,
    body: &mut RequestBody,
    request: CacheRequest,
    plain: CacheExchange,
) -> Result<ObtainedResponse, ErrorResponse> {
    context.cache = CacheOutcome::Miss;
    let arrived_at = Instant::now();
    let flights = request.join_flights(SystemTime::now).await;
    let replacement = match request.look_up(SystemTime::now()) {
        Lookup::Hit(response) => {
            (context.outcome, context.cache) = (Outcome::Forwarded, CacheOutcome::Hit);
            return Ok(ObtainedResponse::Stored(response));
        }
        Lookup::Revalidate(revalidation) => {
            let exchange = CacheExchange {
                observer: plain.observer.clone(),
                kind: revalidation.get_kind(),
                head: Some(revalidation.build_head(context.head)),
                is_expected_free: revalidation.is_expected_free,
                elapsed: arrived_at.elapsed(),
            };
            let sent = send_exchange(context, services, body, exchange).await?;
            match request.finish_revalidation(SystemTime::now(), revalidation, &sent.response) {
                RevalidationResult::Confirmed(response) => {
                    flights.into_iter().for_each(FlightGuard::finish);
                    let is_free = request.is_revalidation_free();
                    context.cache = CacheOutcome::Revalidated { is_free };
                    if let Some(mut permit) = sent.permit {
                        permit.record_cache_hit(is_free);
                    }
                    return Ok(ObtainedResponse::Stored(response));
                }
                RevalidationResult::Replaced => Some(sent),
                RevalidationResult::Inconclusive => None,
            }
        }
        Lookup::Miss => None,
    };
    let sent = match replacement {
        Some(sent) => sent,
        None => {
            let exchange = CacheExchange { elapsed: arrived_at.elapsed(), ..plain };
            send_exchange(context, services, body, exchange).await?
        }
    };
    let recorder = BodyRecorder::start(request, SystemTime::now(), &sent.response, flights);
    Ok(ObtainedResponse::Upstream(sent, recorder))
}

/// Sends `exchange` with its retries.
async fn send_exchange(
    context: &mut RequestContext<'_>,
    services: &PacingServices,
    body: &mut RequestBody,
    exchange: CacheExchange,
) -> Result<FinalResponse, ErrorResponse> {
    context.outcome = Outcome::Disconnected;
    context.cache_exchange = Some(Box::new(exchange));
    send_with_retries(context, services, body).await
}

/// Records a write when it ends, even if its client has disconnected.
struct WriteGuard<'a> {
    cache: &'a ResponseCache,
    origin: &'a str,
}

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        self.cache.record_write(self.origin);
    }
}
