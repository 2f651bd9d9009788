"""Downloads SmolLM3 and converts it to GGUF. Runs in a separate virtual environment."""

import json
import re
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - registers BF16 with numpy
import numpy
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

# llama.cpp infers the tool call format from the chat template, and this template omits calls.
_END_OF_TURN = """lstrip("\\n") + "<|im_end|>\\n" -}}"""
_CALLS_AND_END_OF_TURN = """lstrip("\\n") -}}
{%- for call in message.tool_calls or [] -%}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
{{- call.function.arguments | tojson + '}\\n</tool_call>' -}}
{%- endfor -%}
{{- "<|im_end|>\\n" -}}"""


def convert_model(repository: str, target: Path) -> None:
    def download_file(name: str) -> Path:
        return Path(hf_hub_download(repository, name, local_dir=target.parent / "source"))

    config, tokenizer, index = (
        json.loads(download_file(f"{name}.json").read_bytes())
        for name in ("config", "tokenizer", "model.safetensors.index")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, "smollm3")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    added = tokenizer["added_tokens"]
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    tokens = sorted(vocabulary, key=vocabulary.get)
    types = {
        token["content"]: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for token in added
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smaug-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    template = download_file("chat_template.jinja").read_text(encoding="utf-8")
    template = re.sub(r"\s*{% (?:end)?generation %}", "", template)
    writer.add_chat_template(template.replace(_END_OF_TURN, _CALLS_AND_END_OF_TURN))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.SMOLLM3, config["num_hidden_layers"])
    shards = sorted(set(index["weight_map"].values()))
    for name, stored in (tensor for shard in shards for tensor in load_file(download_file(shard)).items()):
        weights = stored.astype(numpy.float32)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp's RoPE pairs adjacent dimensions
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        gguf_name = names.get_name(name, try_suffixes=(".weight",))
        if weights.ndim == 1:
            writer.add_tensor(gguf_name, weights)
        else:
            kind = gguf.GGMLQuantizationType["Q8_0" if "embed" in name else "Q4_0"]
            writer.add_tensor(gguf_name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert_model(sys.argv[1], Path(sys.argv[2]))
