//! The bound on queued requests, in total and for each client group.

use compact_str::CompactString;
use foldhash::HashMap;

/// Counts the queued requests.
#[derive(Default)]
pub struct QueueCapacity {
    pub capacity: usize,
    used_count: usize,
    group_counts: HashMap<CompactString, usize>,
}

impl QueueCapacity {
    pub fn get_used_count(&self) -> usize {
        self.used_count
    }

    /// Takes a slot, unless the client group already has half of what the others leave.
    pub fn try_acquire_slot(&mut self, group_name: &str) -> bool {
        let group_count = self.group_counts.get(group_name).copied().unwrap_or(0);
        let has_free_slot =
            2 * group_count < self.capacity.saturating_sub(self.used_count - group_count);
        if has_free_slot {
            self.used_count += 1;
            self.group_counts.insert(group_name.into(), group_count + 1);
        }
        has_free_slot
    }

    pub fn release_slot(&mut self, group_name: &str) {
        let Some(group_count) = self.group_counts.get_mut(group_name) else { return };
        self.used_count -= 1;
        *group_count -= 1;
        if *group_count == 0 {
            self.group_counts.remove(group_name);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_gets_half_of_what_the_others_leave() {
        let mut queue = QueueCapacity { capacity: 8, ..QueueCapacity::default() };
        let mut acquire_slots =
            |group_name| (0..9).filter(|_| queue.try_acquire_slot(group_name)).count();
        assert_eq!(["a", "b", "c", "d", "e"].map(&mut acquire_slots), [4, 2, 1, 1, 0]);
        queue.release_slot("d");
        assert!(queue.try_acquire_slot("e"));
        assert_eq!(queue.get_used_count(), 8);
    }
}
