//! Waits for a request's admission, and serves its client in the meantime.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use http::Version;
use tokio::time::{Instant, sleep, sleep_until};

use super::context::RequestContext;
use super::keepalive::{KEEPALIVE_INTERVAL, accepts_repeated_continue};
use super::relay_reports::send_queue_reports;
use crate::body::RequestBody;
use crate::classify::get_timeout_hint;
use crate::gate::{DelayWatcher, Permit};
use crate::metrics::Outcome;
use crate::pacing::{AttemptFailure, Rejection};
use crate::proxy::interim_channel::RequestPhase;
use crate::proxy::session::Session;
use crate::proxy::state::PacingServices;

/// How long a half-closed client has to reply to a probe with a reset: a wide-area round trip.
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);

/// A shorter wait, such as one for a sync with the store, is too brief for a client to give up in,
/// so its response is not split by a probe.
const MIN_PROBED_WAIT: Duration = Duration::from_millis(100);

/// Why a wait ended without admission.
pub enum NotAdmitted {
    Rejected(Rejection),
    /// A reload replaced the settings, so the request must be classified again.
    Reloaded,
    /// The client aborted the request body.
    BodyAborted,
    /// The unread body of an HTTP/2 request does not fit the memory budget.
    MemoryExhausted,
}

/// Waits until `permit` is admitted. A request that is admitted at once uses no timer or lock here.
pub async fn wait_for_admission(
    context: &mut RequestContext<'_>,
    services: &PacingServices,
    permit: &mut Permit,
    body: &mut RequestBody,
) -> Result<(), NotAdmitted> {
    let watcher = context.relay_options.is_some().then(|| Box::new(permit.watch_delay()));
    let mut guard = WaitRecorder { context, services, permit, is_admitted: false };
    let result = tokio::select! {
        biased;
        result = guard.permit.admit() => result.map_err(NotAdmitted::Rejected),
        cause = async { Box::pin(serve_queued_client(guard.context, body, watcher.as_deref())).await } => Err(cause),
    };
    if guard.context.outcome == Outcome::Abandoned {
        let channel = &guard.context.session.interim;
        guard.is_admitted = result.is_ok();
        // A client that half-closed earlier may have exited since, which sends nothing.
        if guard.is_admitted
            && channel.get_phase() == RequestPhase::Queued
            && channel.request_probe()
        {
            Box::pin(sleep(PROBE_TIMEOUT)).await;
        }
        channel.set_phase(RequestPhase::Forwarding);
        if !matches!(result, Err(NotAdmitted::BodyAborted)) {
            guard.context.outcome = Outcome::Disconnected;
        }
    }
    result
}

/// Runs while the request is queued, and returns if the wait must end. `watcher` is present if the
/// client is a relay.
async fn serve_queued_client(
    context: &mut RequestContext<'_>,
    body: &mut RequestBody,
    watcher: Option<&DelayWatcher>,
) -> NotAdmitted {
    context.outcome = Outcome::Abandoned;
    let (session, head) = (context.session, context.head);
    let send_interims = async {
        match watcher {
            Some(watcher) if head.version == Version::HTTP_11 => {
                send_queue_reports(session, watcher).await
            }
            None if accepts_repeated_continue(head) => {
                send_keepalives(session, &mut context.keepalive_at).await
            }
            _ => std::future::pending().await,
        }
    };
    tokio::select! {
        never = enter_queued_phase(session) => match never {},
        () = context.settings.replaced.cancelled() => NotAdmitted::Reloaded,
        cause = buffer_remaining_body(session, body) => cause,
        never = send_interims => match never {},
    }
}

async fn enter_queued_phase(session: &Session) -> Infallible {
    sleep(MIN_PROBED_WAIT).await;
    session.interim.set_phase(RequestPhase::Queued);
    std::future::pending().await
}

/// Reads as much of `body` as fits, because a disconnect is visible only after its last byte.
/// Whatever remains in an HTTP/2 receive window is charged to the memory budget.
async fn buffer_remaining_body(session: &Session, body: &mut RequestBody) -> NotAdmitted {
    loop {
        match body.read_ahead(0).await {
            Ok(true) => {}
            Ok(false) => break,
            Err(_) => return NotAdmitted::BodyAborted,
        }
    }
    let budget = &session.proxy.resources.memory;
    let mut reservation = budget.create_reservation();
    if let Some(&window) = session.stream_window.get()
        && body.is_open()
    {
        reservation
            .set_size(body.get_unread_bytes().unwrap_or(u64::MAX).min(window.into()) as usize);
        if budget.is_overdrawn() {
            return NotAdmitted::MemoryExhausted;
        }
    }
    std::future::pending().await
}

/// `due_at` outlives one wait, so that a series of short waits also gets keepalives.
async fn send_keepalives(session: &Session, due_at: &mut Option<Instant>) -> Infallible {
    loop {
        sleep_until(*due_at.get_or_insert_with(|| Instant::now() + KEEPALIVE_INTERVAL)).await;
        session.interim.send_keepalive();
        *due_at = None;
    }
}

/// Records a wait however it ends, including by cancellation when the client disconnects.
struct WaitRecorder<'a, 'request> {
    context: &'a mut RequestContext<'request>,
    services: &'a PacingServices,
    permit: &'a mut Permit,
    is_admitted: bool,
}

impl Drop for WaitRecorder<'_, '_> {
    fn drop(&mut self) {
        self.context.queue_time += self.permit.take_queue_time();
        if self.context.outcome != Outcome::Abandoned {
            return;
        }
        if self.is_admitted {
            // This refunds the attempt. The disconnect's time is unknown, so it implies no timeout.
            self.permit.observe_failure(AttemptFailure::Unprocessed, false).ok();
            return;
        }
        let RequestContext { client, origin, head, queue_time, .. } = &*self.context;
        let (client, origin) = (client.get_name(), origin.get_name());
        if let Some(timeout) = self.services.classifier.record_disconnect(
            client,
            origin,
            head,
            *queue_time,
            SystemTime::now(),
        ) {
            let hint = get_timeout_hint(&head.headers);
            tracing::warn!(
                client,
                origin,
                timeout_s = timeout.as_secs_f64(),
                "{client} times out after {timeout:.0?}, so longer waits now get a 429; {hint}"
            );
        }
    }
}
