//! `paceline explain`: what one response says about its quota.

use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::header::LOCATION;
use http::{Request, Response, Uri};

use crate::cache::describe_revalidation;
use crate::cli::format::{format_duration, format_table};
use crate::cli::options::{ConfigFileOption, UpstreamCaOption};
use crate::cli::output::write_stdout;
use crate::cli::parent_proxy::inherit_proxies;
use crate::config::{Config, ResolvedRules};
use crate::http_syntax::values::escape_unprintable;
use crate::net::Address;
use crate::pacing::MAX_DELAY;
use crate::rate_headers::{self, Dialect, ExplainOutput, ExplainQuota, ThrottleStatus};
use crate::upstream;

/// Enough for any head, and for more of a body than is ever inspected.
const MAX_INPUT_BYTES: u64 = 1 << 20;

const EXAMPLES: &str = "\
Examples:
  paceline explain https://api.github.com/rate_limit
  curl -si -X POST https://api.example/v1/jobs | paceline explain -";

/// Show a response's rate-limit headers, and how paceline interprets them
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A URL to GET, or - to read the output of `curl -i`
    #[arg(value_name = "URL|-")]
    source: String,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Send this header: 'Authorization: Bearer …'
    #[arg(long, short = 'H', value_name = "HEADER")]
    header: Vec<String>,

    /// With -, the URL that was fetched, by which the config file's dialect is chosen
    #[arg(long, value_name = "URL")]
    from: Option<String>,

    #[command(flatten)]
    upstream_ca: UpstreamCaOption,

    #[command(flatten)]
    config_file: ConfigFileOption,
}

pub async fn run_command(args: Args) -> Result<()> {
    let mut config = args.config_file.load_config()?;
    let mut revalidation = None;
    let (url, response) = if args.source == "-" {
        ensure!(args.header.is_empty(), "--header applies only to a URL; remove it");
        (args.from.as_deref().map(parse_url).transpose()?, read_stdin()?)
    } else {
        ensure!(args.from.is_none(), "--from applies only to `explain -`; remove it");
        let url = parse_url(&args.source)?;
        args.upstream_ca.apply_to(&mut config);
        inherit_proxies(&mut config)?;
        let request = build_request(&url, &args.header)?;
        let response = upstream::fetch(&config, request.clone()).await?;
        let (head, _) = request.into_parts();
        revalidation =
            describe_revalidation(&head, &response, config.limits.cache, SystemTime::now());
        (Some(url), response)
    };

    let rules = url.and_then(|url| resolve_rules(&config, &url));
    let (dialect, max_wait) =
        rules.map_or((None, config.max_wait), |rules| (rules.dialect, rules.policy.max_wait));
    let now = SystemTime::now();
    let info = rate_headers::parse_response(
        response.status(),
        response.headers(),
        response.body(),
        dialect,
        now,
    );
    let report = ExplainOutput::new(&info, now);
    if args.json {
        write_stdout(serde_json::to_string_pretty(&report)? + "\n")
    } else {
        let action = describe_action(info.throttle, &report, max_wait);
        write_stdout(format_explanation(&response, &report, action, dialect, revalidation))
    }
}

/// Errors here and in `build_request` omit the text, which may contain a credential.
fn parse_url(text: &str) -> Result<Uri> {
    let url = text.trim().parse().ok().filter(|url| Address::from_uri(url).is_some());
    url.context("expected an http:// or https:// URL; for a saved response, use `explain - < FILE`")
}

fn build_request(url: &Uri, headers: &[String]) -> Result<Request<Bytes>> {
    let mut request = Request::get(url).body(Bytes::new())?;
    for header in headers {
        let (name, value) =
            rate_headers::parse_header(header).context("expected --header 'Name: value'")?;
        request.headers_mut().append(name, value);
    }
    Ok(request)
}

fn read_stdin() -> Result<Response<Bytes>> {
    let mut text = Vec::new();
    io::stdin().take(MAX_INPUT_BYTES).read_to_end(&mut text).context("cannot read stdin")?;
    ensure!(!text.is_empty(), "stdin is empty; pipe the output of `curl -i` into it");
    Ok(rate_headers::parse_transcript(&text)?)
}

