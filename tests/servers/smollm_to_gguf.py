"""Downloads SmolLM2-135M-Instruct and saves it as the GGUF file named by the one argument.

llama.cpp's own converter needs PyTorch and is not packaged. This handles one model only: a Llama
network with bfloat16 weights and a byte-level BPE vocabulary.
"""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]

Weights = NDArray[np.float32]


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def read_tensors(path: Path) -> Iterator[tuple[str, Weights]]:
    """A safetensors file is a length, a JSON index of that length, then the data."""
    with path.open("rb") as file:
        (index_length,) = struct.unpack("<Q", file.read(8))
        index = json.loads(file.read(index_length))
        index.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in index.items():
            if entry["dtype"] != "BF16":
                sys.exit(f"{name} is {entry['dtype']}; only BF16 is handled")
            begin, end = entry["data_offsets"]
            file.seek(data_start + begin)
            # A bfloat16 is the upper half of a float32.
            halves = np.zeros(((end - begin) // 2, 2), dtype="<u2")
            halves[:, 1] = np.frombuffer(file.read(end - begin), dtype="<u2")
            yield name, halves.view("<f4").reshape(entry["shape"])


def interleave_rotary_rows(weights: Weights, heads: int) -> Weights:
    """Hugging Face rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    head_size = len(weights) // heads
    half = head_size // 2
    order = [
        head * head_size + row + offset
        for head in range(heads)
        for row in range(half)
        for offset in (0, half)
    ]
    return weights[order]


def add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    tokens = {number: text for text, number in tokenizer["model"]["vocab"].items()}
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([tokens[number] for number in range(len(tokens))])
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in read_tensors(folder / "model.safetensors"):
        if name.endswith("q_proj.weight"):
            weights = interleave_rotary_rows(weights, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            weights = interleave_rotary_rows(weights, config["num_key_value_heads"])
        # llama.cpp wants the one-dimensional norms in full precision.
        precision = np.float32 if weights.ndim == 1 else np.float16
        writer.add_tensor(gguf_names.get_name(name, [".weight"]), weights.astype(precision))


def convert(output: Path) -> None:
    folder = [Path(hf_hub_download(MODEL, name)) for name in FILES][0].parent
    config = read_json(folder / "config.json")
    writer = gguf.GGUFWriter(output, "llama")
    add_shape(writer, config)
    add_vocabulary(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]))
