//! Tells a limit from broken requests: those that are throttled whatever else is sent.
//!
//! A *resource* is a method and a path. Its requests differ in their query and body.

use smallvec::SmallVec;

use crate::pacing::profile::RequestProfile;
use crate::time::Timestamp;

/// Above this many resources, the least recently throttled one is forgotten.
const MAX_RESOURCE_COUNT: usize = 8;

/// The most resources that are assumed to be broken at once. More suggest a limit or an outage.
const MAX_BROKEN_RESOURCE_COUNT: usize = 2;

/// The throttles of one resource since its last success.
#[derive(Clone, Copy, Debug)]
pub struct ThrottledResource {
    pub(crate) path_digest: u32,
    pub(crate) throttle_count: u32,
    pub(crate) last_throttled_at: Timestamp,
    /// The fingerprint of the request that was throttled last.
    pub(crate) last_fingerprint: u64,
    /// Whether the throttle before that had the same fingerprint.
    pub(crate) is_request_repeated: bool,
}

/// Tests whether a resource or request that is throttled repeatedly is broken, by sending a
/// different request right after its throttle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ControlProbe {
    /// None has been sent since the last throttle.
    #[default]
    Unsent,
    Sent(Timestamp),
    Succeeded,
}

/// The evidence that some requests of one scope are broken.
///
/// Each `since` parameter is when the scope's first throttle after a success arrived.
#[derive(Clone, Debug, Default)]
pub struct BrokenRequestDetector {
    /// The least recently throttled resource is first.
    pub(crate) resources: SmallVec<ThrottledResource, 1>,
    pub(crate) control_probe: ControlProbe,
}

impl BrokenRequestDetector {
    /// Returns how often the request's resource has been throttled since its last success.
    pub fn count_throttles(&self, profile: &RequestProfile) -> u32 {
        self.find_resource(profile).map_or(0, |resource| resource.throttle_count)
    }

    pub fn get_max_throttle_count(&self) -> u32 {
        self.resources.iter().map(|resource| resource.throttle_count).max().unwrap_or(0)
    }

    /// Returns whether broken resources other than the request's could explain every throttle.
    pub fn is_explained_by_others(&self, profile: &RequestProfile, since: Timestamp) -> bool {
        self.count_throttles(profile) == 0
            && self.count_resources(since) <= MAX_BROKEN_RESOURCE_COUNT
    }

    /// Returns whether no other request is known to have been throttled.
    pub fn is_throttled_alone(&self, profile: &RequestProfile, since: Timestamp) -> bool {
        let is_last_request = |resource: &ThrottledResource| {
            resource.last_throttled_at >= since && resource.last_fingerprint == profile.fingerprint
        };
        self.count_resources(since) == 1 && self.find_resource(profile).is_some_and(is_last_request)
    }

    /// Returns the resource that a control probe would test, if there is one.
    pub fn find_suspect(&self, since: Timestamp) -> Option<&ThrottledResource> {
        let resource = self.resources.last().filter(|resource| resource.throttle_count > 1);
        resource.filter(|_| self.count_resources(since) == 1)
    }

    /// Returns whether the request differs enough from the throttled ones to be a control probe.
    pub fn is_control_request(&self, profile: &RequestProfile) -> bool {
        self.find_resource(profile).is_none_or(|resource| {
            resource.is_request_repeated && resource.last_fingerprint != profile.fingerprint
        })
    }

    /// Returns whether a control probe has succeeded while the request's resource kept failing.
    pub fn has_failed_beside_control(&self, profile: &RequestProfile) -> bool {
        self.control_probe == ControlProbe::Succeeded && self.count_throttles(profile) > 1
    }

    /// Returns whether the request or its resource had been throttled `min_count` times when a
    /// request that succeeded was sent, at `success_sent_at`.
    pub fn has_failed_before(
        &self,
        profile: &RequestProfile,
        min_count: u32,
        success_sent_at: Option<Timestamp>,
    ) -> bool {
        let resource_throttles = (self.find_resource(profile))
            .map(|resource| (resource.throttle_count, Some(resource.last_throttled_at)));
        // A success removes its resource, but not the count of another request for that resource.
        let request_throttles = (profile.throttle_count, profile.last_throttled_at);
        let mut throttles = resource_throttles.into_iter().chain([request_throttles]);
        throttles.any(|(count, last_at)| count >= min_count && last_at <= success_sent_at)
    }

