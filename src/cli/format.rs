//! Formats counts, durations and tables for a terminal.

use comfy_table::{Table, presets};

use crate::http_syntax::values::escape_unprintable;

/// Formats a count and its noun: `1 rule`, `2 rules`.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats a duration: `250ms`, `2.5s`, `3m 20s`, `1h 05m`.
pub fn format_duration(seconds: f64) -> String {
    // Each bound is where the value would round up to the next unit.
    match (seconds, seconds.round() as u64) {
        (..0.9995, _) => format!("{:.0}ms", seconds * 1000.0),
        (..59.95, _) => format!("{}s", (seconds * 10.0).round() / 10.0),
        (_, whole @ ..3600) => format!("{}m {:02}s", whole / 60, whole % 60),
        (_, whole) => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// Aligns `rows`, with `-` for an empty cell. Control characters in a cell are escaped.
pub fn format_table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [Option<String>; N]>,
) -> String {
    let format_cell = |text: Option<String>| -> String {
        escape_unprintable(text.as_deref().filter(|text| !text.is_empty()).unwrap_or("-")).collect()
    };
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(heading)
        .add_rows(rows.map(|row| row.map(format_cell)));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_rounded_before_its_unit_is_chosen() {
        let texts = [0.25, 0.9999, 2.54, 59.99, 119.96, 3599.7].map(format_duration);
        assert_eq!(texts, ["250ms", "1s", "2.5s", "1m 00s", "2m 00s", "1h 00m"]);
    }
}
