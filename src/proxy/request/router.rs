//! Determines the destination of a request, and whether the client may reach it.

use http::header::{ALLOW, HOST};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode, Uri, Version};
use hyper::body::Incoming;

use super::context::RequestContext;
use super::handler::handle_request;
use super::headers::prepare_request_headers;
use super::mount::MountMapping;
use crate::admin::{AdminEndpoint, AdminState};
use crate::config::Config;
use crate::net::Address;
use crate::pacing::ClientIdentity;
use crate::proxy::access;
use crate::proxy::error_response::ErrorResponse;
use crate::proxy::interim_channel::RequestPhase;
use crate::proxy::relay::RelayOptions;
use crate::proxy::response_body::ResponseBody;
use crate::proxy::session::{ActiveRequestGuard, ClientPeer, Session};
use crate::proxy::settings::Settings;
use crate::proxy::tunnel::handle_connect;
use crate::upstream::ViaChain;

/// Responds to any request.
pub async fn dispatch_request(
    guard: ActiveRequestGuard,
    head: &mut Parts,
    body: Incoming,
) -> Response<ResponseBody> {
    let session = &*guard.0;
    let is_http1 = head.version != Version::HTTP_2;
    if is_http1 {
        session.interim.set_phase(RequestPhase::Forwarding);
    }
    let settings = session.proxy.settings.load_full();
    let result = match route_request(session, &settings, head) {
        Ok(Destination::Upstream { address, client, via, mount }) => {
            let relay_options = RelayOptions::take_from(&mut head.headers);
            prepare_request_headers(head);
            let (client, via) = match session.tunnel.get() {
                Some(tunnel) => (&tunnel.client, &tunnel.via),
                None => (client.as_ref().unwrap_or(&session.default_client), &via),
            };
            let mut context = RequestContext::new(session, settings, &address, head, client, via);
            context.relay_options = relay_options;
            let mut result = handle_request(&mut context, body).await;
            if let (Ok(response), Some(mount)) = (&mut result, mount) {
                mount.rewrite_headers(response.headers_mut());
            }
            result
        }
        Ok(Destination::Connect) => Box::pin(handle_connect(session, &settings, head)).await,
        Ok(Destination::Admin(endpoint)) => render_endpoint(session, &settings, endpoint),
        Ok(Destination::Reset) => Box::pin(reset_accounts(session, head)).await,
        Err(error) => Err(error),
    };
    let metrics = &session.proxy.metrics;
    let mut response =
        result.unwrap_or_else(|error| error.into_response(metrics).map(ResponseBody::from_bytes));
    if is_http1 {
        session.interim.start_response().await;
    }
    response.body_mut().attach_request_guard(guard);
    response
}

enum Destination {
    /// The request's target is now in origin form, and its `Host` is set.
    Upstream {
        address: Address,
        client: Option<ClientIdentity>,
        via: ViaChain,
        mount: Option<Box<MountMapping>>,
    },
    Connect,
    Admin(AdminEndpoint),
    Reset,
}

