//! Parses the arguments and dispatches to a subcommand.

use std::error::Error;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::{ContextKind, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser};

use super::commands::{ca, check, env, explain, reset, run, serve, status};
use super::output::{flush_stderr, report_error, write_stdout};
use super::runtime::{run_on_all_cores, run_on_current_thread};

const EXAMPLES: &str = "\
Examples:
  paceline run -- ./sync-issues.py    Pace one command, HTTPS included
  paceline serve                      Start a long-running proxy on 127.0.0.1:8429
  eval \"$(paceline env)\"              Point this shell at it

Flags override PACELINE_* variables, which override the config file. RUST_LOG sets the log level.";

/// A forward proxy that absorbs API throttling.
///
/// Send as fast as you like. paceline learns each API's quota from its responses, queues requests
/// until they fit, and retries those that are safe to retry.
#[derive(Parser)]
#[command(name = "paceline", version, after_help = EXAMPLES, max_term_width = 100)]
enum Command {
    Run(run::Args),
    Serve(serve::Args),
    Env(env::Args),
    Status(status::Args),
    Reset(reset::Args),
    Explain(explain::Args),
    Check(check::Args),
    Ca(ca::Args),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read it
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let result = match parse_arguments().unwrap_or_else(|error| reword_error(error).exit()) {
        Command::Run(args) => return run::run_command(args),
        Command::Serve(args) => run_on_all_cores(serve::run_command(args)),
        Command::Env(args) => run_on_current_thread(env::run_command(args)),
        Command::Status(args) => run_on_current_thread(status::run_command(args)),
        Command::Reset(args) => run_on_current_thread(reset::run_command(args)),
        Command::Explain(args) => run_on_current_thread(explain::run_command(args)),
        Command::Check(args) => check::run_command(&args),
        Command::Ca(args) => ca::run_command(&args),
        Command::Completions { shell } => print_completions(shell),
    };
    if let Err(error) = result {
        report_error(&error);
        return ExitCode::FAILURE;
    }
    flush_stderr();
    ExitCode::SUCCESS
}

fn parse_arguments() -> Result<Command, clap::Error> {
    let matches = Command::command().mut_subcommands(ignore_empty_variables).try_get_matches()?;
    Command::from_arg_matches(&matches)
}

/// clap's error for an invalid value names a flag even if the value is a variable's, and quotes
/// the value even if it has a secret. Each parser's own error quotes what is safe.
fn reword_error(error: clap::Error) -> clap::Error {
    let (ErrorKind::ValueValidation, Some(usage), Some(cause)) =
        (error.kind(), error.get(ContextKind::InvalidArg), error.source())
    else {
        return error;
    };
    let usage = usage.to_string();
    let flag = usage.split(' ').next().unwrap_or_default();
    let source = find_source_variable(flag).unwrap_or_else(|| flag.to_owned());
    clap::Error::raw(error.kind(), format!("cannot use {source}: {cause}\n"))
}

/// Returns the variable of `flag`, unless the flag is among the arguments.
fn find_source_variable(flag: &str) -> Option<String> {
    if std::env::args_os().any(|argument| argument.as_encoded_bytes().starts_with(flag.as_bytes()))
    {
        return None;
    }
    let (command, name) = (Command::command(), flag.strip_prefix("--")?);
    let mut args = command.get_subcommands().flat_map(clap::Command::get_arguments);
    Some(args.find(|arg| arg.get_long() == Some(name))?.get_env()?.display().to_string())
}

/// Compose files and CI systems pass a variable that has no value as an empty one.
fn ignore_empty_variables(command: clap::Command) -> clap::Command {
    command.mut_args(|arg| match arg.get_env().and_then(std::env::var_os) {
        Some(value) if value.as_encoded_bytes().trim_ascii().is_empty() => arg.env(None),
        _ => arg,
    })
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "paceline", &mut script);
    write_stdout(script)
}
