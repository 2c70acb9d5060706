//! Publishes files to S3 all at once, with object_store inside the stack.
//!
//! `cargo run --example publish -- BUCKET RELEASE FILE...`, with the usual `AWS_*` variables set.

use std::env;
use std::sync::Arc;

use object_store::aws::AmazonS3Builder;
use tower_ballast::{BoxError, Policies};
use tower_ballast_clients::publish::{Publisher, Release};
use tower_ballast_clients::storage::Connector;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [bucket, id, files @ ..] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: publish BUCKET RELEASE FILE...".into());
    };
    let policies = Policies::load("config")?;
    let connector = Connector::new(&policies.service("rasters")?);
    let store = connector
        .s3(AmazonS3Builder::from_env().with_bucket_name(bucket))
        .build()?;

    let release = files
        .iter()
        .fold(Release::new(id), |release, file| release.file(file, file));
    let pointer = Publisher::new(Arc::new(store), "published")
        .publish(&release)
        .await?;
    println!("{id} is entry {} of the history", pointer.number());
    Ok(())
}
