//! Which requests use which reported quotas, learned from the quotas in their responses.

pub(crate) mod path_pattern;
mod pattern_index;
pub(crate) mod route;
pub(crate) mod table;

pub use path_pattern::{MAX_SEGMENT_COUNT, PathPattern, Segment};
pub use route::{QuotaBinding, QuotaEvidence, Route};
pub use table::{MatchKind, RouteMatch, RouteTable};
