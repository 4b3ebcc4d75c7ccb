import argparse
import re
import shutil

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import octfl
from octfl.models.checkpoints import fitted
from octfl.models.sources import read_tensors
from octfl.models.trunk_weights import trunk_weights


@pytest.fixture(scope="module")
def vit():
    return timm.create_model("test_vit", num_classes=0, img_size=32).state_dict()


def fit(tensors, wanted, **options):
    return fitted(tensors, wanted, "file.pth", "timm:test_vit", "backbone", **options)


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


def test_a_training_scripts_checkpoint_gives_up_its_nested_and_prefixed_model(vit, tmp_path):
    stale = {key: tensor + 1 for key, tensor in vit.items()}
    model = under("module.", vit) | {"module.decoder_embed.weight": torch.ones(3)}
    torch.save({"model_ema": stale, "model": model, "epoch": 9, "args": argparse.Namespace(lr=1)}, tmp_path / "a.pth")
    torch.testing.assert_close(fit(read_tensors(tmp_path / "a.pth"), vit), dict(vit))


class CopiesAFile:
    def __init__(self, source, target):
        self.arguments = str(source), str(target)

    def __reduce__(self):
        return shutil.copyfile, self.arguments


def test_whatever_is_saved_beside_the_tensors_is_passed_over_and_never_run(vit, tmp_path):
    others = [np.float64(0.001), np.int32(3), np.arange(3), tmp_path, CopiesAFile(__file__, tmp_path / "ran")]
    torch.save({"teacher": under("backbone.", vit), "optimizer": {"lr": others}}, tmp_path / "a.pth")
    torch.testing.assert_close(fit(read_tensors(tmp_path / "a.pth"), vit), dict(vit))
    assert not (tmp_path / "ran").exists()


def test_a_whole_pickled_network_is_refused_by_its_class(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "a.pth")
    with pytest.raises(octfl.InputError, match=r"torch.nn.modules.linear.Linear.*state_dict"):
        read_tensors(tmp_path / "a.pth")


@pytest.mark.parametrize("chunked", [lambda n: f"{n // 2}.{n}", lambda n: f"{n // 2}.{n % 2}"])
def test_blocks_that_were_saved_in_chunks_are_put_in_sequence(chunked, vit):
    saved = {re.sub(r"(?<=blocks\.)\d+", lambda n: chunked(int(n[0])), key): tensor for key, tensor in vit.items()}
    torch.testing.assert_close(fit(under("teacher.backbone.", saved), vit), dict(vit))


def test_blocks_under_an_unknown_name_are_shown_beside_ours(vit):
    with pytest.raises(octfl.InputError, match=r"blocks\.0\.norm1\.weight.*The file has.*net\.layers\.0\.norm1"):
        fit({f"net.{key.replace('blocks', 'layers')}": tensor for key, tensor in vit.items()}, vit)


def test_two_networks_in_one_file_are_not_chosen_between(vit):
    with pytest.raises(octfl.InputError, match=r"several networks, under encoder_q\., encoder_k\."):
        fit(under("encoder_q.", vit) | under("encoder_k.", vit), vit)


def test_position_embeddings_are_resampled_and_the_class_token_stays():
    positions = torch.tensor([7.0] + [-1] * 8 + [1] * 8).view(1, 17, 1)
    found = fit({"pos_embed": positions}, {"pos_embed": torch.zeros(1, 5, 1)})["pos_embed"].flatten()
    assert found[0] == 7
    value = (2 * 0.8672 - 0.2266 + 0.0703) / (2 * 0.8672 + 0.2266 - 0.0703)  # the cubic kernel at ¼, ¼, ¾ and 1¼
    assert found[1:].tolist() == pytest.approx([-value, -value, value, value], abs=1e-3)


def test_a_vit_in_transformers_layout_is_renamed_and_joined(caplog):
    layer, number = "vit.encoder.layer.0.", lambda value: torch.tensor([float(value)])
    names = ["attention.attention.value", "attention.attention.key", "attention.attention.query"]
    names += ["attention.output.dense", "intermediate.dense", "output.dense", "layernorm_before", "layernorm_after"]
    tensors = {f"{layer}{name}.bias": number(i) for i, name in enumerate(names)}
    tensors |= {"vit.embeddings.cls_token": number(8), "vit.layernorm.bias": number(9), "classifier.bias": number(10)}
    parts = {"attn.qkv": [2, 1, 0], "attn.proj": [3], "mlp.fc1": [4], "mlp.fc2": [5], "norm1": [6], "norm2": [7]}
    expected = {f"blocks.0.{part}.bias": v for part, v in parts.items()} | {"cls_token": [8], "norm.bias": [9]}

    found = fit(tensors, {key: torch.zeros(len(values)) for key, values in expected.items()}, uncut=expected)

    assert not caplog.text
    assert {key: tensor.tolist() for key, tensor in found.items()} == expected


def test_a_mismatch_names_the_keys(vit, caplog):
    renamed = {key.replace("blocks.1.norm2", "blocks.1.ln2"): tensor for key, tensor in vit.items()}
    with pytest.raises(octfl.InputError, match=r"2 of .* missing: blocks.1.norm2.weight, blocks.1.norm2.bias.*1.ln2"):
        fit(renamed, vit)
    with pytest.raises(octfl.InputError, match=r"norm.bias is \[3\] and not \[64\]"):
        fit(vit | {"norm.bias": torch.zeros(3)}, vit)
    fit(vit | {"blocks.0.adapter.bias": torch.zeros(64), "head.bias": torch.zeros(2)}, vit, uncut=vit)
    assert "no place for some tensors of file.pth: blocks.0.adapter.bias. Is it" in caplog.text
    with pytest.raises(octfl.InputError, match="Set 'image_size' to the size that they were trained at"):
        fit({"relative_position_bias_table": torch.zeros(169, 3)}, {"relative_position_bias_table": torch.zeros(81, 3)})


@pytest.mark.parametrize("trunk", ["resnet18-lite", "timm:resnet18"])
def test_a_deeper_networks_file_is_refused_though_every_wanted_key_fits(trunk, tmp_path):
    with torch.device("meta"):
        shapes = timm.create_model("resnet34").state_dict()
    save_file({key: torch.zeros(t.shape) for key, t in shapes.items()}, tmp_path / "a.safetensors")
    with pytest.raises(octfl.InputError, match=r"larger network, which also has layer1\.2\."):
        trunk_weights(trunk, tmp_path / "a.safetensors")


def test_register_tokens_are_not_dropped_without_a_word(vit):
    with pytest.raises(octfl.InputError, match="also has register_tokens"):
        fit(vit | {"register_tokens": torch.zeros(1, 4, 64)}, vit, uncut=vit)
