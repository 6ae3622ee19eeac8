"""A ViT on a feature map. Its parameters are named as in timm, whose weights it can load."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunet_mamba.layers.level import resize


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"the Transformer's width, {width}, must be a multiple of its {heads} heads")
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = SelfAttention(width, heads)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(width, 4 * width),
                act=nn.GELU(),
                drop1=nn.Dropout(dropout),
                fc2=nn.Linear(4 * width, width),
                drop2=nn.Dropout(dropout),
            )
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.attn(self.norm1(tokens))
        return tokens + self.mlp(self.norm2(tokens))


class Transformer(nn.Module):
    """The position table has a fixed size and is resized to the grid, so weights carry over between patch sizes."""

    def __init__(self, dimensions: int, width: int, depth: int, heads: int, dropout: float) -> None:
        super().__init__()
        grid = (14, 14) if dimensions == 2 else (8, 14, 14)
        self.positions = nn.Parameter(0.02 * torch.randn(1, width, *grid))
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(TransformerLayer(width, heads, dropout) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        # Adding the float32 positions keeps the residual stream in float32.
        tokens = (x + resize(self.positions, x.shape[2:])).flatten(2).mT.contiguous()
        return self.norm(self.blocks(self.dropout(tokens))).mT.unflatten(2, x.shape[2:]).to(x.dtype)
