"""Real architectures at small random sizes, each with a function that gives a batch's loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

Built = tuple[nn.Module, Callable[[], torch.Tensor]]

WORDS = 50
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
TEXT = {**SIZES, "vocab_size": WORDS}
SEQ2SEQ = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
} | {"d_model": 16, "vocab_size": WORDS}


def _tokens(length: int = 8) -> torch.Tensor:
    return torch.randint(4, WORDS, (3, length))


def _text() -> dict[str, Any]:
    tokens, mask = _tokens(), torch.ones(3, 8, dtype=torch.long)
    mask[0, 6:] = 0
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def _images() -> dict[str, Any]:
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}


def _built(model: nn.Module, batch: Callable[[], dict[str, Any]]) -> Built:
    model.train()
    return model, lambda: model(**batch()).loss


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 16), nn.Linear(32, WORDS)
        self.lstm = nn.LSTM(16, 16, 2, batch_first=True, bidirectional=True, dropout=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.head(self.lstm(self.embedding(tokens))[0]).mT, tokens)


def _lstm() -> Built:
    model = Tagger()
    return model, lambda: model(_tokens())


def _wav2vec2() -> Built:
    convolutions = {"conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 4)}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = hf.Wav2Vec2Config(
        **TEXT, **convolutions, **positions, layerdrop=0.0, mask_time_length=2
    )
    return _built(
        hf.Wav2Vec2ForCTC(config),
        lambda: {"input_values": torch.randn(3, 400), "labels": _tokens(4)},
    )


def _whisper() -> Built:
    special = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
    )
    config = hf.WhisperConfig(**SEQ2SEQ, **special, num_mel_bins=8, max_source_positions=10)
    model = hf.WhisperForConditionalGeneration(config)
    return _built(model, lambda: {"input_features": torch.randn(3, 8, 20), "labels": _tokens(4)})


def _t5() -> Built:
    config = hf.T5Config(
        vocab_size=WORDS,
        d_model=16,
        d_kv=8,
        d_ff=32,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return _built(hf.T5ForConditionalGeneration(config), _text)


def _mixtral() -> Built:
    config = hf.MixtralConfig(
        **TEXT, num_key_value_heads=1, num_local_experts=4, output_router_logits=True
    )
    return _built(hf.MixtralForCausalLM(config), _text)


def _resnet() -> Built:
    config = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    return _built(hf.ResNetForImageClassification(config), _images)


def _convnext() -> Built:
    config = hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
    return _built(hf.ConvNextForImageClassification(config), _images)


def _swin() -> Built:
    config = hf.SwinConfig(
        image_size=16, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    )
    return _built(hf.SwinForImageClassification(config), _images)


ARCHITECTURES: dict[str, Callable[[], Built]] = {
    "bert": lambda: _built(hf.BertForMaskedLM(hf.BertConfig(**TEXT)), _text),
    "gpt2": lambda: _built(hf.GPT2LMHeadModel(hf.GPT2Config(**TEXT)), _text),
    "llama": lambda: _built(hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)), _text),
    "mixtral": _mixtral,
    "t5": _t5,
    "bart": lambda: _built(hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)), _text),
    "vit": lambda: _built(
        hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=8)), _images
    ),
    "resnet": _resnet,
    "convnext": _convnext,
    "swin": _swin,
    "wav2vec2": _wav2vec2,
    "whisper": _whisper,
    "lstm": _lstm,
}
