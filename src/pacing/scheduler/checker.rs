//! Checks one request against an account's limits and its hook.

use super::hook::AdmissionHook;
use super::request::PendingRequest;
use crate::pacing::account::{AccountLimits, check_charges};
use crate::pacing::charge::{AdmissionContext, Charges, LimitDelay};
use crate::time::Timestamp;

/// What can delay a request at `now`, apart from the requests that are ahead of it in its queue.
pub struct RequestChecker<'a, H> {
    pub now: Timestamp,
    pub limits: &'a AccountLimits,
    pub hook: &'a H,
    /// The delays of expensive requests, whose quota later requests must not take.
    pub blocking_delays: &'a [LimitDelay],
}

impl<H: AdmissionHook> RequestChecker<'_, H> {
    /// Returns what delays `request`, whose client has `queue_length` requests in its queue.
    pub fn check_request(
        &self,
        request: &PendingRequest,
        charges: &Charges,
        queue_length: usize,
    ) -> Option<LimitDelay> {
        self.check_in_context(request, charges, &self.build_context(request, queue_length))
    }

    /// Returns what delays `request` if it is not queued.
    pub fn find_delay(&self, request: &PendingRequest) -> Option<LimitDelay> {
        self.check_request(request, &self.limits.resolve_charges(&request.profile), 0)
    }

    /// Returns the delay for which `request` would be rejected if it could wait no longer.
    pub fn check_at_deadline(
        &self,
        request: &PendingRequest,
        charges: &Charges,
    ) -> Option<LimitDelay> {
        let context = AdmissionContext {
            is_at_deadline: true,
            blocking_delays: &[],
            ..self.build_context(request, 0)
        };
        self.check_in_context(request, charges, &context)
    }

    fn build_context(&self, request: &PendingRequest, queue_length: usize) -> AdmissionContext<'_> {
        AdmissionContext {
            arrived_at: request.arrived_at,
            is_retryable: request.retry_safety.is_retryable(),
            client_queue_length: queue_length,
            is_at_deadline: false,
            reserve_fraction: request.reserve_fraction,
            is_evenly_paced: request.is_evenly_paced,
            instance_count: self.hook.get_instance_count(self.now),
            blocking_delays: self.blocking_delays,
        }
    }

    fn check_in_context(
        &self,
        request: &PendingRequest,
        charges: &Charges,
        context: &AdmissionContext<'_>,
    ) -> Option<LimitDelay> {
        let Self { now, limits, hook, .. } = *self;
        check_charges(limits, now, &request.profile, charges, context)
            .or_else(|| hook.check_charges(now, limits, request, charges, context))
    }
}
