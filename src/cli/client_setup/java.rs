//! Java, which reads no proxy variable and no PEM file.

use std::fs;
use std::path::PathBuf;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::pki_types::CertificateDer;

use crate::cli::environment::read_env_var;
use crate::config::ProxyUrl;
use crate::tls::RootSet;

/// The variable whose options every JVM reads.
pub const OPTIONS_VARIABLE: &str = "JAVA_TOOL_OPTIONS";
/// The trust store's file name.
pub const STORE_FILE: &str = "paceline.jks";

/// The first of paceline's options, by which inherited ones are found and replaced.
const MARKER_OPTION: &str = "-Dpaceline=on";

/// Returns the user's options, followed by paceline's.
pub fn build_options(proxy: &ProxyUrl, direct_hosts: &[String], store: &str) -> String {
    let ProxyUrl { host, port, .. } = proxy;
    let names =
        direct_hosts.iter().map(|name| name.trim_start_matches("*.").trim_start_matches('.'));
    let direct_hosts: Vec<_> = names.map(|name| format!("{name}|*.{name}")).collect();
    let inherited = read_env_var(OPTIONS_VARIABLE).unwrap_or_default();
    let (before, earlier) = inherited.split_once(MARKER_OPTION).unwrap_or((&inherited, ""));
    let after = earlier.split_once(STORE_FILE).map_or("", |(_, rest)| rest.trim_start_matches('"'));
    let options = format!(
        "{before}{after} {MARKER_OPTION} -Dhttp.proxyHost={host} -Dhttp.proxyPort={port} \
         -Dhttps.proxyHost={host} -Dhttps.proxyPort={port} -Dhttp.nonProxyHosts={} \
         -Djavax.net.ssl.trustStoreType=JKS -Djavax.net.ssl.trustStore={}",
        quote_value(&direct_hosts.join("|")),
        quote_value(store)
    );
    options.trim().to_owned()
}

/// Returns the roots that Java trusts, which are empty if its store is not found. Returns `None`
/// if Java must be left unchanged, because it has its own proxy or an unreadable store.
pub fn load_trusted_roots() -> Option<RootSet> {
    let inherited = read_env_var(OPTIONS_VARIABLE).unwrap_or_default();
    if inherited.contains(".proxyHost=") && !inherited.contains(MARKER_OPTION) {
        return None;
    }
    let configured_path = find_property(&inherited, "javax.net.ssl.trustStore");
    let path = configured_path.map(PathBuf::from).or_else(find_default_store);
    let store = path.and_then(|path| fs::read(path).ok()).unwrap_or_default();
    let roots = RootSet::from_iter(extract_certificates(&store));
    (configured_path.is_none() || !roots.is_empty()).then_some(roots)
}

/// Encodes `roots` as a trust store with the password that Java will use.
pub fn encode_trust_store(roots: &RootSet) -> Vec<u8> {
    let inherited = read_env_var(OPTIONS_VARIABLE).unwrap_or_default();
    let password = find_property(&inherited, "javax.net.ssl.trustStorePassword");
    encode_jks(&roots.iter().collect::<Vec<_>>(), password.unwrap_or("changeit"))
}

fn quote_value(value: &str) -> String {
    if value.contains([' ', '\'']) { format!("\"{value}\"") } else { value.to_owned() }
}

fn find_property<'a>(options: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = options.rsplit_once(&format!("-D{name}="))?;
    match rest.strip_prefix(['"', '\'']) {
        Some(inside) => inside.split(&rest[..1]).next(),
        None => rest.split(char::is_whitespace).next(),
    }
}

/// Finds the `cacerts` of the default Java, to which users add their company's CA.
fn find_default_store() -> Option<PathBuf> {
    let find_on_path = || {
        let path = std::env::var_os("PATH")?;
        let program = format!("java{}", std::env::consts::EXE_SUFFIX);
        let java =
            std::env::split_paths(&path).find_map(|dir| dir.join(&program).canonicalize().ok())?;
        Some(java.parent()?.parent()?.to_owned())
    };
    let home = read_env_var("JAVA_HOME").map(PathBuf::from).or_else(find_on_path)?;
    let stores = ["lib/security/cacerts", "jre/lib/security/cacerts"].map(|store| home.join(store));
    stores.into_iter().find(|store| store.exists())
}

/// JKS, and the PKCS #12 that newer JDKs ship, both store certificates as plain DER.
fn extract_certificates(mut store: &[u8]) -> Vec<CertificateDer<'static>> {
    let mut certificates = Vec::new();
    while !store.is_empty() {
        let mut step = 1;
        if let [0x30, 0x82, high, low, 0x30, ..] = *store
            && let Some(der) = store.get(..4 + usize::from(u16::from_be_bytes([high, low])))
            && rustls::server::ParsedCertificate::try_from(&der.into()).is_ok()
        {
            certificates.push(der.to_vec().into());
            step = der.len();
        }
        store = &store[step..];
    }
    certificates
}

/// Encodes the JKS format, as `sun.security.provider.JavaKeyStore` writes it. Unlike PKCS #12, Java
/// loads it with no password, so a program that names a store of its own is not given a wrong one.
fn encode_jks(roots: &[CertificateDer<'_>], password: &str) -> Vec<u8> {
    const MAGIC: u32 = 0xfeed_feed;
    const VERSION: u32 = 2;
    const TRUSTED_CERTIFICATE: u32 = 2;
    const DIGEST_SALT: &[u8] = b"Mighty Aphrodite";
    let encode_utf = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();

    let mut store = [MAGIC, VERSION, roots.len() as u32].map(u32::to_be_bytes).concat();
    for (alias, root) in roots.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(encode_utf(&alias.to_string()));
        store.extend(0_u64.to_be_bytes()); // The creation time.
        store.extend(encode_utf("X.509"));
        store.extend((root.len() as u32).to_be_bytes());
        store.extend_from_slice(root);
    }
    let password: Vec<u8> = password.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let mut digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    for part in [&password, DIGEST_SALT, &store] {
        digest.update(part);
    }
    store.extend_from_slice(digest.finish().as_ref());
    store
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tls::CertificateAuthority;

    #[test]
    fn certificates_round_trip_through_a_store() {
        let roots = [(); 3].map(|()| {
            CertificateAuthority::generate_ephemeral().unwrap().get_certificate().clone()
        });
        let store = encode_jks(&roots, "changeit");
        assert_eq!(extract_certificates(&store), roots);
        assert_eq!(extract_certificates(&store[..store.len() - 30]), roots[..2]);
    }

    #[test]
    fn last_value_of_a_property_wins() {
        let options = r#"-Da=1 -Dab=2 -Da="x y" -Xmx1g"#;
        assert_eq!(
            ["a", "ab", "b"].map(|name| find_property(options, name)),
            [Some("x y"), Some("2"), None]
        );
    }
}
