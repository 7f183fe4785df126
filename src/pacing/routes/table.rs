//! An account's routes: matching a request to one, and generalising them as responses arrive.

use std::collections::BTreeSet;

use smallvec::SmallVec;

use super::path_pattern::PathPattern;
use super::pattern_index::PatternIndex;
use super::route::{QuotaEvidence, Route};
use crate::ids::{QuotaId, RouteId};
use crate::pacing::id_table::IdTable;
use crate::time::Timestamp;

/// Above this many routes, the least recently used is removed. A quota for each id needs a route
/// for each id, and every sync copies them all.
const MAX_ROUTE_COUNT: usize = 1024;

/// Once this many routes have the same quotas, dissimilar paths are merged too, so that paths
/// which never repeat do not fill the table.
const FORCED_MERGE_ROUTE_COUNT: usize = 16;

/// How many sibling routes with different quotas show that each id has its own quota.
const MIN_ID_SIBLING_COUNT: usize = 2;

/// The same where the siblings differ by a literal segment, which is weaker evidence.
const MIN_LITERAL_SIBLING_COUNT: usize = 3;

/// The route of a request, as far as it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouteMatch {
    /// The route whose limits the request is assumed to have.
    pub route_id: Option<RouteId>,
    pub kind: MatchKind,
}

/// How a request relates to the known routes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MatchKind {
    /// No route is known to match, so the most similar one, if any, is assumed.
    #[default]
    Similar,
    /// The request names a new member of a collection whose members each have their own quota.
    NewResource {
        /// A hash of the path up to the member's segment.
        digest: u32,
    },
    /// The route's pattern matches.
    Exact,
}

/// What has left a route table.
#[derive(Clone, Debug, Default)]
pub struct RouteRemovals {
    pub route_ids: Vec<RouteId>,
    /// The quotas that no route uses any more.
    pub quota_ids: Vec<QuotaId>,
}

/// The routes of one account.
#[derive(Clone, Debug, Default)]
pub struct RouteTable {
    routes: IdTable<RouteId, Route>,
    /// Changes whenever the limits that apply to a request may have changed.
    revision: u32,
    patterns: PatternIndex,
    /// Each quota with each route that uses it.
    quota_uses: BTreeSet<(QuotaId, RouteId)>,
    removals: RouteRemovals,
}

impl RouteTable {
    /// Restores a table from [`Self::get_routes`] and [`Self::get_revision`].
    pub fn from_routes(routes: IdTable<RouteId, Route>, revision: u32) -> Self {
        let mut table = Self { routes, revision, ..Self::default() };
        for (route_id, route) in table.routes.iter() {
            table.patterns.insert(&route.pattern, route_id);
            table.quota_uses.extend(route.list_quota_ids().map(|quota_id| (quota_id, route_id)));
        }
        table
    }

    pub fn get_routes(&self) -> &IdTable<RouteId, Route> {
        &self.routes
    }

    pub fn get(&self, route_id: Option<RouteId>) -> Option<&Route> {
        self.routes.get(route_id?)
    }

    /// Returns the route of `route_match`, unless that is only assumed.
    pub fn get_exact(&self, route_match: RouteMatch) -> Option<&Route> {
        self.get(route_match.route_id.filter(|_| route_match.kind == MatchKind::Exact))
    }

