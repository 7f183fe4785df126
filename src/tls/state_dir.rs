//! The CA on disk.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use rcgen::KeyPair;
use tempfile::NamedTempFile;

use super::authority::CertificateAuthority;
use super::pem::{read_certificates, read_key};

/// The CA's certificate in the state directory, which anyone may read.
pub const CERTIFICATE_FILE: &str = "ca.pem";
/// The CA's key in the state directory, which only its owner may read.
pub const KEY_FILE: &str = "ca.key";
const LOCK_FILE: &str = "ca.lock";

/// Loads the CA in `directory`, or creates one if neither of its files exists.
pub fn open_authority(directory: &Path) -> Result<CertificateAuthority> {
    // Reading needs no lock, so a directory that is mounted read-only works.
    if let Ok(authority) = load_authority(directory) {
        return Ok(authority);
    }
    // Another process may be writing the files.
    let lock = lock_directory(directory);
    if [CERTIFICATE_FILE, KEY_FILE]
        .iter()
        .any(|name| directory.join(name).symlink_metadata().is_ok())
    {
        return load_authority(directory).map_err(|cause| {
            anyhow::anyhow!(
                "cannot use the CA in {}: {cause:#}; restore its files, or make a new one with \
                 `paceline ca --replace`",
                directory.display()
            )
        });
    }
    create_authority(directory, lock)
}

/// Creates a CA in `directory`, replacing any existing one.
pub fn replace_authority(directory: &Path) -> Result<CertificateAuthority> {
    create_authority(directory, lock_directory(directory))
}

fn load_authority(directory: &Path) -> Result<CertificateAuthority> {
    let certificate = read_certificates(&directory.join(CERTIFICATE_FILE))?.swap_remove(0);
    let key =
        KeyPair::try_from(&read_key(&directory.join(KEY_FILE))?).context("the key is malformed")?;
    CertificateAuthority::from_parts(certificate, key)
}

fn lock_directory(directory: &Path) -> Result<File> {
    fs::create_dir_all(directory)?;
    let file =
        File::options().create(true).write(true).truncate(false).open(directory.join(LOCK_FILE))?;
    file.lock()?;
    Ok(file)
}

fn create_authority(directory: &Path, lock: Result<File>) -> Result<CertificateAuthority> {
    let authority = CertificateAuthority::generate_ephemeral()?;
    lock.and_then(|_lock| save_authority(&authority, directory)).map_err(|cause| {
        anyhow::anyhow!(
            "cannot write a CA to {}: {cause}; choose a writable directory with --state-dir",
            directory.display()
        )
    })?;
    Ok(authority)
}

/// Writes both files before renaming either, so that a full disk leaves the old CA intact.
fn save_authority(authority: &CertificateAuthority, directory: &Path) -> Result<()> {
    let key = write_temporary_file(directory, &authority.get_key().serialize_pem())?;
    let certificate = write_temporary_file(directory, &authority.to_pem())?;
    #[cfg(unix)]
    certificate.as_file().set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    key.persist(directory.join(KEY_FILE))?;
    certificate.persist(directory.join(CERTIFICATE_FILE))?;
    Ok(())
}

/// Writes `text` to a temporary file, which has mode 0600 from the start.
fn write_temporary_file(directory: &Path, text: &str) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_data()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::tls::authority::DAY;

    #[test]
    fn concurrent_starts_get_the_same_ca() {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path().join("made/on/demand");
        let pins = std::thread::scope(|scope| {
            let threads =
                [(); 8].map(|()| scope.spawn(|| open_authority(&directory).unwrap().compute_pin()));
            threads.map(|thread| thread.join().unwrap())
        });
        let stored = open_authority(&directory).unwrap().compute_pin();
        assert!(pins.iter().all(|pin| *pin == stored));
    }

    #[cfg(unix)]
    #[test]
    fn only_the_owner_may_read_the_key() {
        use std::os::unix::fs::MetadataExt;
        let directory = tempfile::tempdir().unwrap();
        open_authority(directory.path()).unwrap();
        let mode = |file| directory.path().join(file).metadata().unwrap().mode() & 0o777;
        assert_eq!((mode(KEY_FILE), mode(CERTIFICATE_FILE)), (0o600, 0o644));
    }

    #[test]
    fn invalid_ca_is_reported_and_kept_until_it_is_replaced() {
        type Corruption = fn(&Path);
        let cases: [(Corruption, &str); 5] = [
            (|directory| fs::remove_file(directory.join(KEY_FILE)).unwrap(), KEY_FILE),
            (
                |directory| fs::remove_file(directory.join(CERTIFICATE_FILE)).unwrap(),
                CERTIFICATE_FILE,
            ),
            (
                |directory| fs::write(directory.join(KEY_FILE), "invalid").unwrap(),
                "no complete, unencrypted PEM key",
            ),
            (
                |directory| {
                    let other = CertificateAuthority::generate_ephemeral().unwrap();
                    fs::write(directory.join(CERTIFICATE_FILE), other.to_pem()).unwrap();
                },
                "does not match",
            ),
            (
                |directory| {
                    let expired =
                        CertificateAuthority::generate(SystemTime::now() - DAY * 4000).unwrap();
                    save_authority(&expired, directory).unwrap();
                },
                "valid only from",
            ),
        ];
        for (corrupt_files, expected_cause) in cases {
            let directory = tempfile::tempdir().unwrap();
            let directory = directory.path();
            let read_files =
                || [KEY_FILE, CERTIFICATE_FILE].map(|file| fs::read(directory.join(file)).ok());
            open_authority(directory).unwrap();
            corrupt_files(directory);
            let before = read_files();

            let error = open_authority(directory).err().unwrap().to_string();
            assert!(error.contains(expected_cause) && error.contains("--replace"), "{error}");
            assert_eq!(read_files(), before);

            let new = replace_authority(directory).unwrap();
            assert_eq!(open_authority(directory).unwrap().compute_pin(), new.compute_pin());
        }
    }
}
