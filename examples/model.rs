//! Streams an answer from a model server that may still be starting:
//! `cargo run --example model -- http://127.0.0.1:8080`, before or after `llama-server`.

use std::io::Write;

use serde_json::{Value, json};
use tower_ballast::{BoxError, Policies};
use tower_ballast_clients::reqwest::SendThrough;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = std::env::args().nth(1).ok_or("usage: model URL")?;
    // Not needed with reqwest's default features.
    #[allow(deprecated, reason = "ring builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();

    let policies = Policies::parse("model", "preset = 'model'\nwarmup.refused = true")?;
    let model = policies.service("model")?;

    let question = json!({
        "messages": [{ "role": "user", "content": "What is the capital of France?" }],
        "max_tokens": 8,
        "temperature": 0,
        "stream": true,
    });
    let request = reqwest::Client::new()
        .post(server + "/v1/chat/completions")
        .json(&question);
    let mut answer = request.send_through(&model).await?.error_for_status()?;

    let mut unread = Vec::new();
    while let Some(chunk) = answer.chunk().await? {
        unread.extend_from_slice(&chunk);
        while let Some(end) = unread.iter().position(|byte| *byte == b'\n') {
            let line: Vec<u8> = unread.drain(..=end).collect();
            print_token(line.trim_ascii())?;
        }
    }
    println!();
    Ok(())
}

fn print_token(line: &[u8]) -> Result<(), BoxError> {
    let Some(data) = line
        .strip_prefix(b"data: ")
        .filter(|data| *data != b"[DONE]")
    else {
        return Ok(());
    };
    let event: Value = serde_json::from_slice(data)?;
    // Once a stream has begun under 200, its errors are the reader's to find.
    if let Some(error) = event.get("error") {
        return Err(format!("the model failed: {error}").into());
    }
    print!(
        "{}",
        event["choices"][0]["delta"]["content"]
            .as_str()
            .unwrap_or_default()
    );
    Ok(std::io::stdout().flush()?)
}
