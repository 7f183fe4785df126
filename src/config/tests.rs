use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::classify::AccountSource;
use crate::hash::HashKey;
use crate::pacing::RequestPolicy;
use crate::rate_headers::Unit;
use crate::test_support::create_seeded_config;

fn parse_config(text: &str) -> Config {
    text.parse().unwrap()
}

fn load_recipe(name: &str) -> Config {
    Config::load(&PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("config").join(name)).unwrap()
}

fn list_rates(config: &Config, host: &str, method: &str, path: &str) -> Vec<(u32, u64)> {
    let limits = config.resolve_rules(host, 443, method, path).policy.limits;
    limits
        .iter()
        .filter_map(|limit| limit.rate)
        .map(|(count, window)| (count, window.as_secs()))
        .collect()
}

#[test]
fn example_file_shows_the_defaults() {
    let (example, default) = (load_recipe("example.toml"), Config::default());
    assert_eq!(example.limits, default.limits);
    assert_eq!((example.listen, example.max_wait), (default.listen, default.max_wait));
}

#[test]
fn the_settings_that_the_example_comments_out_are_valid() {
    let example = include_str!("../../config/example.toml");
    let is_setting = |line: &&str| line.split(' ').nth(1) == Some("=");
    let lines =
        example.lines().map(|line| line.strip_prefix("# ").filter(is_setting).unwrap_or(line));
    let config = parse_config(&lines.collect::<Vec<_>>().join("\n"));
    assert!(config.store.is_some() && config.listener_tls.is_some());
}

#[test]
fn recipes_apply_the_documented_rates() {
    let github = load_recipe("github.toml");
    let post = |path| list_rates(&github, "api.github.com", "POST", path);
    assert_eq!(post("/repos/a/b/issues"), [(180, 60), (80, 60), (500, 3600)]);
    assert_eq!(post("/graphql"), [(2000, 60)]);
    assert_eq!(
        list_rates(&load_recipe("discord.toml"), "discord.com", "PUT", "/api/v10/x"),
        [(50, 1)]
    );
    assert_eq!(
        list_rates(&load_recipe("slack.toml"), "slack.com", "POST", "/api/chat.postMessage"),
        [(1, 1)]
    );
    let search =
        list_rates(&load_recipe("stripe.toml"), "api.stripe.com", "GET", "/v1/charges/search");
    assert_eq!(search, [(100, 1), (25, 1), (20, 1)]);
    assert_eq!(
        list_rates(&load_recipe("airtable.toml"), "api.airtable.com", "GET", "/v0/a/b"),
        [(5, 1)]
    );
    assert_eq!(
        list_rates(&load_recipe("notion.toml"), "api.notion.com", "GET", "/v1/users"),
        [(3, 1)]
    );
}

#[test]
fn recipes_cache_reads_and_manifests_without_a_ttl() {
    for (name, host, path, is_cached) in [
        ("github.toml", "api.github.com", "/repos/a/b", true),
        ("docker-hub.toml", "registry-1.docker.io", "/v2/library/alpine/manifests/3", true),
        ("docker-hub.toml", "registry-1.docker.io", "/v2/library/alpine/blobs/sha256:0", false),
    ] {
        let ttl = load_recipe(name).rules.resolve_cache_ttl(host, 443, path);
        assert_eq!(ttl, is_cached.then_some(Duration::ZERO), "{path}");
    }
}

#[test]
fn recipes_retry_only_the_posts_that_are_safe() {
    for (name, host, retried_path, other_path) in [
        ("notion.toml", "api.notion.com", "/v1/databases/1/query", "/v1/pages"),
        ("airtable.toml", "api.airtable.com", "/v0/a/b/listRecords", "/v0/a/b"),
        ("elasticsearch.toml", "localhost", "/logs/_count", "/logs/_update_by_query"),
        ("shopify.toml", "a.myshopify.com", "/admin/api/2026-10/graphql.json", "/cart/add.js"),
    ] {
        let config = load_recipe(name);
        let is_retried = |path| config.resolve_rules(host, 9200, "POST", path).retry_posts;
        assert!(is_retried(retried_path) && !is_retried(other_path), "{name}");
    }
}

