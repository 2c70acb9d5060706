use crate::Server;
use crate::process::{Recipe, installed};

/// Redis with no password. It keeps what `SAVE` has written over a restart.
#[derive(Debug)]
pub struct Redis {
    server: Server,
}

is_a_server!(Redis);

impl Redis {
    /// Starts it with further arguments, and waits until it has loaded its data.
    pub fn start(args: &[&str]) -> Self {
        let mut recipe = Recipe::new(installed("redis", "bin/redis-server"));
        let port = recipe.addr.port().to_string();
        recipe.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
        recipe.args(args);
        let client = installed("redis", "bin/redis-cli");
        let ping = ["-e", "-h", "127.0.0.1", "-p", &port, "dbsize"].map(Into::into);
        recipe.probe = [client.into()].into_iter().chain(ping).collect();
        Self {
            server: recipe.start(),
        }
    }

    /// The connection URL.
    pub fn url(&self) -> String {
        format!("redis://{}", self.addr())
    }
}
