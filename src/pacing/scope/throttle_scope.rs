//! A set of requests, generalised from throttled examples and bounded by successful ones.

use smallvec::SmallVec;

use crate::pacing::profile::RequestProfile;
use crate::pacing::routes::{MAX_SEGMENT_COUNT, Segment};

/// The model, the fingerprint and each segment of the path pattern.
pub const ATTRIBUTE_COUNT: usize = MAX_SEGMENT_COUNT + 2;

/// This many throttled probes confirm that the throttle covers the whole account, if
/// [`MIN_OTHER_ROUTE_PROBE_COUNT`] of them were on another route.
const MIN_PROBE_COUNT: u8 = 4;
const MIN_OTHER_ROUTE_PROBE_COUNT: u8 = 2;

/// The values by which a scope tells requests apart.
#[derive(Clone, Copy, Debug)]
pub struct Attributes([Segment; ATTRIBUTE_COUNT]);

impl Attributes {
    pub fn new(profile: &RequestProfile) -> Self {
        let mut values = [Segment::WILDCARD; ATTRIBUTE_COUNT];
        values[0] = Segment::from_literal_hash(profile.path.get_model_hash().into());
        values[1] = Segment::from_id_hash(profile.fingerprint);
        for (value, &segment) in values[2..].iter_mut().zip(profile.path.get_segments()) {
            *value = segment;
        }
        Self(values)
    }
}

/// A set of attributes, with one bit for each.
pub type AttributeMask = u16;

/// The values that one attribute has had in throttled requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueSet {
    One(Segment),
    /// The second value is an endpoint name that only one throttled request has had. That request
    /// may be broken, so the value is not covered yet.
    OneAndCandidate(Segment, Segment),
    Two(Segment, Segment),
    Any,
}

impl ValueSet {
    fn contains(self, value: Segment) -> bool {
        match self {
            Self::One(first) | Self::OneAndCandidate(first, _) => value == first,
            Self::Two(first, second) => value == first || value == second,
            Self::Any => true,
        }
    }

    fn insert(&mut self, value: Segment) {
        if self.contains(value) {
            return;
        }
        *self = match *self {
            Self::One(first) if value.is_id() => Self::Two(first, value),
            Self::One(first) => Self::OneAndCandidate(first, value),
            Self::OneAndCandidate(first, candidate) if value == candidate => {
                Self::Two(first, value)
            }
            _ => Self::Any,
        };
    }

    fn insert_all(&mut self, other: Self) {
        match other {
            Self::One(first) | Self::OneAndCandidate(first, _) => self.insert(first),
            Self::Two(first, second) => {
                [first, second].into_iter().for_each(|value| self.insert(value))
            }
            Self::Any => *self = Self::Any,
        }
    }
}

/// Evidence that a request is outside the scope if it differs in all of `attributes`.
#[derive(Clone, Copy, Debug)]
pub struct Exclusion {
    pub(crate) attributes: AttributeMask,
    /// False while the success could also mean that the throttle had ended.
    pub(crate) is_certain: bool,
}

/// How a request relates to a scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// The throttle is assumed to cover the request.
    Covered,
    /// There is no evidence either way, so the request may be sent as a probe.
    Untested {
        /// Whether the request differs by more than resource ids, its query and its body.
        is_other_route: bool,
    },
    /// A request that differed in the same way was not throttled.
    Excluded,
}

/// The requests that one inferred limiter applies to.
#[derive(Clone, Debug)]
pub struct ThrottleScope {
    pub(crate) value_sets: [ValueSet; ATTRIBUTE_COUNT],
    pub(crate) exclusions: SmallVec<Exclusion, 4>,
    pub(crate) throttled_probe_count: u8,
    pub(crate) other_route_probe_count: u8,
}

impl ThrottleScope {
    /// Creates a scope that covers only the requests with `attributes`.
    pub fn for_request(attributes: &Attributes) -> Self {
        Self::new(attributes.0.map(ValueSet::One))
    }

    /// Creates a scope that covers every request.
    pub fn for_account() -> Self {
        Self::new([ValueSet::Any; ATTRIBUTE_COUNT])
    }

    pub fn classify_request(&self, attributes: &Attributes) -> Relation {
        let differences = self.find_differences(attributes);
        if differences == 0 {
            return Relation::Covered;
        }
        if self.exclusions.iter().any(|exclusion| exclusion.attributes & !differences == 0) {
            return Relation::Excluded;
        }
        if self.is_confirmed_account_wide() {
            return Relation::Covered;
        }
        Relation::Untested { is_other_route: self.is_other_route(attributes) }
    }