#[test]
fn a_later_rule_overrides_only_the_keys_that_it_sets() {
    let config = load_recipe("example.toml");
    let report =
        config.resolve_rules("API.example.com.", 443, "POST", "/v1/projects/7/reports/a/b");
    assert!(report.retry_posts && report.policy.is_evenly_paced);
    assert_eq!((report.policy.max_wait.as_secs(), report.policy.reserve_fraction), (90, 0.2));
    assert_eq!(*report.account, AccountSource::Header("x-tenant-id".parse().unwrap()));

    for (method, path) in
        [("GET", "/v1/projects/7/reports/a"), ("POST", "/v1/projects/7/8/reports/a")]
    {
        assert!(!config.resolve_rules("api.example.com", 443, method, path).retry_posts);
    }
    assert_eq!(
        config.resolve_rules("example.com", 443, "GET", "/").policy,
        RequestPolicy::default()
    );
    let legacy = config.resolve_rules("legacy.example.com", 443, "GET", "/");
    assert_eq!(legacy.dialect.unwrap().remaining.as_ref().unwrap(), "x-calls-left");
}

#[test]
fn a_limit_keeps_its_id_when_the_file_changes_around_it() {
    let list_ids = |rules: &[(&str, &str)]| {
        let format_rule =
            |(host, rate): &(_, _)| format!("[[rule]]\nhost = '{host}'\nrate = '{rate}'\n");
        let config = parse_config(&rules.iter().map(format_rule).collect::<String>());
        let limits = config.resolve_rules("a.test", 443, "GET", "/").policy.limits;
        limits.iter().map(|limit| limit.id).collect::<Vec<_>>()
    };
    let before = list_ids(&[("a.test", "5/s"), ("a.test", "99/h")]);
    let after =
        list_ids(&[("b.test", "1/s"), ("A.test", "50/60m"), ("a.test", "7/s"), ("a.test", "8/s")]);
    assert_eq!([after[1], after[0]], before[..]);
    assert!(!before.contains(&after[2]) && before[0] != before[1]);
}

#[test]
fn error_is_reported_with_its_line_and_key() {
    for (text, expected) in [
        ("\nmax_wiat = '1s'", "line 2, key `max_wiat`: unknown field"),
        ("max_wait = 90", "line 1, key `max_wait`: expected a duration with a unit"),
        ("max_wait = 90s", "line 1, key `max_wait`: "),
        ("max_wait = '-1s'", "line 1, key `max_wait`: expected a duration"),
        ("max_wait = '1s'\nmax_wait = '2s'", "line 2, key `max_wait`: duplicate"),
        ("listen = '8429'", "line 1, key `listen`: expected an IP address and port"),
        ("tunnel = [\n'a',\n'https://b/',\n]", "line 3, key `tunnel`: expected a host"),
        ("allow_networks = ['10.0.0.0/33']", "line 1, key `allow_networks`: expected a network"),
        ("[limits]\n\nqueue = 0", "line 3, key `limits.queue`: expected a whole number"),
        ("[limits]\nheader_size = 100", "line 2, key `limits.header_size`: expected a size"),
        ("[limits]\nidle_timeout = '0s'", "line 2, key `limits.idle_timeout`: expected a timeout"),
        (
            "[mounts]\na = 'http://a'\nmetrics = 'http://b'",
            "line 3, key `mounts.metrics`: expected a mount name",
        ),
        ("[mounts]\na = 'ftp://a'", "line 2, key `mounts.a`: expected a URL"),
        (
            "[[rule]]\nhost = 'a'\n[[rule]]\nrate = '1/s'",
            "line 3, key `rule`: missing field `host`",
        ),
        ("[rule]\nhost = 'a'", "line 1, key `rule`: invalid type: map, expected a sequence"),
        ("[[rule]]\nhost = 'a'\nrate = '0/s'", "line 3, key `rule.rate`: expected a whole number"),
        ("[[rule]]\nhost = 'a'\nrate = 5", "line 3, key `rule.rate`: expected a whole number"),
        ("[[rule]]\nhost = 'a'\nreserve = 20", "line 3, key `rule.reserve`: expected a fraction"),
        ("[[rule]]\nhost = 'a'\npath = '/a/{id}'", "line 3, key `rule.path`: expected a path"),
        (
            "[[rule]]\nhost = 'a'\nmethod = 'GET,PUT'",
            "line 3, key `rule.method`: expected a method",
        ),
        ("[[rule]]\nhost = 'a'\n[rule.dialect]\nleft = 'x'", "line 4, key `rule.dialect.left`"),
    ] {
        let error = text.parse::<Config>().unwrap_err().to_string();
        assert!(error.starts_with(expected), "{text:?} gave {error:?}");
    }
}

