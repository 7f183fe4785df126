//! A set of trusted root certificates.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;

use super::pem::{encode_certificates, read_intact_certificates};

/// Root certificates, ordered by their DER encoding so that equal sets produce equal files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RootSet(BTreeSet<Arc<[u8]>>);

impl RootSet {
    /// Loads the intact certificates of a PEM file, or of each file in a directory.
    /// A missing or damaged file contributes none.
    pub fn load_path(path: &Path) -> Self {
        if path.is_dir() {
            rustls_native_certs::load_certs_from_paths(None, Some(path)).certs.into_iter().collect()
        } else {
            read_intact_certificates(path).into_iter().collect()
        }
    }

    /// Loads the operating system's roots, which `SSL_CERT_FILE` and `SSL_CERT_DIR` do not affect
    /// unless the system has no others. `load_directory` is `load_path`, or a cache of it.
    pub fn load_platform(load_directory: impl Fn(&Path) -> Self) -> Self {
        let mut roots = Self::default();
        // `load_native_certs` reads only the paths in those variables if either is set.
        if ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| std::env::var_os(name).is_some()) {
            for directory in openssl_probe::candidate_cert_dirs() {
                roots.insert_all(&load_directory(directory));
            }
        }
        if roots.is_empty() {
            roots = rustls_native_certs::load_native_certs().certs.into_iter().collect();
        }
        roots
    }

    /// Loads the roots that OpenSSL and Go trust by default in this process's environment.
    pub(super) fn load_default() -> Self {
        let mut roots: Self = rustls_native_certs::load_native_certs().certs.into_iter().collect();
        // OpenSSL reads the default directory in addition to `SSL_CERT_FILE`.
        if std::env::var_os("SSL_CERT_FILE").is_some() && std::env::var_os("SSL_CERT_DIR").is_none()
        {
            roots.insert_all(&Self::load_platform(Self::load_path));
        }
        roots
    }

    /// Adds every certificate of `other`.
    pub fn insert_all(&mut self, other: &Self) {
        // A merge of the two ordered sets compares less than an insertion of each certificate.
        self.0 = &self.0 | &other.0;
    }

    /// Returns the certificates that are not in `other`.
    pub fn subtract(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    /// Returns whether the set has no certificate.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns whether the set has `certificate`.
    pub fn contains(&self, certificate: &CertificateDer<'_>) -> bool {
        self.0.contains(&certificate[..])
    }

    /// Returns whether the set has every certificate of `other`.
    pub fn is_superset(&self, other: &Self) -> bool {
        self.0.is_superset(&other.0)
    }

    /// Returns whether the set has no certificate of `other`.
    pub fn is_disjoint(&self, other: &Self) -> bool {
        self.0.is_disjoint(&other.0)
    }

    /// Iterates over the certificates.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = CertificateDer<'_>> {
        self.0.iter().map(|der| CertificateDer::from(&der[..]))
    }

    /// Encodes the set as a PEM bundle.
    pub fn to_pem(&self) -> String {
        encode_certificates(&self.iter().collect::<Vec<_>>())
    }
}

impl<'a> Extend<CertificateDer<'a>> for RootSet {
    fn extend<I: IntoIterator<Item = CertificateDer<'a>>>(&mut self, certificates: I) {
        self.0.extend(certificates.into_iter().map(|der| Arc::from(&der[..])));
    }
}

impl<'a> FromIterator<CertificateDer<'a>> for RootSet {
    /// Skips malformed certificates, since OpenSSL rejects a whole bundle that contains one.
    fn from_iter<I: IntoIterator<Item = CertificateDer<'a>>>(certificates: I) -> Self {
        let mut roots = Self::default();
        roots.extend(certificates);
        roots.0.retain(|der| RootCertStore::empty().add(CertificateDer::from(&der[..])).is_ok());
        roots
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::CertificateAuthority;

    #[test]
    fn damaged_certificates_are_skipped() {
        let [damaged, intact] =
            [(); 2].map(|()| CertificateAuthority::generate_ephemeral().unwrap());
        let pem = damaged.to_pem();
        let mut lines: Vec<_> = pem.lines().collect();
        lines.remove(3);
        let file = tempfile::NamedTempFile::new().unwrap();
        for damaged_pem in [lines.join("\n"), pem.replacen("MII", "M*I", 1), pem[..200].into()] {
            std::fs::write(&file, format!("{damaged_pem}\n{}", intact.to_pem())).unwrap();
            assert_eq!(RootSet::load_path(file.path()).to_pem(), intact.to_pem());
        }
    }
}
