//! A bounded cache for the result of parsing a text that many requests repeat.

use std::sync::OnceLock;

use quick_cache::sync::Cache;

/// The number of results that are kept. A program sends the same few texts repeatedly.
const CAPACITY: usize = 1024;

/// Results by a keyed hash of their text, so that the cache holds no secret.
pub struct ParseCache<T>(OnceLock<Cache<u64, T>>);

impl<T: Copy> ParseCache<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// Returns the result for `text_hash`. No lock is held during `parse`, which may use the cache.
    pub fn get_or_parse(&self, text_hash: u64, parse: impl FnOnce() -> T) -> T {
        let cache = self.0.get_or_init(|| Cache::new(CAPACITY));
        cache.get(&text_hash).unwrap_or_else(|| {
            let result = parse();
            cache.insert(text_hash, result);
            result
        })
    }
}
