"""SigLIP (Zhai et al. 2023) as a labeller: embeddings of phrases and of image regions.

SigLIP ends in attention pooling over its tokens. If a region's tokens are averaged uniformly
instead, the pooling head's other layers project the mean into the text embedding space. So one
forward pass embeds every region.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptserve.core.arrays import Array
from conceptserve.models.loaders.base import model_build_context

_PROMPT_TEMPLATE = "a photo of {}."
_WEIGHT_OPTIONS = {"use_safetensors": True, "dtype": torch.float32}


def _load_pretrained(component_class: Any, directory: Path, **options: Any) -> Any:
    """Load a SigLIP component from `directory`, with transformers' logging suppressed."""
    from transformers.utils import logging

    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with model_build_context:
            return component_class.from_pretrained(directory, trust_remote_code=False, **options)
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


class RegionEncoder(nn.Module):
    """Maps uint8 RGB images to unit embeddings: the whole image's, then each cell's, row by row."""

    def __init__(
        self, directory: Path, grid_size: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        from transformers import SiglipVisionModel

        super().__init__()
        self.vision = _load_pretrained(SiglipVisionModel, directory, **_WEIGHT_OPTIONS).eval()
        side = self.vision.config.image_size // self.vision.config.patch_size
        tokens = torch.eye(side * side).reshape(-1, side, side)
        self.pooling = nn.Buffer(functional.adaptive_avg_pool2d(tokens, grid_size).flatten(1).T)
        self.mean = nn.Buffer(255 * torch.tensor(mean)[:, None, None])
        self.std = nn.Buffer(255 * torch.tensor(std)[:, None, None])

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.vision((pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std)
        head = self.vision.head
        # The last third of the attention's input projection is the value projection.
        weight, bias = head.attention.in_proj_weight, head.attention.in_proj_bias
        pooled = self.pooling @ outputs.last_hidden_state
        values = functional.linear(pooled, weight.chunk(3)[2], bias.chunk(3)[2])
        regions = head.attention.out_proj(values)
        regions = regions + head.mlp(head.layernorm(regions))
        return functional.normalize(torch.cat([outputs.pooler_output[:, None], regions], 1), dim=2)


class TextEncoder:
    """Maps phrases to unit embeddings."""

    def __init__(self, directory: Path) -> None:
        from transformers import AutoTokenizer, SiglipTextModel

        self._tokenizer: Any = _load_pretrained(AutoTokenizer, directory)
        self._model = _load_pretrained(SiglipTextModel, directory, **_WEIGHT_OPTIONS).eval()

    def __call__(self, phrases: Sequence[str]) -> Array:
        # SigLIP was trained on lower-case text at full length, and reads the last token.
        tokens = self._tokenizer(
            [_PROMPT_TEMPLATE.format(phrase).lower() for phrase in phrases],
            padding="max_length",
            truncation=True,
            max_length=self._model.config.max_position_embeddings,
            return_tensors="pt",
        )
        with torch.inference_mode():
            embeddings = self._model(input_ids=tokens["input_ids"]).pooler_output
        return np.asarray(functional.normalize(embeddings, dim=1))
