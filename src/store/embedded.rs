//! The embedded store: one file for each entry, in a private directory.
//!
//! Entries are spread over 256 *buckets*. Each is a directory with a lock file and a bounded number
//! of entries, so nothing ever scans the whole store. The operating system releases the lock of a
//! killed process. An entry is replaced by a rename, so a reader never sees half of one.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::clock::read_system_time;
use super::entry::{Commit, EntryName, FORMAT, Heartbeat};
use super::error::StoreError;

/// How long a file operation may take, which bounds the delay from a hung network file system.
const IO_TIMEOUT: Duration = Duration::from_secs(2);

/// With 256 buckets, the store holds at most 32,768 accounts.
pub const MAX_BUCKET_ENTRY_COUNT: usize = 128;

/// A full bucket evicts this many entries at once, so that few new entries have to read its expiries.
const EVICTION_BATCH_COUNT: usize = 16;

/// A larger file is damaged. An entry takes about 100 bytes for each request in flight.
const MAX_ENTRY_BYTES: u64 = 16 << 20;

const LOCK_FILE: &str = "lock";
const STAGING_FILE: &str = "staging";

/// The store of one state directory.
pub struct EmbeddedStore {
    directory: PathBuf,
}

/// An entry whose bucket is locked until this is dropped.
pub struct EmbeddedLock {
    path: PathBuf,
    /// Whether the entry would add to the bucket's size.
    is_new_account: bool,
    _lock_file: File,
}

impl EmbeddedStore {
    pub fn new(state_directory: &Path) -> Self {
        Self { directory: state_directory.join(format!("store-{FORMAT}")) }
    }

    pub fn get_directory(&self) -> &Path {
        &self.directory
    }

    /// Creates the directory if necessary, and makes it private.
    pub async fn connect(&self) -> Result<(), StoreError> {
        let directory = self.directory.clone();
        run_blocking(move || {
            // The state directory has the default mode, since other users may read `ca.pem`.
            fs::create_dir_all(&directory)?;
            #[cfg(unix)]
            fs::set_permissions(&directory, std::os::unix::fs::PermissionsExt::from_mode(0o700))?;
            Ok(())
        })
        .await
    }

    /// There is no member set: an instance that cannot use the files continues from memory.
    pub async fn send_heartbeat(&self) -> Result<Heartbeat, StoreError> {
        let path = self.get_path(EntryName::Metadata);
        let metadata = run_blocking(move || read_entry(&path)).await?;
        let store_time = read_system_time().get();
        Ok(Heartbeat { store_time, instance_count: 1, is_new_member: false, metadata })
    }

    /// Locks and reads an entry. Returns `None` if its bucket is locked.
    pub async fn try_lock_entry(
        &self,
        name: EntryName,
    ) -> Result<Option<(EmbeddedLock, Vec<u8>)>, StoreError> {
        let path = self.get_path(name);
        run_blocking(move || {
            let lock_file = open_lock_file(&path.with_file_name(LOCK_FILE))?;
            match lock_file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error),
            }
            let content = read_entry(&path)?;
            let is_new_account = content.is_empty() && matches!(name, EntryName::Account(_));
            Ok(Some((EmbeddedLock { path, is_new_account, _lock_file: lock_file }, content)))
        })
        .await
    }

    fn get_path(&self, name: EntryName) -> PathBuf {
        self.directory.join(match name {
            EntryName::Metadata => "hash.key".into(),
            EntryName::WriteTest(_) => "write-test".into(),
            EntryName::Account(hash) => format!("{:02x}/{hash:016x}", hash >> 56),
        })
    }
}

impl EmbeddedLock {
    /// Replaces the entry and unlocks it. There is no `fsync`: the page cache survives the process,
    /// and an entry that a power failure damages is detected and replaced.
    pub async fn commit(self, content: Vec<u8>, ttl: Duration) -> Result<Commit, StoreError> {
        run_blocking(move || self.write_entry(&content, ttl)).await?;
        Ok(Commit::Written)
    }

    fn write_entry(self, content: &[u8], ttl: Duration) -> io::Result<()> {
        if self.is_new_account {
            evict_entries(&self.path.with_file_name(""))?;
        }
        let staging_path = self.path.with_file_name(STAGING_FILE);
        let mut file = create_private_options().truncate(true).open(&staging_path)?;
        file.write_all(content)?;
        // The modification time holds the expiry, so that eviction opens no file.
        file.set_modified(SystemTime::now() + ttl)?;
        drop(file);
        fs::rename(staging_path, &self.path)
    }
}

async fn run_blocking<T: Send + 'static>(
    operation: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, StoreError> {
    let result = tokio::time::timeout(IO_TIMEOUT, tokio::task::spawn_blocking(operation)).await;
    Ok(result.map_err(|_| StoreError::Timeout(IO_TIMEOUT))?.map_err(io::Error::from)??)
}

fn create_private_options() -> OpenOptions {
    let mut options = File::options();
    options.write(true).create(true);
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options
}

/// Creates the bucket if necessary.
fn open_lock_file(path: &Path) -> io::Result<File> {
    match create_private_options().open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let mut builder = DirBuilder::new();
            #[cfg(unix)]
            std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
            builder.recursive(true).create(path.with_file_name(""))?;
            create_private_options().open(path)
        }
        result => result,
    }
}

/// Returns no bytes if the entry does not exist.
fn read_entry(path: &Path) -> io::Result<Vec<u8>> {
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        result => result?,
    };
    let length = file.metadata()?.len().min(MAX_ENTRY_BYTES);
    // The spare capacity is for the entry's next version, which reuses the buffer.
    let mut content = Vec::with_capacity(2 * length as usize);
    file.take(length).read_to_end(&mut content)?;
    Ok(content)
}

/// Makes room in `bucket` for a new entry: deletes expired entries, and then those that expire first.
/// An entry that enforces a long limit expires late, so many new accounts do not evict it.
fn evict_entries(bucket: &Path) -> io::Result<()> {
    let mut files = Vec::new();
    for file in fs::read_dir(bucket)? {
        let file = file?;
        if file.file_name() != LOCK_FILE && file.file_type()?.is_file() {
            files.push(file);
        }
    }
    let is_full = files.len() >= MAX_BUCKET_ENTRY_COUNT;
    // Each expiry takes a system call, so they are read only when the bucket has doubled.
    if !is_full && !files.len().is_power_of_two() {
        return Ok(());
    }
    let entries = files.iter().map(|file| Ok((file.metadata()?.modified()?, file.path())));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    entries.sort_unstable();
    let now = SystemTime::now();
    let expired_count = entries.partition_point(|(expires_at, _)| *expires_at < now);
    let excess_count = entries.len().saturating_sub(MAX_BUCKET_ENTRY_COUNT - EVICTION_BATCH_COUNT);
    entries.truncate(expired_count.max(excess_count));
    entries.into_iter().try_for_each(|(_, path)| fs::remove_file(path))
}
