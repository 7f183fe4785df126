//! Determines which roots each tool trusts before paceline changes the environment.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::thread;

use parking_lot::Mutex;

use super::git_config::GitConfig;
use super::java;
use super::settings_file::{PathSetting, find_project_file, read_path_settings};
use crate::cli::environment::read_env_var;
use crate::tls::RootSet;

pub(super) const WGET_CA_KEY: &str = "ca_certificate";
const GIT_CA_KEY: &str = "http.sslCAInfo";

/// The roots that one tool trusts, and the setting through which it can be given a CA.
pub struct ToolTrust {
    pub(super) setting: TrustSetting,
    /// Every root that the tool trusts, including those that it does not read from `setting`.
    pub roots: RootSet,
    /// Whether `roots` has none of the system's roots.
    is_restricted: bool,
}

pub(super) enum TrustSetting {
    /// A variable that names a PEM file, which replaces the tool's roots.
    Bundle(&'static str),
    /// A variable that names a PEM file, which adds to the tool's built-in roots.
    ExtraBundle { variable: &'static str, extra_roots: RootSet },
    /// A git config key that names a PEM file.
    GitKey(String),
    /// `SSL_CERT_DIR`, which OpenSSL and Go read in addition to `SSL_CERT_FILE`, and httpx does not.
    OpensslDirectory,
    /// `ca_certificate` in the file that `WGETRC` names.
    Wgetrc,
    /// A trust store in `JAVA_TOOL_OPTIONS`.
    JavaStore,
}

/// Returns the trust of every supported tool. The system's roots stand in for the built-in roots
/// of a tool, such as Node's or certifi's, which cannot be read without running the tool.
pub fn discover_tool_trust() -> Vec<ToolTrust> {
    let loader = RootLoader::default();
    let (mut ssl_file, mut java_roots) = (None, None);
    // Each of the three has about 150 certificates, and the platform's are in as many files.
    let platform = thread::scope(|scope| {
        scope.spawn(|| {
            ssl_file = loader.load_variable("SSL_CERT_FILE");
            java_roots = java::load_trusted_roots();
        });
        RootSet::load_platform(|directory| loader.load_path(directory))
    });
    let or_platform = |roots: Option<RootSet>| roots.unwrap_or_else(|| platform.clone());
    let and_platform = |roots: Option<RootSet>| merge_roots(or_platform(roots), &platform);

    let ssl_directories = or_platform(loader.load_directory_list("SSL_CERT_DIR"));
    let openssl = merge_roots(or_platform(ssl_file.clone()), &ssl_directories);
    let ssl_file = ssl_file.unwrap_or_else(|| openssl.clone());

    let curl_file = loader.load_variable("CURL_CA_BUNDLE");
    let curl = curl_file.clone().map_or(openssl.clone(), |roots| merge_roots(roots, &platform));
    let requests_file = loader.load_variable("REQUESTS_CA_BUNDLE");
    let aws = loader.load_aws_roots(or_platform(requests_file.clone()));
    let requests_file = requests_file.or(curl_file);
    let requests = or_platform(requests_file.clone());
    let pip_file = loader.load_variable("PIP_CERT").or_else(|| loader.load_pip_setting());
    // pip ignores its own setting once `REQUESTS_CA_BUNDLE` is set, so the two must share a bundle.
    let pip = requests_file.unwrap_or_else(|| and_platform(pip_file));

    let cargo_file =
        loader.load_variable("CARGO_HTTP_CAINFO").or_else(|| loader.load_cargo_setting());
    let cargo = cargo_file.map_or(openssl.clone(), |roots| merge_roots(roots, &ssl_directories));
    let node = and_platform(loader.load_variable("NODE_EXTRA_CA_CERTS"));
    let npm = loader.load_npm_setting().unwrap_or(node);

    let mut tools = Vec::new();
    let mut add_tool = |setting, roots: RootSet| {
        let is_restricted = !platform.is_empty() && roots.is_disjoint(&platform);
        tools.push(ToolTrust { setting, roots, is_restricted });
    };
    // First, so that the file that most tools share is named for it.
    add_tool(TrustSetting::Bundle("SSL_CERT_FILE"), ssl_file.clone());
    if !ssl_file.is_superset(&ssl_directories) {
        add_tool(TrustSetting::OpensslDirectory, ssl_directories);
    }
    for (variable, roots) in [
        ("CURL_CA_BUNDLE", curl),
        ("REQUESTS_CA_BUNDLE", pip.clone()),
        ("PIP_CERT", pip),
        ("AWS_CA_BUNDLE", aws),
        ("CARGO_HTTP_CAINFO", cargo),
        ("npm_config_cafile", npm),
    ] {
        add_tool(TrustSetting::Bundle(variable), roots);
    }
    for (variable, default_roots) in [
        ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", platform.clone()),
        ("HTTPLIB2_CA_CERTS", platform.clone()),
        ("NIX_SSL_CERT_FILE", ssl_file),
        ("CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE", requests),
    ] {
        let roots = loader.load_variable(variable).unwrap_or(default_roots);
        add_tool(TrustSetting::Bundle(variable), roots);
    }
    for variable in ["NODE_EXTRA_CA_CERTS", "DENO_CERT"] {
        let extra_roots = loader.load_variable(variable).unwrap_or_default();
        let roots = merge_roots(extra_roots.clone(), &platform);
        add_tool(TrustSetting::ExtraBundle { variable, extra_roots }, roots);
    }
    for (setting, roots) in loader.load_git_settings() {
        add_tool(setting, and_platform(roots));
    }
    let wget_files = [Some("/etc/wgetrc".into()), find_wgetrc()];
    let wget_file = loader.load_last(read_path_settings(wget_files, WGET_CA_KEY));
    add_tool(TrustSetting::Wgetrc, and_platform(wget_file));
    if let Some(roots) = java_roots {
        add_tool(TrustSetting::JavaStore, if roots.is_empty() { platform.clone() } else { roots });
    }
    tools
}

/// A shared server has one CA, which stands for all of the server's roots. Warns about each tool
/// that is restricted to private roots, because that CA extends the tool's trust.
pub fn warn_about_restricted_tools(tools: &[ToolTrust]) {
    let restricted: Vec<_> = (tools.iter())
        .filter(|tool| tool.is_restricted)
        .filter_map(|tool| match tool.setting {
            TrustSetting::Bundle(variable) => Some(variable),
            _ => None,
        })
        .collect();
    if !restricted.is_empty() {
        let variables = restricted.join(", ");
        tracing::warn!(
            variables,
            "the tools that read {variables} trusted no public root, and now accept every \
             upstream that the server trusts; `paceline run` without --proxy keeps the restriction"
        );
    }
}

/// Returns the path of the user's wgetrc.
pub(super) fn find_wgetrc() -> Option<PathBuf> {
    resolve_user_file("WGETRC", ".wgetrc")
}

fn merge_roots(mut roots: RootSet, other: &RootSet) -> RootSet {
    roots.insert_all(other);
    roots
}

fn resolve_home_path(relative_path: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(relative_path))
}

/// Returns the path in `variable`, or else `default_path` under the home directory.
fn resolve_user_file(variable: &str, default_path: &str) -> Option<PathBuf> {
    read_env_var(variable).map(PathBuf::from).or_else(|| resolve_home_path(default_path))
}

fn resolve_xdg_config_path(relative_path: &str) -> Option<PathBuf> {
    Some(resolve_user_file("XDG_CONFIG_HOME", ".config")?.join(relative_path))
}

/// Loads each path once. Each list of settings files is in ascending order of precedence.
#[derive(Default)]
struct RootLoader(Mutex<HashMap<PathBuf, RootSet>>);

impl RootLoader {
    fn load_path(&self, path: &Path) -> RootSet {
        if let Some(roots) = self.0.lock().get(path) {
            return roots.clone();
        }
        let roots = RootSet::load_path(path);
        self.0.lock().insert(path.to_owned(), roots.clone());
        roots
    }