    pub fn record_control_probe(&mut self, now: Timestamp) {
        self.control_probe = ControlProbe::Sent(now);
    }

    pub fn record_throttle(&mut self, profile: &RequestProfile, now: Timestamp) {
        let earlier = self.remove_resource(profile);
        if self.resources.len() == MAX_RESOURCE_COUNT {
            self.resources.remove(0);
        }
        self.resources.push(ThrottledResource {
            path_digest: profile.path.get_digest(),
            throttle_count: earlier.map_or(1, |earlier| earlier.throttle_count.saturating_add(1)),
            last_throttled_at: now,
            last_fingerprint: profile.fingerprint,
            is_request_repeated: earlier
                .is_some_and(|earlier| earlier.last_fingerprint == profile.fingerprint),
        });
        self.control_probe = ControlProbe::Unsent;
    }

    /// Records the success of a request that was sent at `sent_at`, in the scope if `is_covered`.
    pub fn record_success(
        &mut self,
        profile: &RequestProfile,
        sent_at: Timestamp,
        is_covered: bool,
    ) {
        if self.control_probe == ControlProbe::Sent(sent_at)
            && is_covered
            && self.is_control_request(profile)
        {
            self.control_probe = ControlProbe::Succeeded;
        }
        self.remove_resource(profile);
    }

    fn count_resources(&self, since: Timestamp) -> usize {
        self.resources.iter().filter(|resource| resource.last_throttled_at >= since).count()
    }

    fn find_resource(&self, profile: &RequestProfile) -> Option<&ThrottledResource> {
        let path_digest = profile.path.get_digest();
        self.resources.iter().find(|resource| resource.path_digest == path_digest)
    }

    fn remove_resource(&mut self, profile: &RequestProfile) -> Option<ThrottledResource> {
        let removed = *self.find_resource(profile)?;
        self.resources.retain(|resource| resource.path_digest != removed.path_digest);
        Some(removed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::routes::PathPattern;

    const NOW: Timestamp = Timestamp::new(1.0);

    fn create_profile(id: usize, fingerprint: u64) -> RequestProfile {
        let path = PathPattern::parse(&format!("/items/{id}"));
        RequestProfile { path, fingerprint, ..RequestProfile::default() }
    }

    /// Creates a detector that has seen a throttle for each pair of an id and a fingerprint.
    fn create_detector(requests: impl IntoIterator<Item = (usize, u64)>) -> BrokenRequestDetector {
        let mut detector = BrokenRequestDetector::default();
        for (id, fingerprint) in requests {
            detector.record_throttle(&create_profile(id, fingerprint), NOW);
        }
        detector
    }

    #[test]
    fn throttles_of_one_resource_add_up_until_it_succeeds() {
        let mut detector = create_detector([(1, 10), (2, 11), (1, 12)]);
        assert_eq!(detector.count_throttles(&create_profile(1, 0)), 2);
        detector.record_success(&create_profile(1, 13), NOW, true);
        assert_eq!([1, 2].map(|id| detector.count_throttles(&create_profile(id, 0))), [0, 1]);
    }

    #[test]
    fn least_recently_throttled_resource_is_forgotten() {
        let detector = create_detector((0..MAX_RESOURCE_COUNT).chain([0, 100]).map(|id| (id, 0)));
        assert_eq!([0, 1, 2].map(|id| detector.count_throttles(&create_profile(id, 0))), [2, 0, 1]);
    }

    #[test]
    fn control_probe_has_the_same_path_only_if_one_request_fails_repeatedly() {
        let list_controls = |detector: BrokenRequestDetector| {
            [(1, 10), (1, 12), (2, 10)].map(|(id, fingerprint)| {
                detector.is_control_request(&create_profile(id, fingerprint))
            })
        };
        assert_eq!(list_controls(create_detector([(1, 10), (1, 10)])), [false, true, true]);
        assert_eq!(list_controls(create_detector([(1, 11), (1, 10)])), [false, false, true]);
    }

    #[test]
    fn three_resources_are_not_assumed_to_be_broken() {
        let is_explained = |resource_count| {
            create_detector((1..=resource_count).map(|id| (id, 0)))
                .is_explained_by_others(&create_profile(9, 0), NOW)
        };
        assert_eq!([2, 3].map(is_explained), [true, false]);
    }
}
