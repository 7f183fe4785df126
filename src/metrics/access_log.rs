//! The access log: one JSON object for each request, which a thread appends to a file.

use std::fs::File;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use prometheus_client::metrics::counter::Counter;
use serde::Serialize;

use super::labels::get_outcome_labels;
use super::summary::RequestSummary;
use crate::lossy_queue::LossyQueue;

/// About 30,000 lines, which covers a stall of the disk for a second at the highest request rates.
const MAX_QUEUED_BYTES: usize = 8 << 20;
/// More than the length of a typical line, in bytes, so that its buffer does not grow.
const LINE_CAPACITY: usize = 512;
/// The pause after each write, so that a busy proxy does not wake the writer for every line.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);
/// How long an exit waits for the file to accept the queued lines.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Writes the access log without ever blocking a request. Dropping it flushes it.
pub struct AccessLog(Arc<SharedState>);

struct SharedState {
    path: PathBuf,
    file: ArcSwap<File>,
    queue: LossyQueue,
    dropped_lines: Counter,
}

/// One line. The field names are a public interface, and no field may hold a part of the target.
#[derive(Serialize)]
struct Record<'a> {
    #[serde(serialize_with = "serialize_time")]
    time: jiff::Timestamp,
    client: &'a str,
    job: Option<&'a str>,
    address: IpAddr,
    method: &'a str,
    origin: &'a str,
    status: Option<u16>,
    outcome: &'static str,
    reason: Option<&'static str>,
    attempts: u32,
    throttled: u32,
    queue_s: f64,
    duration_s: Option<f64>,
    cache: &'static str,
    quota_saved: bool,
}

impl AccessLog {
    /// Opens or creates the file at `path`, and starts its writer.
    pub fn open(path: &Path) -> Result<Self> {
        let state = Arc::new(SharedState {
            path: path.into(),
            file: ArcSwap::from_pointee(open_file(path)?),
            queue: LossyQueue::new(MAX_QUEUED_BYTES),
            dropped_lines: Counter::default(),
        });
        let writer_state = state.clone();
        (thread::Builder::new().name("access-log".into()))
            .spawn(move || writer_state.run_writer())
            .context("cannot start the thread that writes the access log")?;
        Ok(Self(state))
    }

    /// Opens the path again, since log rotation may have renamed the file.
    pub fn reopen_file(&self) -> Result<()> {
        // A pipe is not rotated, and opening one that has no reader would block.
        if self.0.file.load().metadata().is_ok_and(|metadata| metadata.is_file()) {
            self.0.file.store(Arc::new(open_file(&self.0.path)?));
        }
        Ok(())
    }

    /// Waits, for at most `FLUSH_TIMEOUT`, until the queued lines are written.
    pub fn flush_lines(&self) {
        if !self.0.queue.wait_until_empty(FLUSH_TIMEOUT) {
            let path = self.0.path.display();
            tracing::warn!(%path, "the access log {path} is blocked, so its last lines are lost");
        }
    }

    /// Returns how many lines have been lost, because the file was blocked or a write failed.
    pub fn get_dropped_count(&self) -> u64 {
        self.0.dropped_lines.get()
    }

    pub(super) fn record_summary(&self, summary: &RequestSummary<'_>) {
        let (outcome, reason) = get_outcome_labels(summary.outcome);
        let record = Record {
            time: jiff::Timestamp::now(),
            client: summary.client.get_group_name(),
            job: summary.client.get_job_name(),
            address: summary.source_address,
            method: summary.method.as_str(),
            origin: summary.origin,
            status: summary.status,
            outcome,
            reason,
            attempts: summary.attempt_count,
            throttled: summary.throttled_count,
            queue_s: round_seconds(summary.queue_time),
            duration_s: summary.duration.map(round_seconds),
            cache: summary.cache.as_str(),
            quota_saved: summary.cache.has_saved_quota(),
        };
        let mut line = Vec::with_capacity(LINE_CAPACITY);
        serde_json::to_writer(&mut line, &record).expect("a record has only string keys");
        line.push(b'\n');
        if !self.0.queue.push_text(&line) {
            self.0.dropped_lines.inc();
        }
    }
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        self.flush_lines();
    }
}

impl SharedState {
    fn run_writer(&self) -> ! {
        let path = self.path.display();
        let (mut appender, mut is_failing) = (LineAppender::default(), false);
        self.queue.run_writer(|text, overflow_count| {
            let result = appender.append_lines(&**self.file.load(), text);
            let cause = match &result {
                Ok(()) => (overflow_count > 0).then(|| "the file accepts them too slowly".into()),
                Err(LostLines { line_count, cause }) => {
                    self.dropped_lines.inc_by(*line_count);
                    Some(cause.to_string())
                }
            };
            let was_failing = std::mem::replace(&mut is_failing, cause.is_some());
            if let (false, Some(cause)) = (was_failing, cause) {
                tracing::warn!(%path, cause, "dropping lines of the access log {path}: {cause}");
            } else if was_failing && !is_failing {
                let dropped_count = self.dropped_lines.get();
                tracing::info!(
                    %path,
                    dropped_count,
                    "writing the access log {path} again; lines dropped so far: {dropped_count}"
                );
            }
            thread::sleep(BATCH_INTERVAL);
        })
    }
}

/// Writes lines so that one that a failed write has truncated does not corrupt the next.
#[derive(Default)]
struct LineAppender {
    is_inside_line: bool,
}

struct LostLines {
    line_count: u64,
    cause: io::Error,
}

impl LineAppender {
    fn append_lines(&mut self, mut file: impl Write, text: &[u8]) -> Result<(), LostLines> {
        let mut unwritten = text;
        let mut write_text = || {
            if self.is_inside_line {
                file.write_all(b"\n")?;
                self.is_inside_line = false;
            }
            while !unwritten.is_empty() {
                let written;
                (written, unwritten) = match file.write(unwritten) {
                    Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Ok(length) => unwritten.split_at(length),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Err(error) => return Err(error),
                };
                self.is_inside_line = !written.ends_with(b"\n");
            }
            Ok(())
        };
        write_text().map_err(|cause| LostLines {
            line_count: memchr::memchr_iter(b'\n', unwritten).count() as u64,
            cause,
        })
    }
}

/// In append mode, so that the file can be truncated, and several processes can share it.
fn open_file(path: &Path) -> Result<File> {
    File::options().append(true).create(true).open(path).map_err(|error| {
        anyhow::anyhow!(
            "cannot open the access log {}: {error}; name a file in a directory that exists and is \
             writable, with --access-log or `access_log`",
            path.display()
        )
    })
}

/// With a fixed number of digits, so that times sort as text.
fn serialize_time<S: serde::Serializer>(
    time: &jiff::Timestamp,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.3}"))
}

fn round_seconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e6
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_a_full_disk_truncates_does_not_corrupt_the_next() {
        let (mut appender, mut disk) = (LineAppender::default(), [0; 6]);
        let lost = appender.append_lines(&mut disk[..], b"one\ntwo\nthree\n").err().unwrap();
        assert_eq!((&disk, lost.line_count), (b"one\ntw", 2));
        let lost = appender.append_lines(&mut disk[..0], b"four\n").err().unwrap();
        assert_eq!(lost.line_count, 1);

        let mut appended = Vec::new();
        for line in [b"five\n", b"nine\n"] {
            assert!(appender.append_lines(&mut appended, line).is_ok());
        }
        assert_eq!(appended, b"\nfive\nnine\n");
    }
}
