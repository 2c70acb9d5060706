use crate::Server;
use crate::process::{Recipe, installed};

/// llama.cpp serving SmolLM2-135M-Instruct at `http_url()`: one slot, 512 tokens of context, no key.
#[derive(Debug)]
pub struct Llama {
    server: Server,
}

is_a_server!(Llama);

impl Llama {
    /// Starts it, and waits until the model is loaded.
    pub fn start() -> Self {
        let mut llama = Self::stopped(&[]);
        llama.restart();
        llama
    }

    /// Prepares it with further arguments. Call `launch()` to watch it load.
    pub fn stopped(args: &[&str]) -> Self {
        let mut recipe = Recipe::new(installed("llama", "bin/llama-server"));
        let addr = recipe.addr;
        recipe.args(["-m"]).args([installed("llama", "model.gguf")]);
        recipe.args(["--host", "127.0.0.1", "--port", &addr.port().to_string()]);
        recipe
            .args("--offline --no-webui -c 512 -np 1 -t 1".split(' '))
            .args(args);
        recipe.probe_url(&format!("http://{addr}/health"));
        Self {
            server: recipe.stopped(),
        }
    }
}
