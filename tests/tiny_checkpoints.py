"""Small random encoders, saved in the layouts of the published checkpoints."""

import json
import re

import numpy as np
import safetensors.torch
import torch

SIZES = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "conv_dim": [16] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
    "attn_implementation": "eager",
}
LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}


def to_fairseq_state_dict(model, position):
    """The tensors under fairseq's keys, derived from its module tree, independently of the loader's table."""
    tensors = {}

    def add_module(name, module):
        tensors.update({f"{name}.{key}": tensor for key, tensor in module.state_dict().items()})

    for index, layer in enumerate(model.feature_extractor.conv_layers):
        add_module(f"feature_extractor.conv_layers.{index}.0", layer.conv)
        if hasattr(layer, "layer_norm"):
            suffix = "2.1" if isinstance(layer.layer_norm, torch.nn.LayerNorm) else "2"
            add_module(f"feature_extractor.conv_layers.{index}.{suffix}", layer.layer_norm)
    add_module("layer_norm", model.feature_projection.layer_norm)
    add_module("post_extract_proj", model.feature_projection.projection)
    convolution = model.encoder.pos_conv_embed.conv
    normed = convolution.parametrizations.weight
    tensors |= {f"{position}.bias": convolution.bias, f"{position}.weight_g": normed.original0}
    tensors |= {f"{position}.weight_v": normed.original1, "mask_emb": model.masked_spec_embed}
    add_module("encoder.layer_norm", model.encoder.layer_norm)
    for index, block in enumerate(model.encoder.layers):
        prefix, attention = f"encoder.layers.{index}", block.attention
        for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
            add_module(f"{prefix}.self_attn.{projection}", getattr(attention, projection))
        add_module(f"{prefix}.self_attn_layer_norm", block.layer_norm)
        add_module(f"{prefix}.fc1", block.feed_forward.intermediate_dense)
        add_module(f"{prefix}.fc2", block.feed_forward.output_dense)
        add_module(f"{prefix}.final_layer_norm", block.final_layer_norm)
        if hasattr(attention, "gru_rel_pos_linear"):
            add_module(f"{prefix}.self_attn.grep_linear", attention.gru_rel_pos_linear)
            tensors[f"{prefix}.self_attn.grep_a"] = attention.gru_rel_pos_const
        if hasattr(attention, "rel_attn_embed"):
            add_module(f"{prefix}.self_attn.relative_attention_bias", attention.rel_attn_embed)
    return {name: tensor.detach() for name, tensor in tensors.items()}


def perturb_weights(model):
    """Add noise, since norm layers are initialized to the identity, which would hide swapped tensors."""
    for name, weight in model.eval().requires_grad_(False).named_parameters():
        weight += torch.randn_like(weight) * (0.2 if weight.dim() == 1 or "rel" in name else 0.03)
    return model


def write_whisper(directory):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_layers": 3, "encoder_ffn_dim": 24, "decoder_layers": 1, "decoder_ffn_dim": 8}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    model = perturb_weights(hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes, **heads)))
    model.save_pretrained(directory / "whisper")
    return {"whisper": (directory / "whisper", model)}


def write_checkpoints(directory):
    import transformers as hf

    def build_model(cls, blocks, **options):
        return perturb_weights(cls(cls.config_class(num_hidden_layers=blocks, **SIZES, **options)))

    torch.manual_seed(0)
    checkpoints = {}
    for name, model in {
        "hubert": build_model(hf.HubertModel, 10),
        "wav2vec2": build_model(hf.Wav2Vec2ForCTC, 10),
        "wav2vec2-large": build_model(hf.Wav2Vec2Model, 9, conv_bias=True, **LARGE),
        "wavlm": build_model(hf.WavLMModel, 10),
        "zerosyl": build_model(hf.WavLMModel, 23, **LARGE),
    }.items():
        model.save_pretrained(directory / name)
        checkpoints[name] = directory / name, model.base_model
    (directory / "wav2vec2" / "preprocessor_config.json").write_text(json.dumps({"do_normalize": True}))

    def save_checkpoint(name, filename, content, model):
        torch.save(content, directory / filename)
        checkpoints[name] = directory / filename, model

    sylber = build_model(hf.HubertModel, 9)
    old_names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
    tensors = {re.sub("parametrizations.*", lambda m: old_names[m[0]], k): v for k, v in sylber.state_dict().items()}
    save_checkpoint("sylber", "sylber.ckpt", tensors, sylber)

    wavlm = checkpoints["zerosyl"][1]
    save_checkpoint(
        "wavlm-fairseq",
        "WavLM-Large.pt",
        {"cfg": {"normalize": True}, "model": to_fairseq_state_dict(wavlm, "encoder.pos_conv.0")},
        wavlm,
    )

    grounded = build_model(hf.HubertModel, 12)
    tensors = to_fairseq_state_dict(grounded, "pos_conv.0")
    tensors["cls_token"] = grounded.cls_token = torch.randn(1, 1, 128)
    prefixed = {f"audio_encoder.{name}": tensor for name, tensor in tensors.items()} | {"trm.cls_token": torch.zeros(3)}
    save_checkpoint(
        "vg-hubert", "vg-hubert-syllable.pth", {"dual_encoder": prefixed, "indices": np.arange(5)}, grounded
    )
    save_checkpoint("vg-hubert-word", "vg-hubert-word.pth", {"audio_encoder": tensors}, grounded)

    distilled = build_model(hf.HubertModel, 12)
    tensors = {f"speech_model.{name}": tensor for name, tensor in distilled.state_dict().items()}
    tensors["cls_token"] = distilled.cls_token = torch.randn(128)
    save_checkpoint(
        "sd-hubert", "sdhubert_base.pt", {"config": {}, "state_dict": tensors | {"center": torch.zeros(3)}}, distilled
    )

    hubert = checkpoints["hubert"][1]
    hubert.config.save_pretrained(directory / "s5-hubert")
    tensors = {f"hubert.{name}": tensor for name, tensor in hubert.state_dict().items()}
    safetensors.torch.save_file(tensors, directory / "s5-hubert" / "model.safetensors")
    checkpoints["s5-hubert"] = directory / "s5-hubert", hubert
    return checkpoints
