use std::fs;

use crate::Server;
use crate::process::{Recipe, installed};

/// nginx, as one process.
#[derive(Debug)]
pub struct Nginx {
    server: Server,
}

is_a_server!(Nginx);

impl Nginx {
    /// Starts it with these directives in its `server` block. Files are served from `dir()/www`.
    pub fn start(server: &str) -> Self {
        Self::start_with("", server)
    }

    /// Like [`start`](Self::start), with directives for the `http` block, such as `limit_req_zone`.
    pub fn start_with(http: &str, server: &str) -> Self {
        let mut recipe = Recipe::new(installed("nginx", "usr/sbin/nginx"));
        let (addr, dir) = (recipe.addr, recipe.dir.path().to_owned());
        fs::create_dir(dir.join("www")).expect("the server's folder is writable");
        let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temp;"))
            .concat();
        // Root would otherwise hand the temporary folder to `nobody`, which some systems lack.
        let user = if rustix::process::geteuid().is_root() {
            "user root;"
        } else {
            ""
        };
        let config = format!(
            "daemon off; master_process off; {user} pid nginx.pid; error_log stderr error;
             events {{ worker_connections 1000; }}
             http {{
               {temp_paths}
               log_format brief '$request_method $request_uri $status';
               access_log access.log brief;
               root www;
               {http}
               server {{ listen {addr}; {server} }}
             }}"
        );
        recipe.write("nginx.conf", &config);
        recipe
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .args([dir]);
        Self {
            server: recipe.start(),
        }
    }

    /// Each finished request, as `GET /path?query 200`. nginx logs just after it replies.
    pub fn requests(&self) -> Vec<String> {
        let log = fs::read_to_string(self.dir().join("access.log")).expect("the access log");
        log.lines().map(str::to_owned).collect()
    }
}
