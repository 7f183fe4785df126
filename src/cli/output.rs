//! Writes to stdout and stderr.
//!
//! Text for stderr goes through a bounded queue to a writer thread, so that a full pipe or a
//! stopped terminal never blocks a request. Text that does not fit is dropped and counted.

use std::io::{self, Write};
use std::sync::Once;
use std::time::Duration;

use crate::lossy_queue::LossyQueue;

/// About ten thousand log lines.
const MAX_QUEUED_BYTES: usize = 1 << 20;
/// How long an exit waits for stderr to accept the queued text.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static STDERR_QUEUE: LossyQueue = LossyQueue::new(MAX_QUEUED_BYTES);

/// Writes `text` to stdout. A reader that closes the pipe early, as `head` does, is not an error.
pub fn write_stdout(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            anyhow::bail!("cannot write to stdout: {error}")
        }
        _ => Ok(()),
    }
}

/// Queues `text` for stderr, and never blocks.
pub fn write_stderr(text: impl AsRef<[u8]>) {
    static START_WRITER: Once = Once::new();
    START_WRITER.call_once(|| {
        let thread = std::thread::Builder::new().name("stderr".into());
        thread.spawn(|| STDERR_QUEUE.run_writer(write_batch)).ok();
    });
    STDERR_QUEUE.push_text(text.as_ref());
}

fn write_batch(text: &[u8], dropped_count: u64) {
    if dropped_count > 0 {
        tracing::warn!(dropped_count, "dropped {dropped_count} log lines: stderr is blocked");
    }
    // One write for each line keeps lines whole in a pipe that has other writers.
    for line in text.split_inclusive(|byte| *byte == b'\n') {
        io::stderr().write_all(line).ok();
    }
}

/// Waits, for at most `FLUSH_TIMEOUT`, until the queued text is written. Call it before exiting.
pub fn flush_stderr() {
    STDERR_QUEUE.wait_until_empty(FLUSH_TIMEOUT);
}

/// Writes the error that ends the process, and flushes stderr.
pub fn report_error(error: &anyhow::Error) {
    write_stderr(format!("paceline: {error:#}\n"));
    flush_stderr();
}

/// Adapts `write_stderr` for the log formatter, which writes one whole line in each call.
pub struct StderrWriter;

impl Write for StderrWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write_stderr(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