    /// The caller must not change the route's pattern or which quotas it uses, which are indexed.
    pub fn get_mut(&mut self, route_id: Option<RouteId>) -> Option<&mut Route> {
        self.routes.get_mut(route_id?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (RouteId, &Route)> + Clone {
        self.routes.iter()
    }

    pub fn len(&self) -> usize {
        self.routes.len()
    }

    pub fn get_revision(&self) -> u32 {
        self.revision
    }

    pub fn increment_revision(&mut self) {
        self.revision = self.revision.wrapping_add(1);
    }

    pub fn clear(&mut self) {
        self.remove_routes(|_, _| true);
        self.increment_revision();
    }

    /// Returns what has been removed since the last call.
    pub fn take_removals(&mut self) -> RouteRemovals {
        let mut removals = std::mem::take(&mut self.removals);
        removals.quota_ids.retain(|&quota_id| self.iter_routes_using(quota_id).next().is_none());
        removals
    }

    pub fn iter_routes_using(&self, quota_id: QuotaId) -> impl Iterator<Item = (RouteId, &Route)> {
        let uses = self.quota_uses.range((quota_id, RouteId(0))..=(quota_id, RouteId(u32::MAX)));
        uses.filter_map(|&(_, route_id)| Some((route_id, self.routes.get(route_id)?)))
    }

    /// Returns whether at least `min_count` routes use the quota.
    pub fn has_routes_using(&self, quota_id: QuotaId, min_count: usize) -> bool {
        self.iter_routes_using(quota_id).take(min_count).count() == min_count
    }

    /// Returns whether `path` differs from the route of `route_match` only by ids, and the routes
    /// of other methods have shown that the quota does not depend on them.
    pub fn is_quota_shared_by_ids(
        &self,
        quota_id: QuotaId,
        route_match: RouteMatch,
        path: &PathPattern,
    ) -> bool {
        let Some(matched) = self.get(route_match.route_id) else { return false };
        let Some(index) = matched.pattern.find_sibling_index(path) else { return false };
        let Some(matched_id) = matched.pattern.get_sibling_id(path, index) else { return false };
        let mut routes = self.iter_routes_using(quota_id).take(FORCED_MERGE_ROUTE_COUNT);
        matched.is_confirmed()
            && routes.any(|(_, route)| {
                route.is_confirmed()
                    && route.pattern.get_segments().first() != path.get_segments().first()
                    && route.pattern.get_sibling_id(path, index).is_some_and(|id| id != matched_id)
            })
    }

    pub fn match_path(&self, path: &PathPattern) -> RouteMatch {
        let matching = self.patterns.list_matches(path).into_iter();
        let matching = matching.filter_map(|route_id| Some((route_id, self.routes.get(route_id)?)));
        let best = matching.max_by_key(|&(route_id, route)| (rank_route(route, path), route_id));
        if let Some((route_id, route)) = best {
            let kind = if route.is_confirmed() { MatchKind::Exact } else { MatchKind::Similar };
            return RouteMatch { route_id: Some(route_id), kind };
        }
        let Some((route_id, route)) = self.find_most_similar(path) else {
            return RouteMatch::default();
        };
        match route.pattern.find_sibling_index(path) {
            Some(index) if self.has_quota_per_sibling(path, index) => {
                let digest = path.get_prefix_digest(index + 1);
                RouteMatch { route_id: None, kind: MatchKind::NewResource { digest } }
            }
            _ => RouteMatch { route_id: Some(route_id), kind: MatchKind::Similar },
        }
    }

    /// Records that a response to `path`, which had `route_match`, reported `quota_ids`. Returns
    /// the route that now matches `path`.
    pub fn record_response(
        &mut self,
        now: Timestamp,
        path: &PathPattern,
        route_match: RouteMatch,
        quota_ids: &[QuotaId],
        evidence: QuotaEvidence,
    ) -> RouteId {
        let route =
            self.get_mut(route_match.route_id).filter(|route| route.pattern.matches_path(path));
        let route_id = match (route_match.route_id, route) {
            (Some(route_id), Some(route)) if route.accepts_response(path, quota_ids) => route_id,
            (_, contradicted_route) => {
                if let Some(route) = contradicted_route
                    && !quota_ids.is_empty()
                {
                    route.record_contradiction();
                }
                self.increment_revision();
                let widened_id = match evidence {
                    QuotaEvidence::Conclusive => self.generalize_route(path, quota_ids),
                    QuotaEvidence::PathOnly | QuotaEvidence::Ambiguous => None,
                };
                widened_id.unwrap_or_else(|| self.add_route(now, path))
            }
        };
        if evidence != QuotaEvidence::Conclusive {
            self.record_ambiguous_sharing(route_id, quota_ids);
        }
        let Some(route) = self.routes.get_mut(route_id) else { return route_id };
        let previous_ids: SmallVec<_, 2> = route.list_quota_ids().collect();
        if route.record_response(now, quota_ids, evidence) {
            let current_ids: SmallVec<_, 2> = route.list_quota_ids().collect();
            self.remove_quota_uses(route_id, previous_ids);
            self.quota_uses.extend(current_ids.into_iter().map(|quota_id| (quota_id, route_id)));
            self.increment_revision();
        }
        route_id
    }

    /// Returns the most similar route of the same model, and of equal ones the newest.
    fn find_most_similar(&self, path: &PathPattern) -> Option<(RouteId, &Route)> {
        let max_score = path.compute_max_similarity(self.patterns.find_first_new_index(path));
        let mut best = None;
        for (route_id, route) in self.routes.iter().rev() {
            let rank = rank_route(route, path);
            if route.pattern.get_model_hash() == path.get_model_hash()
                && best.is_none_or(|(best_rank, _)| rank > best_rank)
            {
                best = Some((rank, (route_id, route)));
                // Among many ids that each have a route, this ends the search at the first.
                if rank == (max_score, true) {
                    break;
                }
            }
        }
        best.map(|(_, route)| route)
    }

    /// Makes the routes provisional that will share one of `quota_ids` with `route_id` from now on.
    fn record_ambiguous_sharing(&mut self, route_id: RouteId, quota_ids: &[QuotaId]) {
        for &quota_id in quota_ids {
            if self.routes.get(route_id).is_some_and(|route| !route.uses_quota(quota_id)) {
                let sharing_ids = self.iter_routes_using(quota_id).map(|(id, _)| id);
                for id in Vec::from_iter(sharing_ids.chain([route_id])) {
                    self.routes.get_mut(id).into_iter().for_each(Route::record_ambiguous_sharing);
                }
            }
        }
    }

    /// Returns whether the paths that differ from `path` at `index` each have their own quota.
    fn has_quota_per_sibling(&self, path: &PathPattern, index: usize) -> bool {
        let is_id = path.get_segments()[index].is_id();
        let min_count = if is_id { MIN_ID_SIBLING_COUNT } else { MIN_LITERAL_SIBLING_COUNT };
        let mut distinct_siblings = SmallVec::<&Route, MIN_LITERAL_SIBLING_COUNT>::new();
        for (_, route) in self.iter() {
            if route.bindings.is_empty() || route.pattern.find_sibling_index(path) != Some(index) {
                continue;
            }
            let mut known_bindings = distinct_siblings.iter().flat_map(|sibling| &sibling.bindings);
            if !known_bindings.any(|binding| route.uses_quota(binding.quota_id)) {
                distinct_siblings.push(route);
            }
            if distinct_siblings.len() == min_count {
                return true;
            }
        }
        false
    }

    /// Widens the most similar route that has `quota_ids`, so that it also matches `path`.
    fn generalize_route(&mut self, path: &PathPattern, quota_ids: &[QuotaId]) -> Option<RouteId> {
        let mut equivalent_routes: Vec<_> = match quota_ids.first() {
            Some(&quota_id) => self.iter_routes_using(quota_id).collect(),
            None => self.iter().collect(),
        };
        equivalent_routes.retain(|(_, route)| route.has_quota_set(quota_ids));
        let equivalent_count = equivalent_routes.len();
        let (route_id, pattern) = equivalent_routes
            .into_iter()
            .filter(|(_, route)| {
                equivalent_count >= FORCED_MERGE_ROUTE_COUNT || route.pattern.is_similar_to(path)
            })
            .filter_map(|(route_id, route)| Some((route_id, route.pattern.merge_with(path)?)))
            .max_by_key(|(_, pattern)| pattern.score_similarity(path))?;

        let duplicate = self.iter().find(|&(id, route)| id != route_id && route.pattern == pattern);
        if let Some((duplicate_id, _)) = duplicate {
            self.remove_route(route_id);
            self.routes.get_mut(duplicate_id)?.mark_quota_variable();
            return Some(duplicate_id);
        }
        // Among many ids that each have a quota, two with consistent counts are a coincidence.
        let covered_routes = self.iter().filter(|(_, route)| pattern.matches_path(&route.pattern));
        let conflict_count =
            covered_routes.filter(|(_, route)| !route.has_quota_set(quota_ids)).count();
        if conflict_count > equivalent_count {
            return None;
        }
        self.remove_routes(|id, route| {
            id != route_id && route.has_quota_set(quota_ids) && pattern.matches_path(&route.pattern)
        });
        let route = self.routes.get_mut(route_id)?;
        self.patterns.remove(&route.pattern, route_id);
        self.patterns.insert(&pattern, route_id);
        route.pattern = pattern;
        Some(route_id)
    }

    fn add_route(&mut self, now: Timestamp, path: &PathPattern) -> RouteId {
        if self.len() >= MAX_ROUTE_COUNT
            && let Some((oldest_id, _)) =
                self.iter().min_by_key(|(_, route)| route.last_response_at)
        {
            self.remove_route(oldest_id);
        }
        let route_id = self.routes.insert(Route::new(now, path.clone()));
        self.patterns.insert(path, route_id);
        route_id
    }

    fn remove_routes(&mut self, should_remove: impl Fn(RouteId, &Route) -> bool) {
        let selected = self.iter().filter(|&(route_id, route)| should_remove(route_id, route));
        for route_id in Vec::from_iter(selected.map(|(route_id, _)| route_id)) {
            self.remove_route(route_id);
        }
    }

    fn remove_route(&mut self, route_id: RouteId) {
        let Some(route) = self.routes.remove(route_id) else { return };
        self.patterns.remove(&route.pattern, route_id);
        self.remove_quota_uses(route_id, route.list_quota_ids());
        self.removals.route_ids.push(route_id);
    }

    fn remove_quota_uses(
        &mut self,
        route_id: RouteId,
        quota_ids: impl IntoIterator<Item = QuotaId>,
    ) {
        for quota_id in quota_ids {
            self.quota_uses.remove(&(quota_id, route_id));
            self.removals.quota_ids.push(quota_id);
        }
    }
}

/// Of two equally similar routes, the one with a quota is the safer assumption.
fn rank_route(route: &Route, path: &PathPattern) -> (u32, bool) {
    (route.pattern.score_similarity(path), !route.bindings.is_empty())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn build_table(responses: &[(&str, u32)]) -> RouteTable {
        let mut table = RouteTable::default();
        for &(path, quota_id) in responses {
            let path = PathPattern::parse(path);
            table.record_response(
                Timestamp::new(0.0),
                &path,
                table.match_path(&path),
                &[QuotaId(quota_id)],
                QuotaEvidence::Conclusive,
            );
        }
        table
    }

    fn get_match_kind(table: &RouteTable, path: &str) -> MatchKind {
        table.match_path(&PathPattern::parse(path)).kind
    }

    #[test]
    fn ids_on_one_quota_become_one_route() {
        let table = build_table(&[("/items/1", 1), ("/items/2", 1)]);
        assert_eq!(table.len(), 1);
        assert_eq!(get_match_kind(&table, "/items/3"), MatchKind::Exact);
        assert_eq!(get_match_kind(&table, "/orders/3"), MatchKind::Similar);
    }

    #[test]
    fn another_method_shows_that_ids_share_a_quota() {
        let path = PathPattern::parse("POST /items/3");
        for (other_response, expected) in [
            (("PUT /items/2", 1), true),
            (("PUT /items/1", 1), false),
            (("PUT /items/2", 2), false),
            (("PUT /orders/2", 1), false),
        ] {
            let table = build_table(&[other_response, ("POST /items/1", 1)]);
            let actual = table.is_quota_shared_by_ids(QuotaId(1), table.match_path(&path), &path);
            assert_eq!(actual, expected, "{other_response:?}");
        }
    }

    #[test]
    fn ambiguous_response_neither_widens_nor_confirms_a_route() {
        let (mut table, path) = (build_table(&[("/items/1", 1)]), PathPattern::parse("/items/2"));
        table.record_response(
            Timestamp::new(0.0),
            &path,
            table.match_path(&path),
            &[QuotaId(1)],
            QuotaEvidence::Ambiguous,
        );
        let kinds = ["/items/1", "/items/2", "/items/3"].map(|path| get_match_kind(&table, path));
        assert_eq!(kinds, [MatchKind::Similar; 3]);
    }

    #[test]
    fn new_id_does_not_inherit_a_per_id_quota() {
        let table = build_table(&[("/channels/1/messages/5", 1), ("/channels/2/messages/6", 2)]);
        let [first, second] = ["/channels/3/messages/7", "/channels/3/messages/8"]
            .map(|path| get_match_kind(&table, path));
        assert!(matches!(first, MatchKind::NewResource { .. }));
        assert_eq!(first, second);
        assert_eq!(get_match_kind(&table, "/channels/1/messages/9"), MatchKind::Similar);
    }

    #[test]
    fn one_coincidence_does_not_merge_per_id_routes() {
        let table =
            build_table(&[("/shops/1", 1), ("/shops/2", 2), ("/shops/3", 3), ("/shops/4", 1)]);
        assert!(matches!(get_match_kind(&table, "/shops/5"), MatchKind::NewResource { .. }));
    }

    proptest! {
        #![proptest_config(crate::test_support::create_seeded_config())]

        #[test]
        fn indexes_agree_with_a_scan_of_the_routes(
            responses in prop::collection::vec(("(PUT )?(/[ab1-3]){0,3}", 0..12_u32, any::<bool>()), 0..60),
        ) {
            let (mut table, mut known_ids) = (RouteTable::default(), BTreeSet::new());
            for (path, quota_id, is_ambiguous) in responses {
                let path = PathPattern::parse(&path);
                let matching = table.iter().filter(|(_, route)| route.pattern.matches_path(&path));
                let mut matched_ids = table.patterns.list_matches(&path);
                matched_ids.sort();
                prop_assert!(matching.map(|(id, _)| id).eq(matched_ids));
                let most_similar = table.iter().max_by_key(|(_, route)| rank_route(route, &path));
                prop_assert_eq!(
                    table.find_most_similar(&path).map(|(id, _)| id),
                    most_similar.map(|(id, _)| id)
                );

                let quota_ids = Vec::from_iter((quota_id > 0).then_some(QuotaId(quota_id)));
                let evidence =
                    if is_ambiguous { QuotaEvidence::Ambiguous } else { QuotaEvidence::Conclusive };
                let route_match = table.match_path(&path);
                table.record_response(Timestamp::new(0.0), &path, route_match, &quota_ids, evidence);
                known_ids.extend(quota_ids);
                table.take_removals().quota_ids.iter().for_each(|id| _ = known_ids.remove(id));
                let uses = RouteTable::from_routes(table.routes.clone(), 0).quota_uses;
                prop_assert_eq!(&known_ids, &uses.iter().map(|&(id, _)| id).collect());
                prop_assert_eq!(&table.quota_uses, &uses);
            }
        }
    }
}
