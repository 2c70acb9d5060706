use std::net::SocketAddr;
use std::process::Command;

use rustix::process::{Signal, geteuid};

use crate::Server;
use crate::process::{Recipe, installed};

/// PostgreSQL and PgBouncer refuse to run as root.
pub(super) const NOBODY: u32 = 65534;

/// PostgreSQL with an empty database. It detects a deadlock after 100 ms.
#[derive(Debug)]
pub struct Postgres {
    server: Server,
}

is_a_server!(Postgres);

impl Postgres {
    /// Starts a new cluster.
    pub fn start() -> Self {
        let bin = installed("postgres", "bin");
        let mut recipe = Recipe::new(bin.join("postgres"));
        // After KILL its children would linger and block a restart. QUIT also leads to crash recovery.
        recipe.crash = Signal::QUIT;
        if geteuid().is_root() {
            recipe.user = Some(NOBODY);
            std::os::unix::fs::chown(&recipe.dir, Some(NOBODY), Some(NOBODY)).expect("chown");
        }
        let mut initdb = recipe.command(&bin.join("initdb"));
        initdb.args("-D data -U postgres -A trust -E UTF8 --no-locale --no-sync".split(' '));
        succeed(initdb);

        let port = recipe.addr.port().to_string();
        recipe.args(["-D", "data", "-h", "127.0.0.1", "-p", &port, "-k", ""]);
        recipe.args([
            "-c",
            "deadlock_timeout=100ms",
            "-c",
            "fsync=off",
            "-c",
            "max_connections=200",
        ]);
        let url = Self::url_at(recipe.addr);
        recipe.probe = vec![bin.join("pg_isready").into(), "-d".into(), url.into()];
        Self {
            server: recipe.start(),
        }
    }

    /// The connection URL.
    pub fn url(&self) -> String {
        Self::url_at(self.addr())
    }

    /// The connection URL by way of another address, such as a proxy's.
    pub fn url_at(addr: SocketAddr) -> String {
        format!("postgres://postgres@{addr}/postgres?sslmode=disable")
    }

    /// Runs SQL with psql, and gives its rows: one to a line, columns joined by `|`.
    pub fn sql(&self, sql: &str) -> String {
        let mut psql = Command::new(installed("postgres", "bin/psql"));
        psql.args(["-XAtq", "-d", &self.url(), "-c", sql]);
        succeed(psql).trim_end().to_owned()
    }
}

fn succeed(mut command: Command) -> String {
    let output = command.output().expect("the program runs");
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed: {errors}");
    String::from_utf8_lossy(&output.stdout).into_owned()
}
