//! The client with which commands query a running server.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{Method, Request, Response, StatusCode};
use secrecy::ExposeSecret;

use super::environment::{URL_VARIABLE, read_env_var};
use super::options::{ConfigFileOption, UpstreamCaOption};
use crate::config::{Config, ProxyUrl, parse_address};
use crate::tls::{CertificateFingerprint, RootSet, parse_certificates};
use crate::upstream::{self, FetchError};

/// Long enough for a busy server, and short enough for an interactive command.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(15);

/// The flags that identify a running server.
#[derive(clap::Args)]
pub struct ServerOptions {
    /// The server; its token is read from PACELINE_TOKEN [default: http://127.0.0.1:8429]
    #[arg(long, env = "PACELINE_PROXY", value_name = "URL", hide_env_values = true)]
    proxy: Option<String>,

    #[command(flatten)]
    upstream_ca: UpstreamCaOption,

    #[command(flatten)]
    config_file: ConfigFileOption,
}

impl ServerOptions {
    /// Creates a client for the server in `--proxy`, else for the enclosing `run`'s proxy, else for
    /// the server that `serve` would start here.
    pub fn create_client(&self) -> Result<AdminClient> {
        let mut config = self.config_file.load_config()?;
        self.upstream_ca.apply_to(&mut config);
        let url = if let Some(url) = &self.proxy {
            url.parse().context("cannot use --proxy")?
        } else if let Some(url) = read_env_var(URL_VARIABLE) {
            url.parse().with_context(|| format!("cannot use {URL_VARIABLE}"))?
        } else {
            let listen = read_env_var("PACELINE_LISTEN").map(|text| parse_address(&text));
            let listen = listen.transpose().context("cannot use PACELINE_LISTEN")?;
            build_local_url(&config, listen.unwrap_or(config.listen))
        };
        Ok(AdminClient::new(url, &config))
    }
}

/// What a client must know to use a server as its proxy.
pub struct ServerInfo {
    /// The server's CA.
    pub authority: RootSet,
    /// The longest time for which the server queues a request.
    pub longest_wait: Duration,
}

/// The error for a server that gave no response.
#[derive(Debug, thiserror::Error)]
#[error("no paceline at {url}: it {cause}; start `paceline serve`, or give --proxy")]
pub struct NoServerError {
    url: String,
    /// A clause that follows the server's name.
    pub cause: String,
    /// Whether the server may only be restarting.
    pub is_unreachable: bool,
}

/// A client for the admin endpoints of one server.
pub struct AdminClient {
    /// The server's URL, with the token if there is one.
    pub url: ProxyUrl,
    /// Has no parent proxy, since the environment's proxy may be this server.
    direct_config: Config,
}

impl AdminClient {
    /// Creates a client for the server at `url`, whose password overrides the configured token.
    pub fn new(mut url: ProxyUrl, config: &Config) -> Self {
        if let Some(token) = config.token.as_ref().filter(|_| !url.has_password()) {
            let (name, _) = url.get_credentials().unwrap_or_default();
            url.set_credentials(&name, token.expose_secret());
        }
        let direct_config = Config {
            upstream_ca: config.upstream_ca.clone(),
            max_wait: config.get_longest_wait(),
            ..Config::default()
        };
        Self { url, direct_config }
    }

    /// Fetches the body of the endpoint at `path`.
    pub async fn fetch_body(&self, path: &str) -> Result<Bytes> {
        let (url, response) = (&self.url, self.send_request(Method::GET, path).await?);
        let status = response.status();
        ensure!(status.is_success(), "{url} responded {status} for {path}; is it a paceline?");
        Ok(response.into_body())
    }

    /// Fetches the server's CA and settings. Fails unless the CA is authentic and the server
    /// accepts the token.
    pub async fn fetch_server_info(
        &self,
        pin: Option<&CertificateFingerprint>,
    ) -> Result<ServerInfo> {
        let url = &self.url;
        ensure!(
            pin.is_some() || url.tls || url.is_loopback(),
            "the CA of {url} could be replaced in transit; give --ca-pin the pin that the server \
             prints at start, or reach it by https"
        );
        let pem = self.fetch_body("/ca.pem").await?;
        let certificate = parse_certificates(&pem)
            .with_context(|| format!("{url} sent no CA certificate; is it a paceline?"))?
            .swap_remove(0);
        ensure!(
            pin.is_none_or(|pin| *pin == CertificateFingerprint::compute(&certificate)),
            "the CA of {url} does not match --ca-pin; get the pin with `paceline ca --pin` there"
        );
        // This also detects a wrong token, whose 407 most clients would report poorly.
        let status = self.send_request(Method::GET, "/status.json").await?;
        // The server may deny its status to a client that it serves as a proxy.
        let status: serde_json::Value = serde_json::from_slice(status.body()).unwrap_or_default();
        let max_wait = status["max_wait_s"].as_u64().map(Duration::from_secs);
        Ok(ServerInfo {
            authority: RootSet::from_iter([certificate]),
            longest_wait: max_wait.unwrap_or(self.direct_config.max_wait),
        })
    }

    /// Asks the server to reset `host`, or every host.
    pub async fn request_reset(&self, host: Option<&str>) -> Result<()> {
        let path = host.map_or_else(|| "/reset".into(), |host| format!("/reset?host={host}"));
        let response = self.send_request(Method::POST, &path).await?;
        let (url, status) = (&self.url, response.status());
        ensure!(
            status != StatusCode::SERVICE_UNAVAILABLE,
            "{url} has reset its own state, but cannot reach its store; try again later"
        );
        ensure!(status.is_success(), "{url} responded {status} for /reset; is it a paceline?");
        Ok(())
    }

    async fn send_request(&self, method: Method, path: &str) -> Result<Response<Bytes>> {
        let url = &self.url;
        let mut request =
            Request::builder().method(method).uri(format!("{url}{path}")).body(Bytes::new())?;
        if let Some(authorization) = url.authorization.clone()
            && path != "/ca.pem"
        {
            request.headers_mut().insert(AUTHORIZATION, authorization);
        }
        let response =
            tokio::time::timeout(RESPONSE_TIMEOUT, upstream::fetch(&self.direct_config, request));
        let response = response.await.context("the request timed out").flatten();
        let response = response.map_err(|error| {
            let (cause, is_unreachable) = match error.downcast_ref::<FetchError>() {
                Some(FetchError { error, .. }) => {
                    // A port forwarder accepts and then closes connections while its server is down.
                    (error.to_string(), error.is_unreachable() || !error.is_connect_error())
                }
                None => (format!("gave no valid response ({error})"), false),
            };
            NoServerError { url: url.to_string(), cause, is_unreachable }
        })?;
        match response.status() {
            StatusCode::UNAUTHORIZED if url.has_password() => {
                let (name, _) = url.get_credentials().unwrap_or_default();
                let claim = name
                    .split_once('.')
                    .map(|(group, _)| format!(" for the client group {group:?}"));
                bail!("{url} rejected the token{}; check PACELINE_TOKEN", claim.unwrap_or_default())
            }
            StatusCode::UNAUTHORIZED => bail!("{url} needs a token; set PACELINE_TOKEN"),
            _ => Ok(response),
        }
    }
}

/// Returns the URL by which this machine reaches a server that listens on `address`.
pub fn build_local_url(config: &Config, address: SocketAddr) -> ProxyUrl {
    let host = match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    let tls = config.listener_tls.is_some();
    ProxyUrl { tls, host: host.to_string(), port: address.port(), authorization: None }
}
