//! The routes at which model servers compute an answer, and start no lasting work.

use http::{Method, Request};

/// The ends of those routes' paths. Whatever comes before is a base path, a version or a model's name.
#[rustfmt::skip]
const ENDINGS: &[&str] = &[
    // OpenAI, and the servers that follow it
    "/completions", "/responses", "/responses/input_tokens", "/responses/compact", "/embeddings",
    "/moderations", "/audio/speech", "/audio/transcriptions", "/audio/translations",
    "/images/generations", "/images/edits", "/images/variations",
    // Anthropic. A bare `/messages` is also how OpenAI adds to a thread.
    "/v1/messages", "/messages/count_tokens", "/v1/complete",
    // Gemini and Vertex AI. `:batchGenerateContent` and `:predictLongRunning` start jobs.
    ":generateContent", ":streamGenerateContent", ":generateAnswer", ":embedContent",
    ":batchEmbedContents", ":countTokens", ":computeTokens", ":predict", ":rawPredict", ":streamRawPredict",
    // llama.cpp, vLLM and TGI
    "/completion", "/generate", "/generate_stream", "/infill", "/embedding", "/embed", "/rerank",
    "/reranking", "/score", "/classify", "/pooling", "/tokenize", "/detokenize", "/chat_tokenize",
    "/apply-template", "/invocations", "/chat/completions/batch",
    // Ollama, whose `/api/generate` and `/api/embed` are covered above
    "/api/chat", "/api/show",
    // Triton
    "/infer", "/inference.GRPCInferenceService/ModelInfer",
];

/// Whole paths, as they are when the endpoint's own URL ends in `/v1` or `/api`.
const UNDER_A_BASE: &[&str] = &["/messages", "/complete", "/chat"];

/// Hugging Face puts the model's name last.
const HUGGING_FACE: &[&str] = &["/hf-inference/models/", "/pipeline/feature-extraction"];

/// Whether `request` asks a model server for inference, which is safe to repeat.
#[inline]
pub(crate) fn is_inference<B>(request: &Request<B>) -> bool {
    request.method() == Method::POST && is_route(request.uri().path().trim_end_matches('/'))
}

fn is_route(path: &str) -> bool {
    ENDINGS.iter().any(|ending| path.ends_with(ending))
        || UNDER_A_BASE.contains(&path)
        || HUGGING_FACE.iter().any(|part| path.contains(part))
}
