//! The serialised form of the pacing core's state, and the import of store format 1.
//!
//! The files `account`, `inferred`, `primitives`, `reported`, `shares` and `special` list every
//! stored field, and so are the schema of the store format. A new field must be optional, as
//! `define_records` describes. Any other change needs a new format number.

mod account;
mod format_1;
mod inferred;
mod migration;
mod primitives;
mod record;
mod reported;
mod send_logs;
mod shares;
mod special;

pub use format_1::{Format1Entry, compute_format_1_id};
pub use migration::{ImportContext, import_entry};
pub use record::Stored;
pub(crate) use record::define_records;
pub use send_logs::{insert_sends, list_sends};