#[test]
fn a_common_mistake_is_reported_with_its_fix() {
    for (text, expected_end) in [
        ("[rule]\nhost = 'a'", "as in [[rule]]"),
        ("[client]\nname = 'a'\n[client]", "as in [[rule]]"),
        ("[[rule]]\nhost = 'a'\ntoken = 'b'", "above the first [table]"),
        ("[mounts]\nmax_wait = '1s'", "above the first [table]"),
        ("[[rule]]\nhost = “a”", "with plain ones"),
        ("max_wait =\u{a0}'1s'", "with plain ones"),
        (r#"state_dir = "C:\Users""#, "in 'single quotes'"),
        ("limits = 5", "expected a [limits] table"),
        ("[[rule]]\nhost = 'a'\ndialect.throttle_status = 99", r#"200 to 599, found "99""#),
    ] {
        let error = text.parse::<Config>().unwrap_err().to_string();
        assert!(error.ends_with(expected_end), "{text:?} gave {error:?}");
    }
}

#[test]
fn no_secret_shows_in_an_error_or_in_debug_output() {
    let valid = "token = '5ecret'\nstore = 'redis://:5ecret@a'\nparent_proxy = 'http://a:5ecret@b'";
    let mut output = format!("{:?}", parse_config(valid));
    for text in [
        "token = '5ecret",
        "token = 5ecret",
        "token = ['5ecret']",
        "store = 'redis://${USER}:5ecret@a'",
        "parent_proxy = 'socks5://a:5ecret@b'",
        "mounts.a = 'https://a:5ecret@b'",
    ] {
        output += &text.parse::<Config>().unwrap_err().to_string();
    }
    assert!(!output.contains("5ecret") && !output.contains("YTo1ZWNyZXQ"), "{output}");
}

#[test]
fn encoding_and_letter_case_do_not_change_the_settings() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("paceline.toml");
    let text = "\u{feff}upstream_ca = 'ca.pem'\r\nlog_format = 'JSON'\r\n\r\n[[rule]]\r\nhost = ' A.Test '\r\n\
                method = 'get'\r\nconcurrency = '2'\r\nrate = '5\u{a0}per Minute'\r\n";
    for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        fs::write(&path, bytes).unwrap();
        let config = Config::load(&path).unwrap();
        assert_eq!(list_rates(&config, "a.test", "GET", "/"), [(5, 60)]);
        assert_eq!(config.upstream_ca, [dir.path().join("ca.pem")]);
    }
    fs::write(&path, vec![b' '; 2 << 20]).unwrap();
    assert!(Config::load(&path).unwrap_err().to_string().contains("larger than 1 MiB"));
}

#[test]
fn hosts_match_in_any_spelling() {
    let config = parse_config("deny_hosts = ['*.a.test', 'B.test:8443', '10.0.0.0/8', '[::1]:80']");
    for (host, port, is_denied) in [
        ("x.y.A.test.", 443, true),
        ("a.test", 443, false),
        ("b.test.", 8443, true),
        ("b.test", 443, false),
        ("[::ffff:10.1.2.3]", 1, true),
        ("0:0::1", 80, true),
    ] {
        assert_eq!(config.allows_host(host, port), !is_denied, "{host}:{port}");
    }
}

#[test]
fn no_proxy_covers_subdomains_and_networks() {
    let hosts = NoProxy::from_variable("a.test, .b.test,*.c.test:81,10.0.0.0/8,::1,<local>");
    for host in ["a.test", "x.a.test", "b.test", "x.y.c.test", "10.9.9.9", "[::1]"] {
        assert!(hosts.matches(host, 81), "{host}");
    }
    assert!(!hosts.matches("xa.test", 81) && !hosts.matches("x.c.test", 80));
    assert!(NoProxy::from_variable("*").matches("anything", 80));
}