fn route_request(
    session: &Session,
    settings: &Settings,
    head: &mut Parts,
) -> Result<Destination, ErrorResponse> {
    let config = &*settings.config;
    let peer = session.peer;
    let is_for_proxy = session.tunnel.get().is_none() && head.uri.authority().is_none();
    if is_for_proxy && let Some(endpoint) = AdminEndpoint::from_path(head.uri.path()) {
        if !endpoint.is_public() {
            access::authorize_admin(config, peer, &head.headers)?;
        }
        if ![Method::GET, Method::HEAD].contains(&head.method) {
            let message = "this page is read-only; use GET";
            let error = ErrorResponse::invalid_request(StatusCode::METHOD_NOT_ALLOWED, message);
            return Err(error.with_header(ALLOW, "GET, HEAD"));
        }
        return Ok(Destination::Admin(endpoint));
    }
    // A mount that is named `reset` keeps its GETs, and everything below its path.
    if is_for_proxy && head.method == Method::POST && head.uri.path() == "/reset" {
        access::authorize_reset(config, peer, &head.headers)?;
        return Ok(Destination::Reset);
    }
    if peer.is_over_limit {
        return Err(ErrorResponse::too_many_connections(config.limits.connections));
    }

    let mut client = None;
    let mut mount = None;
    let address = if let Some(tunnel) = session.tunnel.get() {
        validate_tunnel_host(config, peer, head, &tunnel.address)?;
        tunnel.address.clone()
    } else if head.method == Method::CONNECT {
        return Ok(Destination::Connect);
    } else if is_for_proxy {
        let first_segment = head.uri.path().split('/').nth(1).unwrap_or_default();
        let definition = config.mounts.get(first_segment).ok_or_else(build_not_found)?;
        client = access::authorize_mount(config, peer, &head.headers)?;
        let mapping =
            MountMapping::new(definition, settings.listener_tls.is_some(), head.headers.get(HOST))?;
        head.uri = mapping.map_target(&head.uri)?;
        set_host(head, &mapping.address.format_authority())?;
        mount.insert(Box::new(mapping)).address.clone()
    } else {
        client = access::authorize_proxy(config, peer, &head.headers)?;
        parse_absolute_target(config, peer, head)?
    };
    if head.uri.authority().is_some() {
        head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    access::check_host_allowed(config, &address)?;
    let via = access::take_via_chain(&mut head.headers, &address)?;
    Ok(Destination::Upstream { address, client, via, mount })
}

/// Returns the address in an absolute-form target. A `Host` that the client may not send is
/// replaced by that address (RFC 9112 section 3.2.2).
fn parse_absolute_target(
    config: &Config,
    peer: ClientPeer,
    head: &mut Parts,
) -> Result<Address, ErrorResponse> {
    let address = Address::from_uri(&head.uri).ok_or_else(|| {
        ErrorResponse::bad_request("the target is not an http or https URL; correct it")
    })?;
    let mut hosts = head.headers.get_all(HOST).iter().map(get_text);
    let is_allowed =
        hosts.next().is_some_and(|host| allows_host_header(config, peer, &address, host));
    if !is_allowed || hosts.next().is_some() {
        set_host(head, &address.format_authority())?;
    }
    Ok(address)
}

/// Checks every host that a request names inside a tunnel to `address`, and sets its `Host`.
fn validate_tunnel_host(
    config: &Config,
    peer: ClientPeer,
    head: &mut Parts,
    address: &Address,
) -> Result<(), ErrorResponse> {
    let authority = head.uri.authority().cloned();
    let hosts = head.headers.get_all(HOST).iter().map(get_text);
    let mut hosts = hosts.chain(authority.as_ref().map(|authority| authority.as_str()));
    if head.method == Method::CONNECT
        || !hosts.all(|host| allows_host_header(config, peer, address, host))
    {
        return Err(ErrorResponse::bad_request(format!(
            "the request names another host than {}, which only a local client may do, within \
             allow_hosts and deny_hosts; correct its Host header, or use --tunnel for that host",
            address.format_host_port()
        )));
    }
    if head.headers.contains_key(HOST) {
        return Ok(());
    }
    match authority {
        Some(authority) => set_host(head, authority.as_str()),
        None => set_host(head, &address.format_authority()),
    }
}

/// Returns whether `peer` may send `host` to the server at `address`.
///
/// Another name selects a virtual host, so the host lists apply to it. A remote client may not use
/// one: rules and quotas belong to `address`, so it could evade a rule or distort a shared quota.
fn allows_host_header(config: &Config, peer: ClientPeer, address: &Address, host: &str) -> bool {
    if address.is_named_by(host) {
        return true;
    }
    let Some(virtual_host) = Address::parse(address.is_tls, host) else { return false };
    let virtual_host = Address { port: address.port, ..virtual_host };
    peer.ip.is_loopback() && access::check_host_allowed(config, &virtual_host).is_ok()
}

fn get_text(value: &HeaderValue) -> &str {
    value.to_str().unwrap_or_default()
}

fn set_host(head: &mut Parts, host: &str) -> Result<(), ErrorResponse> {
    let host = host
        .try_into()
        .map_err(|_| ErrorResponse::bad_request("the host is not valid; correct it"))?;
    head.headers.insert(HOST, host);
    Ok(())
}

fn render_endpoint(
    session: &Session,
    settings: &Settings,
    endpoint: AdminEndpoint,
) -> Result<Response<ResponseBody>, ErrorResponse> {
    let proxy = &session.proxy;
    let services = proxy.get_pacing_services().ok_or_else(build_not_found)?;
    let state = AdminState {
        gate: &services.gate,
        metrics: &proxy.metrics,
        buffered_bytes: proxy.resources.memory.get_used_bytes(),
        cache_bytes: proxy.cache.get_used_bytes(),
        max_wait: settings.config.get_longest_wait(),
        ca_pem: &proxy.leaves.get_authority().to_pem(),
    };
    Ok(endpoint.render_response(&state).map(ResponseBody::from_bytes))
}

/// Handles `POST /reset?host=HOST`, in which the query is optional.
async fn reset_accounts(
    session: &Session,
    head: &Parts,
) -> Result<Response<ResponseBody>, ErrorResponse> {
    let services = session.proxy.get_pacing_services().ok_or_else(build_not_found)?;
    let host = head.uri.query().map(|query| {
        let host = query.strip_prefix("host=").map(str::to_ascii_lowercase);
        host.ok_or_else(|| ErrorResponse::bad_request("expected the query host=HOST, or none"))
    });
    if let Err(error) = services.gate.reset_accounts(host.transpose()?.as_deref()).await {
        tracing::warn!(%error, "cannot write a reset to the store: {error}");
        let message = "the reset did not reach the store; try again later";
        return Err(ErrorResponse::invalid_request(StatusCode::SERVICE_UNAVAILABLE, message));
    }
    Ok(Response::new(ResponseBody::from_bytes("ok\n".into())))
}

fn build_not_found() -> ErrorResponse {
    let message = "no page or mount has this path; use this port as a proxy, or add a --mount";
    ErrorResponse::invalid_request(StatusCode::NOT_FOUND, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_client_may_select_a_virtual_host() {
        let address = Address::parse(true, "api.test").unwrap();
        for (ip, host, expected) in [
            ("127.0.0.1", "other.test", true),
            ("127.0.0.1", "not a host", false),
            ("203.0.113.1", "other.test", false),
            ("203.0.113.1", "API.test:443", true),
        ] {
            let peer = ClientPeer {
                ip: ip.parse().unwrap(),
                is_preauthorized: false,
                is_over_limit: false,
            };
            assert_eq!(
                allows_host_header(&Config::default(), peer, &address, host),
                expected,
                "{ip} {host}"
            );
        }
    }
}
