//! Uploads a file with aws-sdk-s3, through the stack, unless its key is taken.
//!
//! `cargo run --example s3 -- BUCKET FILE`, with `AWS_ENDPOINT_URL`, `AWS_REGION`,
//! `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY` set.

use std::env;

use aws_sdk_s3::config::{BehaviorVersion, Credentials, Region};
use aws_sdk_s3::primitives::ByteStream;
use tower_ballast::{BoxError, Policies};
use tower_ballast_clients::storage::{Connector, MaybeOwnWrite};

fn setting(name: &str) -> Result<String, String> {
    env::var(name).map_err(|_| format!("set {name}"))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [bucket, file] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: s3 BUCKET FILE".into());
    };
    let (id, secret) = (
        setting("AWS_ACCESS_KEY_ID")?,
        setting("AWS_SECRET_ACCESS_KEY")?,
    );
    let config = aws_sdk_s3::Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(Credentials::new(id, secret, None, None, "environment"))
        .region(Region::new(setting("AWS_REGION")?))
        .endpoint_url(setting("AWS_ENDPOINT_URL")?)
        .force_path_style(true);

    let policies = Policies::load("config")?;
    let connector = Connector::new(&policies.service("rasters")?);
    let s3 = aws_sdk_s3::Client::from_conf(connector.aws_sdk(config).build());

    let put = s3.put_object().bucket(bucket).key(file).if_none_match("*");
    match put.body(ByteStream::from_path(file).await?).send().await {
        Ok(_) => println!("uploaded {file}"),
        Err(error) if MaybeOwnWrite::find(&error).is_some() => {
            println!("{file} may be there, by our own lost write")
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}