#[test]
fn a_proxy_url_keeps_its_credentials_apart() {
    let url: ProxyUrl = "HTTPS://me:p%40ss:w@rd@[::1]/".parse().unwrap();
    let (name, password) = url.get_credentials().unwrap();
    assert_eq!((&*name, secrecy::ExposeSecret::expose_secret(&password)), ("me", "p@ss:w@rd"));
    assert_eq!(url.to_string(), "https://[::1]:443");
    assert_eq!("proxy:3128".parse::<ProxyUrl>().unwrap().to_string(), "http://proxy:3128");
    assert!("http://proxy:99999".parse::<ProxyUrl>().is_err());
}

#[test]
fn limit_ids_are_the_hash_of_the_canonical_matcher_and_window() {
    let config = parse_config(
        "[[rule]]\nhost = ['*.A.test', '10.0.0.1:80']\nmethod = 'post'\npath = '/a/{b,c}/**'\nrate = '5/min'",
    );
    let parts = ["*.a.test:0", "/a/{b,c}/**", "10.0.0.1/32:80", "60000000000", "POST"];
    let limits = config.resolve_rules("x.a.test", 443, "POST", "/a/b/d").policy.limits;
    assert_eq!(limits[0].id.0, HashKey::derive("rules").hash(parts));
}

#[test]
fn rates_may_count_tokens_and_months() {
    let config = parse_config(
        "[[rule]]\nhost = 'a'\nrate = '90_000 Tokens/min'\n[[rule]]\nhost = 'a'\nrate = '5 requests/min'\n\
         [[rule]]\nhost = 'a'\nrate = '7 per month'\n[[rule]]\nhost = 'a'\nrate = '8/3mo'",
    );
    let day = 86_400;
    assert_eq!(
        list_rates(&config, "a", "GET", "/"),
        [(90_000, 60), (5, 60), (7, 31 * day), (8, 93 * day)]
    );
    let limits = config.resolve_rules("a", 443, "GET", "/").policy.limits;
    assert_eq!((limits[0].unit, limits[1].unit), (Unit::Tokens, Unit::Requests));
    assert!(limits[0].id.0.abs_diff(limits[1].id.0) > 1);
    for rate in ["5k/s", "1,000/s", "5 bytes/s", "5/0mo", "5/year", "5/13 months", "5/"] {
        assert!(Rule::parse_rate_flag(&format!("a={rate}")).is_err(), "{rate}");
    }
}

#[test]
fn flags_are_equivalent_to_rules() {
    let mut from_flags = Config::default();
    for flag in ["a.test:443/v1/**=5/s", "10.0.0.0/8=6/s", "b.test/=7/s"] {
        from_flags.rules.push(Rule::parse_rate_flag(flag).unwrap());
    }
    from_flags.rules.push(Rule::parse_retry_posts_flag("b.test/v1/**/query").unwrap());
    let from_file = parse_config("[[rule]]\nhost = 'a.test:443'\npath = '/v1/**'\nrate = '5/s'");
    let [flag_policy, file_policy] = [&from_flags, &from_file]
        .map(|config| config.resolve_rules("a.test", 443, "GET", "/v1/x").policy);
    assert_eq!(flag_policy, file_policy);
    assert_eq!(list_rates(&from_flags, "10.1.2.3", "GET", "/x"), [(6, 1)]);
    assert_eq!(list_rates(&from_flags, "b.test", "GET", "/x"), [(7, 1)]);
    let is_retried = |path| from_flags.resolve_rules("b.test", 443, "POST", path).retry_posts;
    assert!(is_retried("/v1/databases/1/query") && !is_retried("/v1/pages"));
    for flag in ["a.test", "https://a.test=5/s", "=5/s", "a.test/{id}=5/s"] {
        assert!(Rule::parse_rate_flag(flag).is_err(), "{flag}");
    }
}

#[test]
fn a_comma_between_braces_does_not_end_a_cache_flag() {
    let rules = Rules::from(Rule::parse_cache_flag("a.test/{x,y}/**, b.test").unwrap());
    let is_cached = |host, path| rules.resolve_cache_ttl(host, 443, path).is_some();
    assert!(is_cached("a.test", "/y/1") && is_cached("b.test", "/") && !is_cached("a.test", "/z"));
}

