//! The CA, and the contents of the certificates that it signs.

use std::fmt;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
};
use rustls::pki_types::{CertificateDer, ServerName};

use super::crypto::generate_key;
use super::fingerprint::CertificateFingerprint;
use super::pem::encode_certificates;

pub(super) const DAY: Duration = Duration::from_hours(24);
/// Within the maximum validity period that any client accepts.
pub(super) const LEAF_LIFETIME: Duration = DAY.saturating_mul(30);
/// Replacing the CA requires reconfiguring every client, so it should outlast the installation.
const CA_LIFETIME: Duration = DAY.saturating_mul(3650);

/// The certificate authority that clients trust so that their HTTPS can be decrypted.
pub struct CertificateAuthority {
    certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
}

impl CertificateAuthority {
    /// Generates a CA whose key exists only in memory.
    pub fn generate_ephemeral() -> Result<Self> {
        Self::generate(SystemTime::now())
    }

    /// Returns the CA certificate.
    pub fn get_certificate(&self) -> &CertificateDer<'static> {
        &self.certificate
    }

    /// Returns the CA certificate as PEM text.
    pub fn to_pem(&self) -> String {
        encode_certificates(std::slice::from_ref(&self.certificate))
    }

    /// Returns the fingerprint of the CA certificate.
    pub fn compute_pin(&self) -> CertificateFingerprint {
        CertificateFingerprint::compute(&self.certificate)
    }

    pub(super) fn generate(now: SystemTime) -> Result<Self> {
        // A client may trust several paceline CAs, and some clients find an issuer by name only.
        let name = format!("paceline CA {:08x}", rand::random::<u32>());
        let mut params = create_params(&name, now, CA_LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = generate_key()?;
        let certificate = params.self_signed(&key)?.into();
        Ok(Self { certificate, issuer: Issuer::new(params, key) })
    }

    /// Restores a stored CA. Fails if clients would reject the certificates that it signs.
    pub(super) fn from_parts(certificate: CertificateDer<'static>, key: KeyPair) -> Result<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(&certificate)
            .context("the certificate is malformed")?;
        ensure!(parsed.is_ca(), "the certificate is not a CA certificate");
        ensure!(
            parsed.public_key().subject_public_key.as_ref() == key.der_bytes(),
            "the key does not match the certificate"
        );
        let (from, to) = (parsed.validity().not_before, parsed.validity().not_after);
        ensure!(parsed.validity().is_valid(), "the certificate is valid only from {from} to {to}");
        Ok(Self { issuer: Issuer::from_ca_cert_der(&certificate, key)?, certificate })
    }

    pub(super) fn get_key(&self) -> &KeyPair {
        self.issuer.key()
    }

    /// Issues a server certificate with every extension that Python 3.13, Java and Go require.
    pub(super) fn sign_leaf(
        &self,
        host: &ServerName<'_>,
        key: &KeyPair,
        now: SystemTime,
    ) -> Result<CertificateDer<'static>> {
        // The subject must not be empty, and a host name can be too long for it.
        let mut params = create_params("paceline", now, LEAF_LIFETIME);
        params.subject_alt_names = vec![match host {
            ServerName::IpAddress(address) => SanType::IpAddress((*address).into()),
            name => SanType::DnsName(name.to_str().trim_end_matches('.').try_into()?),
        }];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.issuer)?.into())
    }
}

impl fmt::Debug for CertificateAuthority {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("CertificateAuthority").field(&self.compute_pin()).finish()
    }
}

fn create_params(name: &str, now: SystemTime, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // The default derives from the key, which all leaves share.
    params.serial_number = Some(rand::random::<[u8; 16]>().to_vec().into());
    // A client's clock may be behind this machine's.
    params.not_before = (now - DAY).into();
    params.not_after = (now + lifetime).into();
    params
}
