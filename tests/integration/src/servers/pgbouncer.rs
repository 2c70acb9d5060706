use rustix::process::geteuid;

use super::postgres::NOBODY;
use crate::process::{Recipe, installed};
use crate::{Postgres, Server};

/// PgBouncer in transaction mode, with nothing set for our sake. It hands out its four sessions in
/// turn, so a client seldom gets the same one twice.
#[derive(Debug)]
pub struct PgBouncer {
    server: Server,
}

is_a_server!(PgBouncer);

impl PgBouncer {
    /// Starts it in front of `postgres`.
    pub fn start(postgres: &Postgres) -> Self {
        let mut recipe = Recipe::new(installed("pgbouncer", "usr/sbin/pgbouncer"));
        let libraries = installed("pgbouncer", "usr/lib/x86_64-linux-gnu");
        recipe.env.push((
            "LD_LIBRARY_PATH".to_owned(),
            libraries.display().to_string(),
        ));
        if geteuid().is_root() {
            recipe.user = Some(NOBODY);
            std::os::unix::fs::chown(&recipe.dir, Some(NOBODY), Some(NOBODY)).expect("chown");
        }
        let config = [
            "[databases]",
            &format!(
                "postgres = host=127.0.0.1 port={} user=postgres",
                postgres.addr().port()
            ),
            "[pgbouncer]",
            "listen_addr = 127.0.0.1",
            &format!("listen_port = {}", recipe.addr.port()),
            "unix_socket_dir =",
            "auth_type = any",
            "pool_mode = transaction",
            "default_pool_size = 4",
            "min_pool_size = 4",
            "server_round_robin = 1",
        ];
        recipe.write("pgbouncer.ini", &config.join("\n"));
        recipe.args(["pgbouncer.ini"]);
        Self {
            server: recipe.start(),
        }
    }

    /// The connection URL.
    pub fn url(&self) -> String {
        Postgres::url_at(self.addr())
    }
}
