use crate::process::{Recipe, installed};
use crate::{Server, curl, wait_until};

/// MinIO, an S3 server, with one empty bucket. Address it by path, at `http_url()`.
#[derive(Debug)]
pub struct Minio {
    server: Server,
}

is_a_server!(Minio);

impl Minio {
    /// The access key id.
    pub const ACCESS_KEY: &str = "testkey";
    /// The secret access key.
    pub const SECRET_KEY: &str = "testsecret123";
    /// The region to sign for.
    pub const REGION: &str = "us-east-1";
    /// The bucket.
    pub const BUCKET: &str = "test";

    /// Starts it.
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    /// Starts it with further variables, such as `MINIO_API_REQUESTS_MAX`.
    pub fn start_with(env: &[(&str, &str)]) -> Self {
        let mut recipe = Recipe::new(installed("minio", "bin/minio"));
        let addr = recipe.addr.to_string();
        let base = [
            ("MINIO_ROOT_USER", Self::ACCESS_KEY),
            ("MINIO_ROOT_PASSWORD", Self::SECRET_KEY),
            ("MINIO_UPDATE", "off"),
            ("MINIO_CALLHOME_ENABLE", "off"),
            ("MINIO_BROWSER", "off"),
        ];
        recipe.env = base
            .iter()
            .chain(env)
            .map(|&(k, v)| (k.into(), v.into()))
            .collect();
        recipe.args([
            "server",
            "--quiet",
            "--certs-dir",
            "certs",
            "--address",
            &addr,
            "./data",
        ]);
        recipe.probe_url(&format!("http://{addr}/minio/health/cluster"));
        let minio = Self {
            server: recipe.start(),
        };
        wait_until("the bucket is made", || {
            minio.s3("", &["-X", "PUT"]).is_ok()
        });
        minio
    }

    /// Sends a signed request with curl. `path` follows the bucket: `/key`, or `?list-type=2`.
    pub fn s3(&self, path: &str, curl_args: &[&str]) -> Result<String, String> {
        let url = format!("{}/{}{path}", self.http_url(), Self::BUCKET);
        let signer = format!("aws:amz:{}:s3", Self::REGION);
        let user = format!("{}:{}", Self::ACCESS_KEY, Self::SECRET_KEY);
        let payload = "x-amz-content-sha256: UNSIGNED-PAYLOAD";
        curl(
            &[
                &["--aws-sigv4", &signer, "-u", &user, "-H", payload, &url],
                curl_args,
            ]
            .concat(),
        )
    }

    /// Makes the bucket keep every version of every object.
    pub fn enable_versioning(&self) {
        let body = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
        self.s3("?versioning=", &["-X", "PUT", "-d", body])
            .expect("versioning is enabled");
    }

    /// The keys of the first 1,000 objects, in order.
    pub fn keys(&self) -> Vec<String> {
        self.listed("?list-type=2")
    }

    /// Like [`keys`](Self::keys), with a key repeated for each of its versions.
    pub fn versions(&self) -> Vec<String> {
        self.listed("?versions=")
    }

    /// The `AWS_*` variables that point a child process at this server.
    pub fn env(&self) -> [(&'static str, String); 6] {
        [
            ("AWS_ENDPOINT_URL", self.http_url()),
            ("AWS_ACCESS_KEY_ID", Self::ACCESS_KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", Self::SECRET_KEY.into()),
            ("AWS_REGION", Self::REGION.into()),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
        ]
    }

    fn listed(&self, query: &str) -> Vec<String> {
        let listing = self.s3(query, &[]).expect("the bucket is listed");
        let keys = listing
            .split("<Key>")
            .filter_map(|rest| rest.split_once("</Key>"));
        keys.map(|(key, _)| key.to_owned()).collect()
    }
}