#[test]
fn path_globs_match_by_segment() {
    for (glob, path, is_match) in [
        ("/a", "/a", true),
        ("/a", "/a/", false),
        ("/a/*", "/a/.b", true),
        ("/a/*", "/a/", true),
        ("/a/*", "/a/b/c", false),
        ("/a/**", "/a/b/c", true),
        ("/a/**", "/a/", true),
        ("/a/**", "/a", false),
        ("/**", "/", true),
        ("/**/c", "/c", true),
        ("/a/**/c", "/a/c", true),
        ("/a/**/c", "/a/c/b/c", true),
        ("/v[0-9]/{b,c}.*", "/v2/c.json", true),
    ] {
        let config = parse_config(&format!("[[rule]]\nhost = 'a'\npath = '{glob}'\nrate = '1/s'"));
        assert_eq!(list_rates(&config, "a", "GET", path).len() == 1, is_match, "{glob} {path}");
    }
}

#[test]
fn label_is_the_longest_literal_prefix_of_a_matching_rule() {
    let config = parse_config(
        "[[rule]]\nhost = 'a'\npath = ['/v1/items/*/x', '/v1/user']\neven = true\n\
         [[rule]]\nhost = 'a'\npath = ['/v1/i*/**', '/*']\nrate = '1/s'",
    );
    for (path, expected) in [
        ("/v1/items/secret/x", Some("/v1/items")),
        ("/v1/items/secret", Some("/v1")),
        ("/v1/user", Some("/v1/user")),
        ("/secret", None),
    ] {
        assert_eq!(config.resolve_rules("a", 443, "GET", path).policy.label.as_deref(), expected);
    }
}

#[test]
fn placeholders_are_errors() {
    for text in [
        "token = '${TEAM_TOKEN}'",
        "token = '$TEAM_TOKEN'",
        "token = '%TEAM_TOKEN%'",
        "token = '{{ team_token }}'",
        "token = '$(cat token)'",
        "store = 'redis://:$PASSWORD@a'",
        "parent_proxy = 'http://a:${password}@b'",
        "state_dir = '$HOME/x'",
        "upstream_ca = ['a.pem', '${CA}']",
        "mounts.a = 'https://a/$TENANT'",
    ] {
        let error = text.parse::<Config>().unwrap_err().to_string();
        let key = text.split(' ').next().unwrap();
        assert!(error.contains(&format!("key `{key}`: variables are not expanded")), "{error}");
    }
    parse_config(
        "token = 'pa$$WORD%A%'\nmounts.a = 'https://a/$batch'\nstore = 'redis://:%C3%A4@a'",
    );
}

#[test]
fn tilde_is_the_home_directory() {
    let config = parse_config("state_dir = '~/x'\nupstream_ca = '~/ca.pem'");
    let home = std::env::home_dir().unwrap();
    assert_eq!(config.state_dir, Some(home.join("x")));
    assert_eq!(config.upstream_ca, [home.join("ca.pem")]);
    assert_eq!(parse_path("~/x\r"), Ok(home.join("x")));
    for text in ["state_dir = '~other/x'", "state_dir = ''"] {
        assert!(text.parse::<Config>().unwrap_err().to_string().contains("expected a path"));
    }
}

#[test]
fn oversized_patterns_give_a_short_error() {
    let glob = "*a".repeat(100_000);
    for text in [format!("tunnel = '{glob}'"), format!("[[rule]]\nhost = 'a'\npath = '/{glob}'")] {
        assert!(text.parse::<Config>().unwrap_err().to_string().len() < 250);
    }
}

