//! Infers the timeout of a client that announces none, from when it disconnects.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::HeaderMap;
use http::header::USER_AGENT;
use quick_cache::sync::Cache;

use crate::http_syntax::values::get_header_text;

/// The maximum number of jobs that are tracked, which bounds the memory.
const MAX_JOBS: usize = 4096;
/// How long a disconnect can be confirmed by a similar one. It exceeds common timeouts.
const DISCONNECT_TTL: Duration = Duration::from_mins(15);
/// How long an inferred timeout applies. No request is queued beyond it, so only its expiry lets
/// paceline find that the timeout was raised, or that the next job has another.
const ESTIMATE_TTL: Duration = Duration::from_mins(1);
/// An earlier disconnect is a cancellation, not a timeout.
const MIN_TIMEOUT: Duration = Duration::from_millis(400);
/// The error of a timer on a busy machine.
const TIMER_JITTER: Duration = Duration::from_millis(250);
/// Two queue times are similar if they differ by at most one part in this many.
const SIMILARITY_DIVISOR: u32 = 10;

/// The last disconnect of each job.
#[derive(Default)]
pub struct ClientTimeoutEstimator {
    disconnects: OnceLock<Cache<u64, Disconnect>>,
    /// The Unix time, in seconds, after which no timeout applies, so that a lookup costs nothing.
    last_expiry: AtomicU64,
}

#[derive(Clone, Copy)]
struct Disconnect {
    /// A Unix time.
    occurred_at: Duration,
    queue_time: Duration,
    /// Whether an earlier disconnect had a similar `queue_time`.
    is_confirmed: bool,
}

impl Disconnect {
    fn get_timeout(self, now: Duration) -> Option<Duration> {
        let is_current = self.occurred_at.abs_diff(now) < ESTIMATE_TTL;
        (self.is_confirmed && is_current).then_some(self.queue_time)
    }
}

impl ClientTimeoutEstimator {
    /// Returns the queue time after which the job has recently disconnected twice.
    pub fn get_timeout(&self, get_job_id: impl FnOnce() -> u64, now: Duration) -> Option<Duration> {
        if now.as_secs() > self.last_expiry.load(Relaxed) {
            return None;
        }
        self.disconnects.get()?.get(&get_job_id())?.get_timeout(now)
    }

    /// Records a disconnect. Returns the job's timeout if this is the first confirmation of it.
    pub fn record_disconnect(
        &self,
        job_id: u64,
        queue_time: Duration,
        now: Duration,
    ) -> Option<Duration> {
        if queue_time < MIN_TIMEOUT {
            return None;
        }
        let disconnects = self.disconnects.get_or_init(|| Cache::new(MAX_JOBS));
        let mut next = Disconnect { occurred_at: now, queue_time, is_confirmed: false };
        let mut was_confirmed = false;
        if let Some(previous) = disconnects.get(&job_id) {
            let age = previous.occurred_at.abs_diff(now);
            let tolerance = TIMER_JITTER.max(queue_time / SIMILARITY_DIVISOR);
            let is_similar = previous.queue_time.abs_diff(queue_time) <= tolerance;
            // All requests of a killed process disconnect together, which is one disconnect.
            if previous.get_timeout(now).is_some() || is_similar && age <= TIMER_JITTER {
                return None;
            }
            if is_similar && age < DISCONNECT_TTL {
                next.queue_time = queue_time.min(previous.queue_time);
                next.is_confirmed = true;
                was_confirmed = previous.is_confirmed;
                self.last_expiry.fetch_max((now + ESTIMATE_TTL).as_secs(), Relaxed);
            }
        }
        disconnects.insert(job_id, next);
        (next.is_confirmed && !was_confirmed).then_some(next.queue_time)
    }
}

/// Returns how to raise the timeout of the client that sent `headers`.
pub fn get_timeout_hint(headers: &HeaderMap) -> &'static str {
    const HINTS_BY_USER_AGENT: [(&str, &str); 12] = [
        ("pip/", "set PIP_TIMEOUT to more seconds"),
        ("uv/", "set UV_HTTP_TIMEOUT to more seconds"),
        ("cargo", "set CARGO_HTTP_TIMEOUT to more seconds"),
        ("npm/", "set npm_config_fetch_timeout to more milliseconds"),
        ("PyGithub", "pass a longer timeout, as in Github(timeout=3900)"),
        ("python-httpx", "pass a longer timeout, as in httpx.Client(timeout=None)"),
        ("python-requests", "pass a longer timeout= to requests"),
        ("aiohttp", "pass timeout=aiohttp.ClientTimeout(total=None) to the session"),
        ("aws-cli", "pass --cli-read-timeout 0"),
        ("Boto", "raise read_timeout in botocore's Config"),
        ("curl/", "raise curl's --max-time"),
        ("Ruby", "raise read_timeout on Net::HTTP"),
    ];
    let user_agent = get_header_text(headers, USER_AGENT).unwrap_or_default();
    match HINTS_BY_USER_AGENT.iter().find(|(name, _)| user_agent.contains(name)) {
        Some((_, hint)) => hint,
        None if headers.contains_key("x-stainless-lang") => "pass a longer timeout to the SDK",
        None => "raise the client's timeout",
    }
}