    fn load_variable(&self, name: &str) -> Option<RootSet> {
        Some(self.load_path(read_env_var(name)?.as_ref()))
    }

    fn load_directory_list(&self, name: &str) -> Option<RootSet> {
        let mut roots = RootSet::default();
        for directory in std::env::split_paths(&read_env_var(name)?) {
            roots.insert_all(&self.load_path(&directory));
        }
        Some(roots)
    }

    fn load_last(&self, settings: Vec<PathSetting>) -> Option<RootSet> {
        Some(self.load_path(&settings.last()?.path))
    }

    fn load_pip_setting(&self) -> Option<RootSet> {
        let files = [
            Some("/etc/pip.conf".into()),
            resolve_home_path(".pip/pip.conf"),
            resolve_xdg_config_path("pip/pip.conf"),
            read_env_var("VIRTUAL_ENV").map(|prefix| Path::new(&prefix).join("pip.conf")),
            read_env_var("PIP_CONFIG_FILE").map(PathBuf::from),
        ];
        self.load_last(read_path_settings(files, "cert"))
    }

    fn load_cargo_setting(&self) -> Option<RootSet> {
        let user_file =
            resolve_user_file("CARGO_HOME", ".cargo").map(|home| home.join("config.toml"));
        let files = [user_file, find_project_file(".cargo/config.toml")];
        self.load_last(read_path_settings(files, "cainfo"))
    }

