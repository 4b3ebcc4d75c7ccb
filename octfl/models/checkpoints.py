"""Fitting a checkpoint that was saved elsewhere to the names and shapes of one of our networks."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from octfl.common.errors import InputError
from octfl.common.progress import log
from octfl.common.text import printable, some
from octfl.data.grouping import distinct
from octfl.models.sources import Tensors

_USUAL_PREFIXES = ("model", "state_dict", "teacher")
_POSITIONS = "pos_embed"
_REGISTERS = ("register_tokens", "reg_token")
_CHUNKED_BLOCK = re.compile(r"(?<![^.])blocks\.(\d+)\.(\d+)\.")
_TRANSFORMERS = (
    ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("embeddings.position_embeddings", _POSITIONS),
    ("embeddings.", ""),
    ("encoder.layer", "blocks"),
    ("attention.attention.query", "attn.qkv"),
    ("attention.output.dense", "attn.proj"),
    ("intermediate.dense", "mlp.fc1"),
    ("output.dense", "mlp.fc2"),
    ("layernorm_before", "norm1"),
    ("layernorm_after", "norm2"),
    ("layernorm", "norm"),
    ("layer_scale", "ls"),
    ("lambda1", "gamma"),
)


def _from_transformers(tensors: Tensors) -> Tensors:
    """Rename a ViT's or DINOv2's tensors from transformers' layout to timm's, and join query, key and value."""
    renamed = {}
    for key, tensor in tensors.items():
        if ".key." in key or ".value." in key:
            continue
        if ".query." in key:
            names = [key.replace(".query.", part) for part in (".query.", ".key.", ".value.")]
            tensor = torch.cat([tensors[name] for name in names if name in tensors])
        for old, new in _TRANSFORMERS:
            key = key.replace(old, new)
        renamed[key] = tensor
    return renamed


def _without_chunks(tensors: Tensors) -> Tensors:
    """Number the blocks in one sequence, where they were saved in chunks, as by DINOv2's training: `blocks.1.4`."""

    def place(block: re.Match[str]) -> tuple[int, int]:
        return int(block[1]), int(block[2])

    places = sorted({place(block) for key in tensors for block in _CHUNKED_BLOCK.finditer(key)})
    return {
        _CHUNKED_BLOCK.sub(lambda block: f"blocks.{places.index(place(block))}.", key): tensor
        for key, tensor in tensors.items()
    }


def _without_prefix(tensors: Tensors, wanted: Mapping[str, torch.Tensor], source: object) -> Tensors:
    """The tensors under the prefix, perhaps empty, that leaves the most wanted names."""
    found: Counter[str] = Counter()
    for key in tensors:
        starts = [0, *(i + 1 for i, sign in enumerate(key) if sign == ".")]
        found.update(key[:start] for start in starts if key[start:] in wanted)
    most = max(found.values(), default=0)
    if 2 * most < len(wanted):  # a few names match by chance
        return tensors
    best = [prefix for prefix, count in found.items() if count == most]
    best = [prefix for prefix in best if not prefix or prefix.partition(".")[0] in _USUAL_PREFIXES] or best
    if len(best) > 1:
        raise InputError(
            f"{source} holds several networks, under {printable(some(best))} Save the one that you want on its own."
        )
    return {key.removeprefix(best[0]): tensor for key, tensor in tensors.items() if key.startswith(best[0])}


