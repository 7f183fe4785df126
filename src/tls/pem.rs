//! Reads and writes PEM files.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use memchr::memmem;
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// A system's whole bundle is about 220 KiB.
const MAX_FILE_MIB: u64 = 16;

/// Reads the certificates in a PEM file, of which there must be at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    read_file(path)
        .and_then(|bytes| parse_certificates(&bytes))
        .with_context(|| format!("cannot read certificates from {}", path.display()))
}

/// Parses the certificates in PEM text, of which there must be at least one.
pub fn parse_certificates(bytes: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(normalize_pem(bytes).as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| anyhow!("a PEM block is damaged or truncated; copy it again"))?;
    ensure!(
        !certificates.is_empty(),
        "there is no BEGIN CERTIFICATE line; convert DER with `openssl x509 -inform der`"
    );
    Ok(certificates)
}

/// Reads the PEM blocks of a file that can be decoded, and skips the others.
pub(super) fn read_intact_certificates(path: &Path) -> Vec<CertificateDer<'static>> {
    let text = normalize_pem(&read_file(path).unwrap_or_default());
    // After a truncated block, the parser would also lose the next one.
    let mut offsets: Vec<_> = memmem::find_iter(text.as_bytes(), "-----BEGIN ").collect();
    offsets.push(text.len());
    let blocks = offsets.array_windows().map(|&[start, end]| &text.as_bytes()[start..end]);
    blocks.filter_map(|block| CertificateDer::from_pem_slice(block).ok()).collect()
}

/// Encodes `certificates` as PEM text.
pub fn encode_certificates(certificates: &[CertificateDer<'_>]) -> String {
    let config = EncodeConfig::new().set_line_ending(LineEnding::LF);
    let encode = |der: &CertificateDer<'_>| {
        pem::encode_config(&Pem::new("CERTIFICATE", der.to_vec()), config)
    };
    certificates.iter().map(encode).collect()
}

pub(super) fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    read_file(path)
        .and_then(|bytes| {
            // The parser's own error can quote a line of the key.
            PrivateKeyDer::from_pem_slice(normalize_pem(&bytes).as_bytes())
                .map_err(|_| anyhow!("the file has no complete, unencrypted PEM key"))
        })
        .with_context(|| format!("cannot read a private key from {}", path.display()))
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut file = File::open(path)?.take(MAX_FILE_MIB << 20);
    let mut bytes = Vec::with_capacity(file.get_ref().metadata()?.len().min(file.limit()) as usize);
    file.read_to_end(&mut bytes)?;
    ensure!(file.limit() > 0, "the file is over {MAX_FILE_MIB} MiB, too large for a PEM file");
    Ok(bytes)
}

/// The parser silently skips a block whose first line is indented, follows a byte order mark
/// or was joined by `cat` to the last line of another.
fn normalize_pem(bytes: &[u8]) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let mut normalized = String::with_capacity(text.len() + 1);
    for line in text.lines() {
        let line = line.trim_matches(|char: char| char.is_whitespace() || char == '\u{feff}');
        if line.starts_with('-') {
            normalized.push_str(&line.replace("-----BEGIN", "\n-----BEGIN"));
        } else {
            normalized.push_str(line);
        }
        normalized.push('\n');
    }
    normalized
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::CertificateAuthority;

    #[test]
    fn encoding_and_whitespace_do_not_change_the_certificates() {
        let [a, b] = [(); 2].map(|()| CertificateAuthority::generate_ephemeral().unwrap().to_pem());
        let clean = format!("{a}{b}");
        let expected = parse_certificates(clean.as_bytes()).unwrap();
        assert_eq!(encode_certificates(&expected), clean);

        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let texts = [
            format!("\u{feff}{a}\u{feff}{b}"),
            format!("{}{b}", a.trim_end()),
            format!("{}\u{feff}{b}", a.trim_end()),
            format!("# a comment\n\n{a}\n\nsubject=b\n{b}"),
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            clean.replace('\n', " \n    "),
        ];
        for bytes in texts.map(String::into_bytes).into_iter().chain([utf16]) {
            assert_eq!(parse_certificates(&bytes).unwrap(), expected);
        }
    }

    #[test]
    fn errors_name_the_file_and_the_cause() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("roots.pem");
        let ca = CertificateAuthority::generate_ephemeral().unwrap();
        for (bytes, cause) in [
            (&ca.get_certificate()[..], "convert DER"),
            (&ca.to_pem().as_bytes()[..200], "truncated"),
            (&vec![b' '; 17 << 20], "too large"),
        ] {
            std::fs::write(&path, bytes).unwrap();
            let error = format!("{:#}", read_certificates(&path).unwrap_err());
            assert!(error.contains("roots.pem") && error.contains(cause), "{error}");
        }
    }
}
