//! Runs each example with its test case from `cases.toml`, which describes the fields.

use std::fs;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde::Deserialize;

use super::pages::{Example, list_examples};
use super::sandbox::Sandbox;

/// Much longer than any test case, so that it expires only on a failure.
const CASE_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// More would starve the tests that run at the same time.
const MAX_CONCURRENT_CASES: usize = 4;
const DEFAULT_SCRIPT: &str = ". ./example";
const DEFAULT_JOB_SCRIPT: &str = "fetch_throttled_url";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TestCase {
    examples: Vec<String>,
    script: Option<String>,
    job_script: Option<String>,
    #[serde(default)]
    expected_output: Vec<String>,
    #[serde(default)]
    is_sample_output: bool,
    required_programs: Option<String>,
    skip_reason: Option<String>,
}

impl TestCase {
    fn matches_example(&self, example: &Example) -> bool {
        self.examples.iter().any(|pattern| matches_pattern(pattern, example))
    }

    /// Returns a description of the failure, if there is one.
    async fn run_example(&self, example: &Example) -> Option<String> {
        let mut sandbox = Sandbox::create(&example.text).await;
        let script = self.script.as_deref().unwrap_or(DEFAULT_SCRIPT);
        let job_script = self.job_script.as_deref().unwrap_or(DEFAULT_JOB_SCRIPT);
        let mut error = Some("the script did not exit".to_owned());
        let run = async {
            let status = sandbox.run_script(script, job_script).await;
            error = Some(format!("the script failed with {status}"));
            // A background process may not have written its output yet.
            while status.success() && error.is_some() {
                error = self.find_missing_output(example, &sandbox.read_output());
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        };
        tokio::time::timeout(CASE_TIMEOUT, run).await.ok();
        let (Example { page, text }, error) = (example, error?);
        Some(format!("{}: {error}\n{text}\nOutput:\n{}", page.display(), sandbox.read_output()))
    }

    fn find_missing_output(&self, example: &Example, output: &str) -> Option<String> {
        let has_similar_line = |sample_line: &str| {
            output.lines().any(|line| list_fixed_words(line) == list_fixed_words(sample_line))
        };
        let sample_lines = example.text.lines().filter(|_| self.is_sample_output);
        let missing_lines = sample_lines
            .filter(|line| !list_fixed_words(line).is_empty() && !has_similar_line(line));
        let missing_texts = self.expected_output.iter().filter(|text| !output.contains(*text));
        let missing = missing_texts.map(String::as_str).chain(missing_lines).next()?;
        Some(format!("the output lacks {missing:?}"))
    }
}

fn load_cases() -> Vec<TestCase> {
    #[derive(Deserialize)]
    struct CaseFile {
        case: Vec<TestCase>,
    }
    let text = fs::read_to_string("tests/e2e/manual/cases.toml").unwrap();
    toml::from_str::<CaseFile>(&text).unwrap().case
}

fn matches_pattern(pattern: &str, example: &Example) -> bool {
    let prefix = pattern.strip_suffix('*');
    prefix.map_or(example.text == pattern, |prefix| example.text.starts_with(prefix))
}

/// Lists the words of `line` that are the same in every run: all but numbers, times and hashes.
fn list_fixed_words(line: &str) -> Vec<&str> {
    let is_variable = |word: &str| {
        let is_hash = word.len() == 8 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash || word.bytes().any(|byte| byte.is_ascii_digit())
    };
    let words = line.split(|character: char| !character.is_alphanumeric());
    words.filter(|word| !word.is_empty() && !is_variable(word)).collect()
}

async fn run_cases(is_selected: impl Fn(&TestCase) -> bool) {
    let (cases, mut examples) = (load_cases(), list_examples());
    examples.sort_by(|first, second| first.text.cmp(&second.text));
    examples.dedup_by(|first, second| first.text == second.text);
    let cases = cases.iter().filter(|case| case.skip_reason.is_none() && is_selected(case));
    let runs = cases.flat_map(|case| {
        let examples = examples.iter().filter(|example| case.matches_example(example));
        examples.map(|example| case.run_example(example))
    });
    let results: Vec<_> = stream::iter(runs).buffer_unordered(MAX_CONCURRENT_CASES).collect().await;
    assert!(!results.is_empty(), "no test case is selected");
    let failures = Vec::from_iter(results.into_iter().flatten());
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_example_has_a_test_case() {
    let (cases, examples) = (load_cases(), list_examples());
    let has_case = |example| cases.iter().any(|case| case.matches_example(example));
    let untested = examples.iter().filter(|example| !has_case(example));
    let untested = Vec::from_iter(untested.map(|example| (&example.page, &example.text)));
    assert!(untested.is_empty(), "add a case to tests/e2e/manual/cases.toml for {untested:#?}");

    for case in &cases {
        let has_assertion = !case.expected_output.is_empty() || case.is_sample_output;
        assert!(has_assertion || case.skip_reason.is_some(), "{:?} asserts nothing", case.examples);
        for pattern in &case.examples {
            let is_used = examples.iter().any(|example| matches_pattern(pattern, example));
            assert!(is_used, "no example matches {pattern:?}");
        }
    }
}

#[tokio::test]
async fn examples_have_their_documented_effect() {
    run_cases(|case| case.required_programs.is_none()).await;
}

#[tokio::test]
#[ignore = "needs curl, fish, logrotate, openssl, redis-server and systemd-analyze"]
async fn examples_with_other_programs_have_their_documented_effect() {
    run_cases(|case| case.required_programs.is_some()).await;
}