    pub fn covers_request(&self, attributes: &Attributes) -> bool {
        self.classify_request(attributes) == Relation::Covered
    }

    /// Returns whether a request differs from the throttled ones by more than resource ids, its
    /// query and its body.
    pub fn is_other_route(&self, attributes: &Attributes) -> bool {
        let mut pairs = self.value_sets.iter().zip(attributes.0);
        pairs.any(|(set, value)| !value.is_id() && !set.contains(value))
    }

    /// Returns the attributes in which a request differs from the throttled ones.
    pub fn find_differences(&self, attributes: &Attributes) -> AttributeMask {
        let pairs = self.value_sets.iter().zip(attributes.0).enumerate();
        pairs.fold(0, |mask, (index, (set, value))| {
            mask | AttributeMask::from(!set.contains(value)) << index
        })
    }

    /// Returns whether the scope covers more than one request.
    pub fn is_general(&self) -> bool {
        self.count_general_attributes() > 0
    }

    /// Returns how many attributes have had several values. 0 means a single request.
    pub fn count_general_attributes(&self) -> usize {
        self.value_sets
            .iter()
            .filter(|set| matches!(set, ValueSet::Two(..) | ValueSet::Any))
            .count()
    }

    pub fn is_whole_account(&self) -> bool {
        self.value_sets.iter().all(|&set| set == ValueSet::Any)
    }

    /// Widens the scope by a throttled request. `is_probe` is false if it was already in flight
    /// when the scope's first throttle arrived.
    pub fn include_request(&mut self, attributes: &Attributes, is_probe: bool) {
        if let Relation::Untested { is_other_route } = self.classify_request(attributes)
            && is_probe
        {
            self.throttled_probe_count = self.throttled_probe_count.saturating_add(1);
            self.other_route_probe_count =
                self.other_route_probe_count.saturating_add(is_other_route.into());
        }
        let mut included = Self::for_request(attributes);
        let mut widened = self.clone();
        widened.include_scope(&included);
        if widened.is_other_route(attributes) && !self.is_confirmed_account_wide() {
            // The route is only a candidate, so its ids say nothing about the covered routes.
            for (index, _) in attributes.0.iter().enumerate().filter(|(_, value)| value.is_id()) {
                included.value_sets[index] = self.value_sets[index];
            }
        }
        self.include_scope(&included);
    }

    /// Widens the scope by the requests that `other` covers.
    pub fn include_scope(&mut self, other: &Self) {
        let mut general_attributes = 0;
        for (index, (set, &other_set)) in
            self.value_sets.iter_mut().zip(&other.value_sets).enumerate()
        {
            set.insert_all(other_set);
            general_attributes |= AttributeMask::from(*set == ValueSet::Any) << index;
        }
        // An attribute that takes any value cannot be why a request succeeded.
        self.exclusions.retain_mut(|exclusion| {
            exclusion.attributes &= !general_attributes;
            exclusion.attributes != 0
        });
    }

    /// Covers every value of each id that has had two, without waiting for a third.
    pub fn generalize_ids(&mut self) {
        let mut general = Self::new(self.value_sets);
        for set in &mut general.value_sets {
            if matches!(set, ValueSet::Two(first, second) if first.is_id() && second.is_id()) {
                *set = ValueSet::Any;
            }
        }
        self.include_scope(&general);
    }

    pub fn remove_all_exclusions(&mut self) {
        self.exclusions.clear();
    }

    /// Adds `exclusion`, unless a known one implies it.
    pub fn add_exclusion(&mut self, exclusion: Exclusion) {
        if self.exclusions.iter().all(|known| known.attributes & !exclusion.attributes != 0) {
            self.exclusions.push(exclusion);
        }
    }

    /// Assumes, until the throttle ends, that what excludes a request from `other` does so here too.
    pub fn inherit_exclusions(&mut self, other: &Self) {
        for exclusion in &other.exclusions {
            self.add_exclusion(Exclusion { is_certain: false, ..*exclusion });
        }
    }

    /// Records that the throttle has outlasted every excluded success so far.
    pub fn confirm_exclusions(&mut self) {
        self.exclusions.iter_mut().for_each(|exclusion| exclusion.is_certain = true);
    }

