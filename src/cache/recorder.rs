//! Copies a response body as it streams to its client, and stores it if it is complete and fits.

use std::time::SystemTime;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Response, StatusCode};

use super::flights::FlightGuard;
use super::request::CacheRequest;
use crate::body::MemoryReservation;
use crate::http_syntax::values::{get_header_text, parse_count};

/// The copy of one response. Dropping it before [`Self::finish`] stores nothing.
pub struct BodyRecorder {
    request: CacheRequest,
    headers: HeaderMap,
    received_at: SystemTime,
    expected_bytes: Option<usize>,
    body: ReservedBytes,
    /// Identical requests wait until these are dropped.
    flights: Vec<FlightGuard>,
}

/// Bytes that stay reserved in the budget until their last reader drops them.
struct ReservedBytes {
    bytes: Vec<u8>,
    reservation: MemoryReservation,
}

impl AsRef<[u8]> for ReservedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl BodyRecorder {
    /// Starts to record the origin's `response` to `request`, if it may be stored.
    pub fn start<B>(
        request: CacheRequest,
        now: SystemTime,
        response: &Response<B>,
        flights: Vec<FlightGuard>,
    ) -> Option<Box<Self>> {
        if !request.accept_response(now, response) {
            // An error may be particular to the leader's credential, so another request leads.
            if response.status() == StatusCode::OK {
                flights.into_iter().for_each(FlightGuard::finish);
            }
            return None;
        }
        let length = get_header_text(response.headers(), CONTENT_LENGTH).and_then(parse_count);
        let reservation = request.cache.budget.create_reservation();
        let mut recorder = Box::new(Self {
            request,
            headers: response.headers().clone(),
            received_at: now,
            expected_bytes: length.map(|length| length.try_into().unwrap_or(usize::MAX)),
            body: ReservedBytes { bytes: Vec::new(), reservation },
            flights,
        });
        recorder.reserve_bytes(recorder.expected_bytes.unwrap_or(0))?;
        // An empty body is never polled.
        recorder.push_chunk(&[])
    }

    /// Appends `chunk`, and returns the recorder unless the body has ended or does not fit.
    pub fn push_chunk(mut self: Box<Self>, chunk: &[u8]) -> Option<Box<Self>> {
        self.reserve_bytes(self.body.bytes.len() + chunk.len())?;
        self.body.bytes.extend_from_slice(chunk);
        // The client has the whole body now, and may not wait for the end of the stream.
        if self.expected_bytes == Some(self.body.bytes.len()) {
            self.finish();
            return None;
        }
        Some(self)
    }

    /// Stores the response, whose body has ended.
    pub fn finish(self: Box<Self>) {
        let Self { request, headers, received_at, expected_bytes, mut body, flights } = *self;
        if expected_bytes.is_none_or(|length| length == body.bytes.len()) {
            body.bytes.shrink_to_fit();
            body.reservation.set_size(body.bytes.len());
            request.store_response(received_at, &headers, Bytes::from_owner(body));
        }
        flights.into_iter().for_each(FlightGuard::finish);
    }

    /// Grows the buffer to hold `required_bytes`, or gives up on the response.
    fn reserve_bytes(&mut self, required_bytes: usize) -> Option<()> {
        let ReservedBytes { bytes, reservation } = &mut self.body;
        if required_bytes <= bytes.capacity() {
            return Some(());
        }
        let max_bytes = self.request.cache.get_max_body_bytes();
        let capacity = required_bytes.max(bytes.capacity() * 2).min(max_bytes);
        if required_bytes > max_bytes || !reservation.try_grow_to(capacity) {
            self.request.record_unstorable();
            self.flights.drain(..).for_each(FlightGuard::finish);
            return None;
        }
        bytes.reserve_exact(capacity - bytes.len());
        Some(())
    }
}
