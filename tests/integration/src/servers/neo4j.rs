use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::process::{Recipe, installed};
use crate::{Server, curl, free_addr};

/// Neo4j Community Edition, with authentication off. `addr()` is its Bolt port.
///
/// It is slow to start, so let one test try several things.
#[derive(Debug)]
pub struct Neo4j {
    server: Server,
    http: SocketAddr,
}

is_a_server!(Neo4j);

impl Neo4j {
    /// Starts it with an empty database called `neo4j`.
    pub fn start() -> Self {
        let mut recipe = Recipe::new("java".into());
        let (bolt, http) = (recipe.addr, free_addr());
        let config = format!(
            "server.default_listen_address=127.0.0.1\n\
             server.bolt.enabled=true\n\
             server.bolt.listen_address={bolt}\n\
             server.bolt.advertised_address={bolt}\n\
             server.bolt.telemetry.enabled=false\n\
             server.http.enabled=true\n\
             server.http.listen_address={http}\n\
             dbms.usage_report.enabled=false\n\
             client.allow_telemetry=false\n\
             dbms.security.auth_enabled=false\n\
             db.tx_log.preallocate=false\n\
             server.memory.pagecache.size=32m\n"
        );
        recipe.write("neo4j.conf", &config);
        // The quick compiler and the serial collector start soonest on few cores.
        recipe.args(["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]);
        recipe.args(
            ["java.nio", "java.io", "sun.nio.ch"]
                .map(|package| format!("--add-opens=java.base/{package}=ALL-UNNAMED")),
        );
        recipe.args(["-cp"]).args([installed("neo4j", "lib/*")]);
        recipe.args(["org.neo4j.server.CommunityEntryPoint"]);
        let dir = recipe.dir.path().display().to_string();
        recipe.args([format!("--home-dir={dir}"), format!("--config-dir={dir}")]);
        recipe.probe_url(&format!("http://{http}/"));
        Self {
            server: recipe.start(),
            http,
        }
    }

    /// Where its HTTP API listens.
    pub fn http_addr(&self) -> SocketAddr {
        self.http
    }

    /// The URL of its HTTP Query API.
    pub fn query_url(&self) -> String {
        format!("http://{}/db/neo4j/query/v2", self.http)
    }

    /// Runs Cypher over the Query API, and gives its rows as an array of arrays.
    pub fn cypher(&self, statement: &str) -> Value {
        let body = json!({ "statement": statement }).to_string();
        let reply = curl(&["--json", &body, &self.query_url()]).expect("Neo4j answers");
        let mut reply: Value = serde_json::from_str(&reply).expect("a JSON reply");
        assert!(reply["errors"].is_null(), "{statement} failed: {reply}");
        reply["data"]["values"].take()
    }
}