fn resolve_rules<'a>(config: &'a Config, url: &Uri) -> Option<ResolvedRules<'a>> {
    let address = Address::from_uri(url)?;
    Some(config.resolve_rules(&address.host, address.port, "GET", url.path()))
}

fn format_explanation(
    response: &Response<Bytes>,
    report: &ExplainOutput,
    action: String,
    dialect: Option<&Dialect>,
    revalidation: Option<&str>,
) -> String {
    let (status, headers) = (response.status(), response.headers());
    let mut lines =
        vec![format!("{} {}", status.as_str(), status.canonical_reason().unwrap_or(""))];
    for (name, value) in
        headers.iter().filter(|(name, _)| rate_headers::is_rate_limit_header(name, dialect))
    {
        let value: String =
            escape_unprintable(&String::from_utf8_lossy(value.as_bytes())).collect();
        lines.push(format!("  {name}: {value}"));
    }
    lines.extend([String::new(), action]);
    if status.is_redirection() && headers.contains_key(LOCATION) {
        lines.push("This is a redirect. To follow it: curl -siL URL | paceline explain -".into());
    }
    lines.extend(
        revalidation.map(|text| format!("With --cache, paceline would revalidate it {text}.")),
    );
    if rate_headers::is_cached_response(headers) {
        lines.push(
            "Its Age shows that a cache sent it, so paceline ignores any quota in it.".into(),
        );
    } else if report.quotas.is_empty() {
        lines.push(
            "No quota is reported, so paceline would infer any limit from throttled responses."
                .into(),
        );
    } else {
        let heading = ["QUOTA", "COUNTS", "LEFT", "LIMIT", "RESETS IN", "WINDOW"];
        lines.extend([
            String::new(),
            format_table(heading, report.quotas.iter().map(format_quota_row)),
        ]);
    }
    lines.join("\n") + "\n"
}

/// Describes what paceline does with the response.
fn describe_action(throttle: ThrottleStatus, report: &ExplainOutput, max_wait: Duration) -> String {
    match (throttle, report.delay_s.map(format_duration)) {
        (ThrottleStatus::NotThrottled, None) => "Not a throttle: paceline passes it on.".into(),
        (ThrottleStatus::NotThrottled, Some(delay)) => {
            format!("Not a throttle: paceline passes it on, and pauses the route for {delay}.")
        }
        (ThrottleStatus::Banned, Some(delay)) => {
            format!("A ban: paceline passes it on, and pauses the account for {delay}.")
        }
        (ThrottleStatus::Banned | ThrottleStatus::Permanent, _) => {
            "A throttle that a retry cannot resolve: paceline passes it on.".into()
        }
        (ThrottleStatus::Retryable, _) => describe_retry(report, max_wait),
    }
}

fn describe_retry(report: &ExplainOutput, max_wait: Duration) -> String {
    let is_valid = |seconds: &f64| *seconds <= MAX_DELAY.get();
    let exhausted = report.quotas.iter().filter(|quota| quota.remaining == Some(0));
    let reset = exhausted.filter_map(|quota| quota.reset_s.filter(is_valid)).reduce(f64::max);
    let wait = match (report.delay_s.filter(is_valid), reset) {
        (Some(delay), _) | (None, Some(delay)) if delay > max_wait.as_secs_f64() => {
            let delay = format_duration(delay);
            return format!(
                "A throttle: paceline passes it on, because a wait of {delay} exceeds --max-wait."
            );
        }
        (Some(delay), _) => format!("waits {}", format_duration(delay)),
        (None, Some(_)) => "waits for the reset".into(),
        (None, None) => "backs off".into(),
    };
    format!("A throttle: paceline {wait}, then sends the request again if that is safe.")
}

fn format_quota_row(quota: &ExplainQuota) -> [Option<String>; 6] {
    [
        quota.name.clone(),
        Some(quota.unit.as_str().into()),
        quota.remaining.map(|count| count.to_string()),
        quota.limit.map(|count| count.to_string()),
        quota.reset_s.map(format_duration),
        quota.window_s.map(format_duration),
    ]
}
