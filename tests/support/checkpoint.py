"""A checkpoint with no weights, for the scripted worker: ChatML, with the wrong EOS in all its files."""

import json
from copy import deepcopy
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers.processors import TemplateProcessing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TEMPLATE = (Path(__file__).parent / "chatml_with_tools.jinja").read_text()
SPECIAL = ["</s>", "<|user|>", "<|assistant|>", "<reserved_106>", "<reserved_107>"]
VISIBLE = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@cache
def tokenizer():
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(MODEL, eos_token="<|endoftext|>")
    loaded.add_tokens(SPECIAL, special_tokens=True)
    loaded.add_tokens(VISIBLE)
    loaded.chat_template = TEMPLATE
    return loaded


def write_checkpoint(folder, *, context=8192, template=True, adds_bos=False):
    saved = deepcopy(tokenizer())
    if adds_bos:
        bos = (saved.bos_token, saved.bos_token_id)
        saved.backend_tokenizer.post_processor = TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    saved.save_pretrained(folder)
    if not template:
        (folder / "chat_template.jinja").unlink()
    return write_config(
        folder, max_position_embeddings=context, vocab_size=len(saved), eos_token_id=saved.eos_token_id
    )


def write_config(folder, **fields):
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def write_adapter(folder):
    """A LoRA adapter that fits the checkpoint, and changes nothing."""
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}')
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    weights = {name.format("A"): np.zeros((8, 64), "f4"), name.format("B"): np.zeros((64, 8), "f4")}
    save_file(weights, folder / "adapter_model.safetensors")
    return folder


def prompt_ids(messages, template=None, **arguments):
    """What stock vLLM builds from these messages, worked out without it or us."""
    arguments.setdefault("add_generation_prompt", not arguments.get("continue_final_message"))
    text = tokenizer().apply_chat_template(messages, chat_template=template, tokenize=False, **arguments)
    return tokenizer().encode(text, add_special_tokens=False)
