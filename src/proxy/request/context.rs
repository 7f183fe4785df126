//! The state of one request for an upstream, and its single completion point.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use http::{Response, Version};
use tokio::time::Instant;

use super::keepalive::accepts_repeated_continue;
use crate::body::RequestBody;
use crate::cache::{CostObserver, RequestKind};
use crate::metrics::{CacheOutcome, Outcome, RequestSummary};
use crate::net::Address;
use crate::pacing::ClientIdentity;
use crate::proxy::access;
use crate::proxy::error_response::ErrorResponse;
use crate::proxy::relay::RelayOptions;
use crate::proxy::session::Session;
use crate::proxy::settings::Settings;
use crate::upstream::{
    Origin, OutgoingRequest, UpstreamBody, UpstreamError, ViaChain, expects_continue,
};

/// One request for an upstream. Dropping it writes the request's summary, so every path does,
/// including the cancellation of the handler when the client disconnects.
pub struct RequestContext<'a> {
    pub session: &'a Session,
    pub settings: Arc<Settings>,
    pub origin: Arc<Origin>,
    pub head: &'a Parts,
    pub client: &'a ClientIdentity,
    pub via: &'a ViaChain,
    /// Present if the client is a relay.
    pub relay_options: Option<Box<RelayOptions>>,
    /// The outcome if the request ended now.
    pub outcome: Outcome,
    pub status: Option<u16>,
    pub queue_time: Duration,
    pub attempt_count: u32,
    /// The attempts that repeated an earlier one, which those of the cache do not.
    pub retry_count: u32,
    pub throttled_count: u32,
    pub cache: CacheOutcome,
    /// Only the access log needs it, so the clock is not read otherwise.
    arrived_at: Option<Instant>,
    /// Present if the host has the cache on.
    pub cache_exchange: Option<Box<CacheExchange>>,
    /// When the next keepalive is due, once the request has been queued.
    pub keepalive_at: Option<Instant>,
    /// Whether the last attempt lost its connection, so that the next must open a new one.
    has_lost_connection: bool,
}

/// The request that the cache stage is sending on the client's behalf.
pub struct CacheExchange {
    pub observer: CostObserver,
    pub kind: RequestKind,
    /// Replaces the client's head, in a revalidation.
    pub head: Option<Parts>,
    /// Whether it need not wait for an exhausted quota.
    pub is_expected_free: bool,
    /// How long the client has waited already, which counts towards its deadline.
    pub elapsed: Duration,
}

impl<'a> RequestContext<'a> {
    pub fn new(
        session: &'a Session,
        settings: Arc<Settings>,
        address: &Address,
        head: &'a Parts,
        client: &'a ClientIdentity,
        via: &'a ViaChain,
    ) -> Self {
        session.proxy.metrics.requests.inc();
        Self {
            origin: session.select_origin(&settings, address, &head.headers),
            session,
            settings,
            head,
            client,
            via,
            relay_options: None,
            outcome: Outcome::Disconnected,
            status: None,
            queue_time: Duration::ZERO,
            attempt_count: 0,
            retry_count: 0,
            throttled_count: 0,
            arrived_at: session.proxy.metrics.access_log.is_some().then(Instant::now),
            cache: CacheOutcome::Bypass,
            cache_exchange: None,
            keepalive_at: None,
            has_lost_connection: false,
        }
    }

    /// Switches to the proxy's current settings, whose host lists may deny the request.
    pub fn refresh_settings(&mut self) -> Result<(), ErrorResponse> {
        self.settings = self.session.proxy.settings.load_full();
        let address = self.origin.get_address();
        access::check_host_allowed(&self.settings.config, address)?;
        self.origin = self.session.select_origin(&self.settings, address, &self.head.headers);
        Ok(())
    }

    /// Returns the head that the upstream receives.
    pub fn get_outgoing_head(&self) -> &Parts {
        let exchange = self.cache_exchange.as_deref();
        exchange.and_then(|exchange| exchange.head.as_ref()).unwrap_or(self.head)
    }

    /// Counts the next attempt as one that repeats an earlier one.
    pub fn record_retry(&mut self) {
        self.retry_count += 1;
        self.session.proxy.metrics.record_retry(self.origin.get_name());
    }

    /// Sends one attempt, and relays its interim responses to the client.
    pub async fn send_attempt(
        &mut self,
        body: &RequestBody,
    ) -> Result<Response<UpstreamBody>, UpstreamError> {
        self.attempt_count += 1;
        let request = OutgoingRequest {
            head: self.get_outgoing_head(),
            body,
            via: self.via,
            requires_new_connection: self.has_lost_connection,
            prefers_http2: self.head.version == Version::HTTP_2
                || self.relay_options.as_ref().is_some_and(|options| options.is_http2),
            on_interim: &|head| self.relay_interim(head),
        };
        let result = self.origin.send_request(&request).await;
        self.has_lost_connection = matches!(result, Err(UpstreamError::ConnectionLost(_)));
        result
    }

    /// Returns the response for an `error` of this request's origin.
    pub fn handle_upstream_error(&self, error: &UpstreamError) -> ErrorResponse {
        self.session.proxy.handle_upstream_error(self.origin.get_name(), error)
    }

    /// Passes an interim response on to the client, if it can receive one.
    pub fn relay_interim(&self, interim_head: &[u8]) {
        // HTTP/1.0 has no interim responses, and hyper cannot send them in HTTP/2.
        if self.head.version != Version::HTTP_11 {
            return;
        }
        // A client that expects one `100 Continue` must not get one for each attempt.
        let is_duplicate = interim_head.starts_with(b"HTTP/1.1 100")
            && expects_continue(self.head)
            && self.session.interim.has_sent_continue()
            && !accepts_repeated_continue(self.head);
        if !is_duplicate {
            self.session.interim.send_interim(interim_head);
        }
    }
}

impl Drop for RequestContext<'_> {
    fn drop(&mut self) {
        let summary = RequestSummary {
            origin: self.origin.get_name(),
            method: &self.head.method,
            client: self.client,
            source_address: self.session.peer.ip,
            outcome: self.outcome,
            status: self.status,
            queue_time: self.queue_time,
            attempt_count: self.attempt_count,
            throttled_count: self.throttled_count,
            duration: self.arrived_at.map(|arrived_at| arrived_at.elapsed()),
            cache: self.cache,
        };
        self.session.proxy.metrics.record_summary(&summary);
        tracing::debug!(
            origin = summary.origin,
            client = summary.client.get_name(),
            outcome = ?summary.outcome,
            status = summary.status,
            queue_s = summary.queue_time.as_secs_f64(),
            attempts = summary.attempt_count,
            cache = summary.cache.as_str(),
            "request completed"
        );
    }
}
