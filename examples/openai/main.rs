//! async-openai with a policy in place of its own retries. In this folder:
//! `OPENAI_API_KEY=… cargo run -- http://127.0.0.1:8080/v1 MODEL`.

use async_openai::Client;
use async_openai::config::OpenAIConfig;
use async_openai::middleware::HttpRequestFactory;
use async_openai::types::chat::{
    ChatCompletionRequestUserMessage, CreateChatCompletionRequestArgs,
};
use tower::{ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::{BoxError, Policies};
use tower_ballast_clients::reqwest::Ballast;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let mut args = std::env::args().skip(1);
    let (url, model) = args.next().zip(args.next()).ok_or("usage: URL MODEL")?;
    let policy = Policies::parse("model", "preset = 'model'")?.service("model")?;
    let client = reqwest::Client::builder().retry(reqwest::retry::never());

    // async-openai puts its key on each request, so the client has no headers of its own.
    let ballast = Ballast::new(&policy).without_default_headers();
    let stack = ServiceBuilder::new()
        .layer(ballast)
        .service(client.build()?);
    let send = service_fn(move |request: HttpRequestFactory| {
        let stack = stack.clone();
        async move { Ok::<_, BoxError>(stack.oneshot(request.build().await?).await?) }
    });
    let config = OpenAIConfig::new().with_api_base(url);
    let openai = Client::with_config(config).with_http_service(send);

    let question = ChatCompletionRequestUserMessage::from("What is the capital of France?");
    let request = CreateChatCompletionRequestArgs::default()
        .model(model)
        .messages([question.into()])
        .max_completion_tokens(16_u32)
        .build()?;
    for choice in openai.chat().create(request).await?.choices {
        println!("{}", choice.message.content.unwrap_or_default());
    }
    Ok(())
}