    fn load_npm_setting(&self) -> Option<RootSet> {
        let files =
            [resolve_user_file("NPM_CONFIG_USERCONFIG", ".npmrc"), find_project_file(".npmrc")];
        (self.load_variable("npm_config_cafile"))
            .or_else(|| self.load_variable("NPM_CONFIG_CAFILE"))
            .or_else(|| self.load_last(read_path_settings(files, "cafile")))
    }

    /// One variable overrides every profile, and a program may select any of them, so the result
    /// has the roots of all profiles.
    fn load_aws_roots(&self, default_roots: RootSet) -> RootSet {
        if let Some(roots) = self.load_variable("AWS_CA_BUNDLE") {
            return roots;
        }
        let file = resolve_user_file("AWS_CONFIG_FILE", ".aws/config");
        let settings = read_path_settings([file], "ca_bundle");
        let profile = read_env_var("AWS_PROFILE").unwrap_or_else(|| "default".to_owned());
        let is_active =
            |setting: &PathSetting| setting.section.trim_start_matches("profile ") == profile;
        let mut roots =
            if settings.iter().any(is_active) { RootSet::default() } else { default_roots };
        for setting in settings {
            roots.insert_all(&self.load_path(&setting.path));
        }
        roots
    }

    /// Returns each of git's CA settings, with the roots in its file if it is set.
    fn load_git_settings(&self) -> Vec<(TrustSetting, Option<RootSet>)> {
        const VARIABLE: &str = "GIT_SSL_CAINFO";
        if let Some(roots) = self.load_variable(VARIABLE) {
            return vec![(TrustSetting::Bundle(VARIABLE), Some(roots))];
        }
        let files = [
            Some(
                read_env_var("GIT_CONFIG_SYSTEM").unwrap_or_else(|| "/etc/gitconfig".into()).into(),
            ),
            resolve_xdg_config_path("git/config"),
            resolve_user_file("GIT_CONFIG_GLOBAL", ".gitconfig"),
            find_project_file(".git/config"),
        ];
        // The key is the URL of `[http "URL"]`, or `None` for `[http]`.
        let mut roots_by_url = BTreeMap::from([(None, None)]);
        for PathSetting { section, path } in read_path_settings(files, "sslcainfo") {
            let url = section.split('"').nth(1).map(str::to_owned);
            roots_by_url.insert(url, Some(self.load_path(&path)));
        }
        for (key, path) in GitConfig::from_environment().iter() {
            if let Some((prefix, name)) = key.rsplit_once('.')
                && name.eq_ignore_ascii_case("sslcainfo")
            {
                let url = prefix.split_once('.').map(|(_, url)| url.to_owned());
                roots_by_url.insert(url, Some(self.load_path(path.as_ref())));
            }
        }
        // The variable would override the settings for single URLs.
        let has_url_settings = roots_by_url.len() > 1;
        let select_setting = |url| match url {
            Some(url) => TrustSetting::GitKey(format!("http.{url}.sslCAInfo")),
            None if has_url_settings => TrustSetting::GitKey(GIT_CA_KEY.to_owned()),
            None => TrustSetting::Bundle(VARIABLE),
        };
        roots_by_url.into_iter().map(|(url, roots)| (select_setting(url), roots)).collect()
    }
}
