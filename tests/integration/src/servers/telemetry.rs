use std::net::SocketAddr;
use std::process::Command;

use serde_json::Value;

use crate::process::{Recipe, installed};
use crate::{Server, curl, free_addr};

/// Rotel, an OTLP collector, which prints what it receives to `log()`. `http_url()` takes OTLP/HTTP.
#[derive(Debug)]
pub struct Rotel {
    server: Server,
    grpc: SocketAddr,
}

is_a_server!(Rotel);

impl Rotel {
    /// Starts it.
    pub fn start() -> Self {
        let mut recipe = Recipe::new(installed("rotel", "rotel-agent"));
        let (http, grpc) = (recipe.addr, free_addr());
        recipe.args(["start", "--otlp-http-endpoint", &http.to_string()]);
        recipe.args([
            "--otlp-grpc-endpoint",
            &grpc.to_string(),
            "--exporter",
            "blackhole",
        ]);
        recipe.args(["--debug-log", "traces", "--debug-log-verbosity", "detailed"]);
        Self {
            server: recipe.start(),
            grpc,
        }
    }

    /// The URL that takes OTLP/gRPC.
    pub fn grpc_url(&self) -> String {
        format!("http://{}", self.grpc)
    }
}

/// Prometheus.
#[derive(Debug)]
pub struct Prometheus {
    server: Server,
}

is_a_server!(Prometheus);

impl Prometheus {
    /// Starts it scraping `/metrics` at `target` every second. The first scrape takes about five.
    pub fn start(target: SocketAddr) -> Self {
        let mut recipe = Recipe::new(installed("prometheus", "usr/bin/prometheus"));
        let addr = recipe.addr;
        let config = format!(
            "global:\n  scrape_interval: 1s\n\
             scrape_configs:\n- job_name: test\n  static_configs:\n  - targets: ['{target}']\n"
        );
        recipe.write("prometheus.yml", &config);
        recipe.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        recipe.args([format!("--web.listen-address={addr}")]);
        recipe.probe_url(&format!("http://{addr}/-/ready"));
        Self {
            server: recipe.start(),
        }
    }

    /// Evaluates PromQL now, and gives the array of series.
    pub fn query(&self, promql: &str) -> Value {
        let url = format!("{}/api/v1/query", self.http_url());
        let reply = curl(&["--data-urlencode", &format!("query={promql}"), &url]);
        let mut reply: Value = serde_json::from_str(&reply.expect("a valid query")).expect("JSON");
        reply["data"]["result"].take()
    }

    /// The `promtool` command.
    pub fn promtool() -> Command {
        Command::new(installed("prometheus", "usr/bin/promtool"))
    }
}