    /// Removes the exclusions that the end of the throttle could explain. Throttled probes count
    /// only within one throttle, or separate limits on two routes would add up to the account.
    pub fn record_throttle_end(&mut self) {
        self.exclusions.retain(|exclusion| exclusion.is_certain);
        if !self.is_confirmed_account_wide() {
            (self.throttled_probe_count, self.other_route_probe_count) = (0, 0);
        }
    }

    fn new(value_sets: [ValueSet; ATTRIBUTE_COUNT]) -> Self {
        Self {
            value_sets,
            exclusions: SmallVec::new(),
            throttled_probe_count: 0,
            other_route_probe_count: 0,
        }
    }

    fn is_confirmed_account_wide(&self) -> bool {
        self.throttled_probe_count >= MIN_PROBE_COUNT
            && self.other_route_probe_count >= MIN_OTHER_ROUTE_PROBE_COUNT
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pacing::routes::PathPattern;

    const OTHER_RESOURCE: Relation = Relation::Untested { is_other_route: false };
    const OTHER_ROUTE: Relation = Relation::Untested { is_other_route: true };

    fn parse_attributes(path: &str) -> Attributes {
        Attributes::new(&RequestProfile {
            path: PathPattern::parse(path),
            ..RequestProfile::default()
        })
    }

    fn build_scope(first_path: &str, probe_paths: &[&str]) -> ThrottleScope {
        let mut scope = ThrottleScope::for_request(&parse_attributes(first_path));
        probe_paths.iter().for_each(|path| scope.include_request(&parse_attributes(path), true));
        scope
    }

    fn classify_paths<const N: usize>(scope: &ThrottleScope, paths: [&str; N]) -> [Relation; N] {
        paths.map(|path| scope.classify_request(&parse_attributes(path)))
    }

    #[test]
    fn first_throttle_covers_only_its_request() {
        let relations =
            classify_paths(&build_scope("/items/1", &[]), ["/items/1", "/items/2", "PUT /items/1"]);
        assert_eq!(relations, [Relation::Covered, OTHER_RESOURCE, OTHER_ROUTE]);
    }

    #[test]
    fn three_ids_cover_their_route_and_no_other() {
        let scope = build_scope("/items/1", &["/items/2", "/items/3"]);
        assert_eq!(
            classify_paths(&scope, ["/items/9", "/orders/1"]),
            [Relation::Covered, OTHER_ROUTE]
        );
    }

    #[test]
    fn one_throttle_does_not_cover_a_second_route() {
        let scope = build_scope("/items/1", &["/items/2", "/items/3", "/orders/1"]);
        assert_eq!(classify_paths(&scope, ["/orders/2"]), [OTHER_ROUTE]);
    }

    #[test]
    fn id_on_another_route_is_not_covered_on_the_first() {
        let scope = build_scope("/items/1", &["/orders/2"]);
        assert_eq!(classify_paths(&scope, ["/items/2"]), [OTHER_RESOURCE]);
    }

    #[test]
    fn four_varied_probes_cover_the_account() {
        let scope =
            build_scope("/items/1", &["/orders/2", "PUT /items/3", "/items/4/parts", "/teams"]);
        assert_eq!(classify_paths(&scope, ["DELETE /users/5/keys/6"]), [Relation::Covered]);
    }

    #[test]
    fn probes_of_separate_throttles_do_not_cover_the_account() {
        let mut scope = build_scope("/items/1", &["/items/2", "/items/3"]);
        scope.record_throttle_end();
        for path in ["/orders/1", "/orders/2"] {
            scope.include_request(&parse_attributes(path), true);
        }
        assert_eq!(classify_paths(&scope, ["/users/1"]), [OTHER_ROUTE]);
    }

    #[test]
    fn success_excludes_requests_that_differ_in_the_same_way() {
        let mut scope = build_scope("/items/1", &[]);
        let attributes = scope.find_differences(&parse_attributes("/items/2"));
        scope.add_exclusion(Exclusion { attributes, is_certain: false });
        let paths = ["/items/3", "/orders/3", "/orders/1"];
        assert_eq!(
            classify_paths(&scope, paths),
            [Relation::Excluded, Relation::Excluded, OTHER_ROUTE]
        );
        scope.record_throttle_end();
        assert_eq!(classify_paths(&scope, ["/items/3"]), [OTHER_RESOURCE]);
    }
}
