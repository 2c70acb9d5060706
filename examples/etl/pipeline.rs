//! The four backends, each inside its own stack.

use std::sync::Arc;

use http::Request;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use neo4rs::{Graph, query};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::{BoxError, Policies, ServicePolicy};
use tower_ballast_clients::storage::{Connector, MaybeOwnWrite};
use tower_ballast_clients::transaction;

type Http = HttpClient<Client<HttpConnector, Body>>;

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Record {
    pub(crate) id: i64,
    pub(crate) text: String,
}

pub(crate) struct Pipeline {
    source: Http,
    source_url: String,
    archive: AmazonS3,
    model: Http,
    model_url: String,
    graph: Graph,
    graph_policy: ServicePolicy,
}

impl Pipeline {
    pub(crate) async fn connect(policies: &Policies) -> Result<Self, BoxError> {
        let setting = |name| std::env::var(name).map_err(|_| format!("set {name}"));
        let http = Client::builder(TokioExecutor::new()).build_http();
        let s3 = AmazonS3Builder::from_env().with_bucket_name(setting("BUCKET")?);
        let password = setting("NEO4J_PASSWORD").unwrap_or_default();
        let pipeline = Self {
            source: policies
                .service("source")?
                .http_client()
                .layer(http.clone()),
            source_url: setting("SOURCE_URL")?,
            archive: Connector::new(&policies.service("archive")?)
                .s3(s3)
                .build()?,
            model: policies.service("model")?.http_client().layer(http),
            model_url: setting("MODEL_URL")?,
            graph: Graph::new(setting("NEO4J_URI")?, "neo4j", password)?,
            graph_policy: policies.service("graph")?,
        };
        // Without it, two transactions could both MERGE a new node.
        let unique = "CREATE CONSTRAINT IF NOT EXISTS FOR (r:Record) REQUIRE r.id IS UNIQUE";
        pipeline.write(query(unique)).await?;
        Ok(pipeline)
    }

    pub(crate) async fn page(&self, number: u32) -> Result<Vec<Record>, BoxError> {
        let request = Request::get(format!("{}/pages/{number}", self.source_url));
        send(&self.source, request.body(Body::empty())?).await
    }

    pub(crate) async fn load(self: Arc<Self>, record: Record) -> Result<String, BoxError> {
        self.archive(&record).await?;
        let topic = self.topic(&record).await?;
        let merge = query("MERGE (r:Record {id: $id}) SET r.text = $text, r.topic = $topic");
        let merge = merge.param("id", record.id).param("text", record.text);
        self.write(merge.param("topic", topic.as_str())).await?;
        Ok(topic)
    }

    /// Only creates, so that not even a versioned bucket keeps a second copy.
    async fn archive(&self, record: &Record) -> Result<(), BoxError> {
        let (path, json) = (
            format!("records/{}.json", record.id).into(),
            serde_json::to_vec(record)?,
        );
        match self
            .archive
            .put_opts(&path, json.into(), PutMode::Create.into())
            .await
        {
            Ok(_) => return Ok(()),
            Err(object_store::Error::AlreadyExists { .. }) => {}
            Err(error) if MaybeOwnWrite::find(&error).is_some() => {}
            Err(error) => return Err(error.into()),
        }
        // Whoever wrote this path wrote this record, but S3 also refuses for a write that then fails.
        self.archive.head(&path).await?;
        Ok(())
    }

    async fn topic(&self, record: &Record) -> Result<String, BoxError> {
        let question = json!({
            "messages": [{ "role": "user", "content": format!("Topic, in one word: {}", record.text) }],
            "max_tokens": 4,
            "temperature": 0,
        });
        let request = Request::post(format!("{}/v1/chat/completions", self.model_url))
            .header("content-type", "application/json")
            .body(question.to_string().into())?;
        let answer: Value = send(&self.model, request).await?;
        let topic = answer["choices"][0]["message"]["content"].as_str();
        Ok(topic.ok_or("the model gave no answer")?.trim().to_owned())
    }

    async fn write(&self, statement: neo4rs::Query) -> Result<(), tower_ballast::Error> {
        let statement = &statement;
        transaction::neo4j(
            self.graph_policy.call(),
            &self.graph,
            |mut txn| async move { txn.run(statement.clone()).await },
        )
        .await
    }
}

async fn send<T: DeserializeOwned>(client: &Http, request: Request<Body>) -> Result<T, BoxError> {
    let uri = request.uri().clone();
    let response = client.clone().oneshot(request).await?;
    if !response.status().is_success() {
        return Err(format!("{} answered {}", uri.path(), response.status()).into());
    }
    Ok(serde_json::from_slice(
        &response.into_body().bytes(1 << 20).await?,
    )?)
}