#[test]
fn ineffective_settings_load_with_one_warning() {
    const RULE: &str = "[[rule]]\nhost = 'a.test'\nrate = '1/s'";
    for (text, expected) in [
        ("[[rule]]\nhost = 'a.test'".to_owned(), "rule 1 (a.test): no setting"),
        (format!("{RULE}\nmethod = 'PSOT'"), "`method` has PSOT"),
        (format!("{RULE}\nmethod = 'connect'"), "`method` has CONNECT"),
        (format!("{RULE}\nmethod = []"), "`rule.method`: an empty list"),
        (format!("{RULE}\nmethod = 'GET'\nretry_posts = true"), "`retry_posts` has no effect"),
        (format!("{RULE}\nmethod = 'POST'\ncache = true"), "does not list GET"),
        (format!("{RULE}\ncache = false\ncache_ttl = '1s'"), "`cache_ttl` has no effect"),
        (format!("limits.cache = '0 B'\n{RULE}\ncache_ttl = '1s'"), "nothing is cached"),
        (format!("{RULE}\npath = '/a b'"), "percent-encode"),
        (format!("{RULE}\npath = '/a/<id>'"), "placeholder"),
        (format!("{RULE}\npath = '/a/[id]'"), "placeholder"),
        (format!("{RULE}\npath = '/a/.*'"), "regular expression"),
        (format!("{RULE}\npath = '/a**'"), "inside a segment"),
        (format!("{RULE}\naccount = 'credentials'"), "read as a header name"),
        (format!("{RULE}\ndialect.throttle_status = [200]"), "every response"),
        (format!("{RULE}\ndialect.window = '1m'"), "`dialect.window` has no effect"),
        (format!("{RULE}\neven = true\n[[rule]]\nhost = '*'\neven = false"), "because rule 2"),
        (format!("deny_hosts = '*.test'\n{RULE}"), "a.test cannot be reached"),
        (format!("allow_hosts = 'b.test'\n{RULE}"), "a.test cannot be reached"),
        (format!("tunnel = '*'\n{RULE}"), "not decrypted"),
        (format!("intercept = 'b.test'\n{RULE}"), "not decrypted"),
        ("tunnel = '*.test'\nintercept = '*.a.test'".to_owned(), "`intercept`: HTTPS to *.a.test"),
        ("allow_hosts = []".to_owned(), "`allow_hosts`: an empty list"),
        ("deny_hosts = 'a'\nmounts.a = 'https://a'".to_owned(), "`mounts.a`: a cannot"),
        ("[mounts]\nparent_proxy = 'http://a:3128'".to_owned(), "read as a mount"),
    ] {
        let warnings = find_warnings(&parse_config(&text));
        assert!(warnings.len() == 1 && warnings[0].to_string().contains(expected), "{warnings:?}");
    }
    for text in [
        format!("{RULE}\nmethod = 'propfind'\naccount = 'header:tenant'\npath = '/v[0-9]/$batch'"),
        format!("[[rule]]\nhost = '*'\neven = false\n{RULE}\neven = true"),
        format!("tunnel = '*'\nmounts.a = 'https://a.test'\n{RULE}"),
        format!("deny_hosts = 'a.test:80'\nallow_hosts = '*.test:443'\n{RULE}"),
        "intercept = 'b.test'\n[[rule]]\nhost = 'localhost:9200'\nrate = '1/s'".to_owned(),
    ] {
        assert_eq!(find_warnings(&parse_config(&text)), [], "{text}");
    }
}

#[test]
fn every_recipe_loads_without_a_warning() {
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config")).unwrap() {
        let path = entry.unwrap().path();
        assert_eq!(find_warnings(&Config::load(&path).unwrap()), [], "{}", path.display());
    }
}

proptest! {
    #![proptest_config(create_seeded_config())]

    #[test]
    fn a_duration_is_the_sum_of_its_parts(d in 0..365_u64, m in 0..999_u64, ms in 0..9999_u64) {
        let expected = Duration::from_mins(d * 1440 + m) + Duration::from_millis(ms);
        prop_assert_eq!(parse_duration(&format!("{d}d {m}m{ms}ms")), Ok(expected));
    }

    #[test]
    fn corrupted_file_parses_or_gives_a_one_line_error(offset in 0..2900_usize, insertion in "\\PC{0,3}|[\\[\\]\"=\n.0-9]{1,3}") {
        let mut text = include_str!("../../config/example.toml").to_owned();
        text.insert_str(offset.min(text.len()), &insertion);
        if let Err(error) = text.parse::<Config>() {
            prop_assert!(!error.to_string().contains('\n'));
        }
    }
}