def _resampled(positions: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Position embeddings, (1, N, D), for another square grid of patches. Those of the class tokens stay."""
    from timm.layers import resample_abs_pos_embed  # slow to import

    if positions.ndim != 3 or len(shape) != 3:
        return positions
    for tokens in range(min(positions.shape[1], shape[1], 9)):
        old = math.isqrt(positions.shape[1] - tokens)
        new = math.isqrt(shape[1] - tokens)
        if (old**2 + tokens, new**2 + tokens) == (positions.shape[1], shape[1]):
            return resample_abs_pos_embed(positions.float(), [new, new], [old, old], num_prefix_tokens=tokens)
    return positions


def _of_a_larger_network(extra: list[str], uncut: Collection[str]) -> list[str]:
    """Those `extra` keys that are more blocks, or more tokens, than the network has. All its own keys fit then too."""
    block = re.compile(r"\.\d+\.")
    kinds = {block.sub(".N.", key) for key in uncut}
    return [key for key in extra if key in _REGISTERS or block.sub(".N.", key) in kinds]


def _warn_of_unused(extra: list[str], uncut: Collection[str], source: str | Path, name: str) -> None:
    parts = {key.partition(".")[0] for key in uncut}
    unused = [key for key in extra if key.partition(".")[0] in parts]
    if unused:
        shown = printable(some(unused, 3))
        log.warning("%s has no place for some tensors of %s: %s. Is it the right network?", name, source, shown)


def _misfit(found: Tensors, wanted: Mapping[str, torch.Tensor], surplus: list[str], setting: str) -> str | None:
    """The cause and the remedy, if the tensors `found` are not those of the network."""
    remedy = f"Set '{setting}' to the network that they are for, or rename the keys"
    missing = [key for key in wanted if key not in found]
    if missing:
        unknown = [key for key in found if key not in wanted]
        counterparts = [key for name in missing[:5] for key in difflib.get_close_matches(name, unknown, 1, cutoff=0)]
        others = printable(some(distinct([*counterparts, *unknown]))) or "nothing else"
        return f"{len(missing)} of its {len(wanted)} keys are missing: {some(missing)}. The file has {others}. {remedy}"
    misshapen = [key for key in wanted if found[key].shape != wanted[key].shape]
    if misshapen:
        if all("relative_position" in key for key in misshapen):
            remedy = "Set 'image_size' to the size that they were trained at, which is often in the network's name"
        shapes = [f"{key} is {list(found[key].shape)} and not {list(wanted[key].shape)}" for key in misshapen]
        return f"{some(shapes, 3)}. {remedy}"
    if surplus:
        return f"they are for a larger network, which also has {printable(some(surplus, 3))}. {remedy}"
    return None


def fitted(
    tensors: Tensors,
    wanted: Mapping[str, torch.Tensor],
    source: str | Path,
    name: str,
    setting: str,
    *,
    uncut: Collection[str] = (),
) -> Tensors:
    """The tensors of `wanted`, taken from a checkpoint that may hold more, and under other names.

    Args:
        source: Where the checkpoint is from.
        name: The network's name, which `setting` gives.
        uncut: The keys of the whole network. Other tensors among its layers are a sign of another network's file.

    Raises:
        InputError: Some are missing, have another shape, or are those of a deeper network. It names them.
    """
    if any(key.endswith("embeddings.cls_token") for key in tensors):
        tensors = _from_transformers(tensors)
    if not any(map(_CHUNKED_BLOCK.search, wanted)):
        tensors = _without_chunks(tensors)
    counters = {key: tensor for key, tensor in wanted.items() if key.endswith("num_batches_tracked")}
    wanted = {key: tensor for key, tensor in wanted.items() if key not in counters}
    found = _without_prefix(tensors, wanted, source)
    # A ViT that was fine-tuned with average pooling has its last norm under another name.
    found = {key.removeprefix("fc_"): tensor for key, tensor in found.items() if key.startswith("fc_norm.")} | found
    if _POSITIONS in wanted.keys() & found.keys() and found[_POSITIONS].shape != wanted[_POSITIONS].shape:
        found[_POSITIONS] = _resampled(found[_POSITIONS], wanted[_POSITIONS].shape)
    extra = [key for key in found if uncut and key not in uncut and not key.endswith("num_batches_tracked")]
    misfit = _misfit(found, wanted, _of_a_larger_network(extra, uncut), setting)
    if misfit:
        raise InputError(f"The weights in {source} do not fit {name}: {misfit}.")
    not_finite = [key for key in wanted if not found[key].isfinite().all()]
    if not_finite:
        raise InputError(
            f"{source} holds numbers that are not finite, in {some(not_finite, 3)}. Use another checkpoint."
        )
    _warn_of_unused(extra, uncut, source, name)
    return {key: found[key] for key in wanted} | {key: found.get(key, count) for key, count in counters.items()}
