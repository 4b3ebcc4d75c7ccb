"""The first six blocks of DINOv2-small (arXiv 2304.07193), with its tensors named as timm names them.

timm has this network too, but importing timm would cost each process of a job as long as importing PyTorch does.
"""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 384
_PUBLISHED_BLOCKS = 12
_BLOCKS = 6
_HEADS = 6
_PATCH = 14
_PUBLISHED_GRID = 37
_NORM_EPSILON = 1e-6


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.proj = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(tokens).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        attended = functional.scaled_dot_product_attention(query, key, value)
        return self.proj(attended.transpose(1, 2).reshape(tokens.shape))


class _Perceptron(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(WIDTH, 4 * WIDTH)
        self.fc2 = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.fc2(functional.gelu(self.fc1(tokens)))


class _LayerScale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(WIDTH))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens * self.gamma


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH, _NORM_EPSILON)
        self.attn = _Attention()
        self.ls1 = _LayerScale()
        self.norm2 = nn.LayerNorm(WIDTH, _NORM_EPSILON)
        self.mlp = _Perceptron()
        self.ls2 = _LayerScale()

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class Dinov2(nn.Module):
    """From normalised colour images, (B, 3, H, W), to the map of their patches' tokens, (B, 384, H / 14, W / 14)."""

    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + _PUBLISHED_GRID**2, WIDTH))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, WIDTH, _PATCH, _PATCH)})
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))
        self.norm = nn.LayerNorm(WIDTH, _NORM_EPSILON)

    def published_keys(self) -> set[str]:
        """The names of the whole network's tensors, with those of the blocks that are left out here."""
        in_a_block = self.blocks[0].state_dict()
        in_all_blocks = {f"blocks.{block}.{key}" for block in range(_PUBLISHED_BLOCKS) for key in in_a_block}
        return in_all_blocks | set(self.state_dict())

    def set_input_size(self, shape: tuple[int, int]) -> None:
        """Resample the published position embeddings for images with that many rows and columns."""
        positions = self.pos_embed.detach()
        grid = positions[:, 1:].reshape(1, _PUBLISHED_GRID, _PUBLISHED_GRID, WIDTH).permute(0, 3, 1, 2)
        grid = functional.interpolate(grid, [side // _PATCH for side in shape], mode="bicubic", antialias=True)
        self.pos_embed = nn.Parameter(torch.cat([positions[:, :1], grid.flatten(2).transpose(1, 2)], dim=1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = self.patch_embed["proj"](images)
        class_tokens = self.cls_token.expand(patches.shape[0], -1, -1)
        tokens = torch.cat([class_tokens, patches.flatten(2).transpose(1, 2)], dim=1) + self.pos_embed
        tokens = self.norm(self.blocks(tokens))
        return tokens[:, 1:].transpose(1, 2).reshape(patches.shape).contiguous()
