//! Tests of which limiter a throttle belongs to. Times are in seconds.

use super::{InferredLimits, LimiterMemberships};
use crate::pacing::charge::{Charges, LimitId};
use crate::pacing::inferred::ThrottleEvent;
use crate::pacing::inferred::fixtures::*;
use crate::pacing::profile::RequestProfile;
use crate::pacing::routes::PathPattern;
use crate::time::Timestamp;

fn create_profile(path: &str) -> RequestProfile {
    RequestProfile { path: PathPattern::parse(path), ..RequestProfile::default() }
}

fn create_retry(path: &str) -> RequestProfile {
    RequestProfile { throttle_count: 1, ..create_profile(path) }
}

#[derive(Default)]
struct Account(InferredLimits);

impl Account {
    fn list_charges(&self, profile: &RequestProfile) -> Charges {
        let mut charges = Charges::default();
        self.0.append_charges(profile, &mut charges);
        charges
    }

    fn covers_path(&self, path: &str) -> bool {
        let charges = self.list_charges(&create_profile(path));
        charges.items.iter().any(|charge| matches!(charge.limit_id, LimitId::Inferred(_)))
    }

    fn send_request(&mut self, now: Timestamp, profile: &RequestProfile) -> LimiterMemberships {
        self.0.record_send(now, profile, &self.list_charges(profile))
    }

    fn throttle_request(&mut self, profile: RequestProfile, event: ThrottleEvent) {
        let mut memberships = self.send_request(event.round_trip.sent_at, &profile);
        self.0.record_throttle(&profile, &mut memberships, event, false);
        self.0.record_release(&memberships, event.round_trip.sent_at);
    }

    fn serve_request(&mut self, profile: RequestProfile, sent_at: f64) {
        let round_trip = create_round_trip(sent_at);
        let mut memberships = self.send_request(round_trip.sent_at, &profile);
        self.0.record_success(&profile, &mut memberships, round_trip);
        self.0.record_release(&memberships, round_trip.sent_at);
    }

    /// Sends a bare 429 for each of `paths`, `interval` apart from `start` on.
    fn throttle_paths(&mut self, paths: &[&str], start: f64, interval: f64) {
        for (index, path) in (0..).zip(paths) {
            let event = create_throttle(start + f64::from(index) * interval);
            self.throttle_request(create_profile(path), event);
        }
    }
}

#[test]
fn coincident_throttles_share_a_scope_only_on_one_route() {
    for (second_path, expected_count) in [("/items/3", 2), ("/orders/3", 3)] {
        let mut account = Account::default();
        account.throttle_paths(&["/items/1"], 0.0, 0.0);
        account.serve_request(create_profile("/items/2"), 0.01);
        account.throttle_paths(&[second_path], 0.02, 0.0);
        account.serve_request(create_profile("/items/1/parts"), 0.03);
        account.serve_request(create_profile("/items/4"), 0.04);
        account.throttle_paths(&["/items/5"], 0.05, 0.0);
        assert_eq!(account.0.iter().count(), expected_count, "{second_path}");
    }
}

#[test]
fn bare_throttles_do_not_widen_a_scope_with_retry_after() {
    let mut account = Account::default();
    account.throttle_request(create_profile("/items/1"), create_throttle_with_delay(0.0, 2.0));
    account.throttle_paths(&["/orders/2", "/orders/3", "/orders/4"], 0.1, 0.1);
    assert_eq!(["/orders/9", "/items/9"].map(|path| account.covers_path(path)), [true, false]);
}

#[test]
fn one_resource_does_not_add_its_route_to_a_scope() {
    let mut account = Account::default();
    let paths = ["/items/1", "/items/2", "/items/3", "/orders/1", "/orders/1"];
    account.throttle_paths(&paths, 0.0, 0.1);
    assert_eq!(["/orders/1", "/orders/9"].map(|path| account.covers_path(path)), [true, false]);
}

#[test]
fn limiter_of_one_route_takes_no_later_throttle_of_another() {
    let mut account = Account::default();
    account.throttle_paths(&["/items/1", "/items/2", "/items/3"], 0.0, 0.1);
    account.serve_request(create_retry("/items/1"), 1.0);
    for start in [2.0, 3.0] {
        account.throttle_paths(&["/orders/1"], start, 0.0);
        account.serve_request(create_retry("/orders/1"), start + 0.5);
    }
    assert!(!account.covers_path("/orders/9"));
}

#[test]
fn request_that_keeps_failing_passes_its_backoff_to_no_other() {
    for (throttle_count, expected_count) in [(2, 1), (4, 2)] {
        let mut account = Account::default();
        account.throttle_paths(&vec!["/items/1"; throttle_count], 0.0, 1.0);
        account.throttle_paths(&["/items/2"], 5.0, 0.0);
        assert_eq!(account.0.iter().count(), expected_count, "{throttle_count} throttles");
    }
}

#[test]
fn slow_probe_of_the_scope_counts_as_a_success() {
    let mut account = Account::default();
    account.throttle_request(create_profile("/items/1"), create_throttle_with_delay(0.0, 10.0));
    let is_tested = [(0.1, "/items/2"), (0.2, "/items/3"), (0.4, "/items/4")].map(|(now, path)| {
        account.send_request(Timestamp::new(now), &create_profile(path));
        account.list_charges(&create_profile("/items/9")).items.is_empty()
    });
    assert_eq!(is_tested, [false, false, true]);
}

#[test]
fn route_is_covered_after_many_throttles_despite_an_exclusion() {
    let mut account = Account::default();
    account.throttle_paths(&["/items/1"], 0.0, 0.0);
    account.serve_request(create_profile("/items/2"), 0.1);
    let is_covered = |id: &u32| {
        account.throttle_paths(&[&format!("/items/{id}")], f64::from(*id), 0.0);
        account.covers_path("/items/99")
    };
    assert_eq!((1..20).map(|index| index + 10).find(is_covered), Some(20));
}

#[test]
fn overload_after_an_outage_sets_a_limit_only_if_its_resource_recovers() {
    for (probe, has_limit) in
        [(create_retry("/items/7"), true), (create_profile("/items/8"), false)]
    {
        let mut account = Account::default();
        for (id, sent_at) in [(1, 0.0), (2, 0.1), (3, 0.2)] {
            let profile = create_profile(&format!("/items/{id}"));
            account.throttle_request(profile, create_overload(sent_at));
        }
        account.serve_request(create_retry("/items/1"), 2.0);
        account.throttle_request(create_profile("/items/7"), create_overload(2.1));
        account.serve_request(probe, 2.4);
        let mut summaries = account.0.iter().map(|(_, scoped)| scoped.limiter.get_summary());
        assert_eq!(summaries.any(|summary| summary.is_some()), has_limit);
    }
}
