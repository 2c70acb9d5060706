//! One module for each command, with its `Args` and its `run`.

mod audit;
mod breakers;
mod check;
mod completions;
mod consent;
mod explain;
mod init;
#[cfg(unix)]
mod jobs;
mod keys;
mod outbox;
mod proxy;
mod schema;
mod simulate;
mod status;

use std::process::ExitCode;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Write a commented, recommended policy for a kind of backend
    Init(init::Args),
    /// Validate policy and job files, or folders of them
    Check(check::Args),
    /// Show each effective setting, where it came from, and the worst case
    Explain(explain::Args),
    /// Run a policy as a sidecar in front of an HTTP server
    Proxy(proxy::Args),
    /// Run a policy against a scripted fault on a virtual clock, beside no retries and naive ones
    Simulate(simulate::Args),
    /// Show what is wrong in a running program, and each service's last minute
    Status(status::Args),
    /// Show a running program's breakers, and force or reset them
    Breakers(breakers::Args),
    /// List idempotency keys, and resolve those whose outcome is unknown
    Keys(keys::Args),
    /// Grant or withdraw a subject's consent
    Consent(consent::Args),
    /// Export, verify or prune the ledger
    Audit(audit::Args),
    /// List undelivered messages, and resend, discard or prune dead ones
    Outbox(outbox::Args),
    #[cfg(unix)]
    #[command(flatten)]
    Jobs(jobs::Command),
    /// Print the JSON Schema of a policy file, for editors
    Schema,
    /// Print a script that completes this command in a shell
    Completions(completions::Args),
}

impl Command {
    /// An error exits with 1, or with 2 if it is a [`WrongCall`](crate::output::WrongCall).
    pub(crate) fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Command::Init(args) => init::run(args),
            Command::Check(args) => check::run(args),
            Command::Explain(args) => explain::run(args),
            Command::Proxy(args) => proxy::run(args),
            Command::Simulate(args) => simulate::run(args),
            Command::Status(args) => block_on(status::run(args)),
            Command::Breakers(args) => block_on(breakers::run(args)),
            Command::Keys(args) => block_on(keys::run(args)),
            Command::Consent(args) => block_on(consent::run(args)),
            Command::Audit(args) => block_on(audit::run(args)),
            Command::Outbox(args) => block_on(outbox::run(args)),
            #[cfg(unix)]
            Command::Jobs(command) => block_on(jobs::run(command)),
            Command::Schema => schema::run(),
            Command::Completions(args) => completions::run(args),
        }
    }
}

/// Runs an async command to its end.
fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    tokio::runtime::Runtime::new()?.block_on(crate::store::closing(command))
}
