"""Running a model on pixels, for its logits and the layers that concepts are read from.

Parallel branches, such as an ensemble's members, form one joint layer: each branch's grid is
aligned with the image, repeated up to the finest grid, and concatenated along the channels.
"""

import copy
import itertools
import math
import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from conceptserve.core.arrays import as_batch, as_tensor
from conceptserve.core.errors import ModelError
from conceptserve.images.preprocessing.config import Preprocessing
from conceptserve.models.execution import hooks
from conceptserve.models.execution.scores import compute_logits
from conceptserve.models.spec import Branch, Layer, Split, create_probe_pixels

# A bake holds channels × channels matrices, and stores the layer of every image.
_MAX_CHANNELS = 8192
_MAX_VALUES = 2**22
_QUADRANTS = tuple(itertools.product((0, 1), repeat=2))


def normalize_pixels(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Convert uint8 `pixels`, (batch, height, width, channels), to a channels-first model input."""
    mean_std = _stack_mean_std(preprocessing).to(pixels.device)
    return _apply_normalization(pixels, mean_std, preprocessing.channel_order)


def create_probe_inputs(preprocessing: Preprocessing) -> Tensor:
    """Return two normalized probe images, of shape (2, channels, height, width)."""
    return normalize_pixels(torch.from_numpy(create_probe_pixels(preprocessing)), preprocessing)


def _stack_mean_std(preprocessing: Preprocessing) -> Tensor:
    return torch.tensor([preprocessing.mean, preprocessing.std]).view(2, -1, 1, 1)


def _apply_normalization(pixels: Tensor, mean_std: Tensor, channel_order: str) -> Tensor:
    images = (pixels.permute(0, 3, 1, 2).float() / 255 - mean_std[0]) / mean_std[1]
    return (images.flip(1) if channel_order == "bgr" else images).contiguous()


def as_grid(output: Tensor, layer: Layer) -> Tensor:
    return as_tensor(layer.as_grid(as_batch(output)))


class FeatureExtractor(nn.Module):
    """Runs a model on pixels, and returns the outputs of the split's layers with the logits.

    It uses forward hooks, which work on any model, whereas torch.fx must be able to trace it.
    The hooks are on the model while it runs, so only one thread may run it at a time.
    Without `with_head`, `forward` omits the logits, so that a traced copy ends at the layer.
    """

    def __init__(
        self, model: nn.Module, preprocessing: Preprocessing, split: Split, with_head: bool = True
    ) -> None:
        super().__init__()
        self.model, self.split, self._with_head = model, split, with_head
        # A buffer moves to the device with the model. A CUDA graph could not record the copy.
        self.mean_std = nn.Buffer(_stack_mean_std(preprocessing))
        self._channel_order = preprocessing.channel_order
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        """Return a converted graph's outputs. The layer's is a grid only if the head is linear."""
        if self.split.branches:
            raise ValueError("its explained layer joins several branches, which needs PyTorch")
        logits, output, early_features = self.run(pixels, differentiable=False)
        if self.split.linear_head:
            output = as_grid(output, self.split.layer)
        return (logits, output, *early_features) if self._with_head else (output, *early_features)

    def run(self, pixels: Tensor, *, differentiable: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the logits, the layer's output, and a list that holds any early features.

        With `differentiable`, autograd records everything after the layer.
        """
        split, explained = self.split, self.split.explained_layers
        outputs: dict[Layer, Tensor] = {}
        joint = None
        if differentiable and split.branches:
            # The branches run in turn, so their concatenation cannot be the autograd leaf. This
            # zero tensor is added to them instead, and takes their values afterwards.
            shape = (pixels.shape[0], *split.layer.grid, split.layer.channels)
            joint = torch.zeros(shape, device=pixels.device, requires_grad=True)

        def record_output(layer: Layer, output: Tensor) -> Tensor:
            outputs[layer] = output
            # Each result is a copy, since an in-place operation must not reach the recorded output.
            if not differentiable or layer not in explained:
                return output.clone()
            outputs[layer] = output = hooks.stop_gradient(output)
            if joint is None:
                return output.requires_grad_().clone()
            return output + extract_branch(joint, split.branches, explained.index(layer), output)

        norm_hooks = hooks.create_norm_hooks(self.model, split) if differentiable else []
        layers = (*explained, *split.early_layers)
        layer_hooks = hooks.replace_layer_outputs(self.model, layers, record_output)
        with hooks.register_hooks(norm_hooks), layer_hooks:
            images = _apply_normalization(pixels, self.mean_std, self._channel_order)
            logits = compute_logits(lambda: self.model(images), split, images.shape[0])
        early_features = [self._pool_to_map(outputs[layer], layer) for layer in split.early_layers]
        output = outputs[explained[0]]
        if split.branches:
            branch_outputs = [outputs[branch] for branch in split.branches]
            output = join_branches(branch_outputs, split.branches, split.layer.grid)
        if joint is not None:
            joint.data.copy_(output)
            output = joint
        return logits, output, [torch.cat(early_features, dim=3)] if early_features else []

    def get_head_weights(self) -> Tensor | None:
        """Return the head's weights, (classes, channels), or None if the head is not linear."""
        if not self.split.linear_head:
            return None
        head = hooks.get_submodule(self.model, self.split.linear_head)
        weights = head.get_parameter("weight").detach().flatten(1)
        return torch.cat([-weights, weights]) if self.split.mirrored else weights

    def _pool_to_map(self, output: Tensor, layer: Layer) -> Tensor:
        grid = as_grid(output.detach(), layer)
        if layer.grid == self.split.map_grid:
            return grid
        planes, (rows, columns) = grid.permute(0, 3, 1, 2), self.split.map_grid
        if layer.grid == (2 * rows, 2 * columns):  # OpenVINO's adaptive pooling is slow.
            return functional.avg_pool2d(planes, 2).permute(0, 2, 3, 1)
        return functional.adaptive_avg_pool2d(planes, (rows, columns)).permute(0, 2, 3, 1)


def replicate_module[M: nn.Module](module: M) -> M:
    """Return a deep copy of `module` that shares its parameters and buffers."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


class ReplicaPool[M: nn.Module]:
    """Gives each concurrent caller a replica, and calls `create_replica` when none is idle.

    A module holds hooks and other state while it runs, so each thread needs its own copy.
    """

    def __init__(self, create_replica: Callable[[], M]) -> None:
        self._create_replica = create_replica
        self._idle: queue.SimpleQueue[M] = queue.SimpleQueue()

    @contextmanager
    def acquire_replica(self) -> Iterator[M]:
        try:
            replica = self._idle.get_nowait()
        except queue.Empty:
            replica = self._create_replica()
        try:
            yield replica
        finally:
            self._idle.put(replica)


def _align_branch(output: Tensor, branch: Branch) -> Tensor:
    """Return a branch's output as (batch, rows, columns, channels), oriented as the image is."""
    grid = as_grid(output, branch)
    grid = grid.transpose(1, 2) if branch.transposed else grid
    return grid.flip(branch.flipped_axes) if branch.flipped_axes else grid


def join_branches(
    outputs: Sequence[Tensor], branches: Sequence[Branch], grid_size: tuple[int, int]
) -> Tensor:
    """Return the joint layer, of shape (batch, *grid_size, total channels)."""
    grids = []
    for output, branch in zip(outputs, branches, strict=True):
        grid = _align_branch(output, branch)
        for axis, length in enumerate(grid_size, start=1):
            if grid.shape[axis] != length:
                grid = grid.index_select(axis, _get_source_indices(grid.shape[axis], length, grid))
        grids.append(grid)
    return torch.cat(grids, dim=3)


def extract_branch(
    joint: Tensor, branches: Sequence[Branch], index: int, branch_output: Tensor
) -> Tensor:
    """Invert `join_branches` for one branch, whose output has the shape of `branch_output`.

    Tokens that are not on the grid, such as a class token, are zero.
    """
    branch = branches[index]
    grid = joint.narrow(3, sum(previous.channels for previous in branches[:index]), branch.channels)
    for axis, length in enumerate(branch.aligned_grid, start=1):
        if grid.shape[axis] != length:
            sources = _get_source_indices(length, grid.shape[axis], grid)
            copies = (sources[:, None] == torch.arange(length, device=grid.device)).to(grid.dtype)
            grid = (grid.movedim(axis, -1) @ (copies / copies.sum(0))).movedim(-1, axis)
    grid = grid.flip(branch.flipped_axes) if branch.flipped_axes else grid
    grid = grid.transpose(1, 2) if branch.transposed else grid
    if branch.layout == "tokens":
        tokens = grid.flatten(1, 2)
        grid = functional.pad(tokens, (0, 0, branch_output.shape[1] - tokens.shape[1], 0))
    elif branch.layout == "channels_first":
        grid = grid.permute(0, 3, 1, 2)
    return grid.to(branch_output.dtype)


def _get_source_indices(source_length: int, target_length: int, device_tensor: Tensor) -> Tensor:
    """Return the index of the source cell that contains the centre of each target cell."""
    indices = torch.arange(target_length, device=device_tensor.device)
    return (2 * indices + 1) * source_length // (2 * target_length)


def create_joint_layer(
    model: nn.Module, layers: Sequence[Layer], image: Tensor
) -> tuple[Layer, tuple[Branch, ...]]:
    """Return the joint layer and the branches of `layers`, which carry the whole prediction.

    `image` is a normalized input of `model`, of shape (channels, height, width).

    Raises:
        ModelError: A branch cannot be aligned with the image, or the joint layer is too large.
    """
    responses = _measure_quadrant_responses(model, layers, image)
    branches = tuple(_orient_branch(layer, responses[layer]) for layer in layers)
    rows, columns = (max(branch.aligned_grid[axis] for branch in branches) for axis in (0, 1))
    joint = Layer(
        name="+".join(layer.label for layer in layers),
        layout="channels_last",
        grid=(rows, columns),
        channels=sum(layer.channels for layer in layers),
    )
    if joint.channels > _MAX_CHANNELS or math.prod(joint.grid) * joint.channels > _MAX_VALUES:
        raise ModelError(
            f"The prediction flows through {len(layers)} parallel branches ({joint.name}), which "
            f"together have {rows}×{columns}×{joint.channels} values. The limits are "
            f"{_MAX_CHANNELS} channels and {_MAX_VALUES} values. Bake one branch by itself."
        )
    return joint, branches


def _measure_quadrant_responses(
    model: nn.Module, layers: Sequence[Layer], image: Tensor
) -> dict[Layer, Tensor]:
    """Return the absolute change of each layer's output as each image quadrant gets noise."""
    images = image.repeat(1 + len(_QUADRANTS), 1, 1, 1)
    generator = torch.Generator().manual_seed(0)
    for index, (row, column) in enumerate(_QUADRANTS, start=1):
        quadrant = images[index].chunk(2, dim=1)[row].chunk(2, dim=2)[column]
        quadrant += image.std() * torch.randn(quadrant.shape, generator=generator)
    responses = {}

    def record_response(layer: Layer, output: Tensor) -> Tensor:
        responses[layer] = (output[1:] - output[:1]).abs()
        return output

    with torch.no_grad(), hooks.replace_layer_outputs(model, layers, record_response):
        model(images)
    return responses


def _orient_branch(layer: Layer, response: Tensor) -> Branch:
    """Return the orientation in which each quadrant of the grid responds most to the image's."""
    for transposed, flipped_axes in itertools.product((False, True), ((), (1,), (2,), (1, 2))):
        branch = Branch(**dict(layer), transposed=transposed, flipped_axes=flipped_axes)
        planes = _align_branch(response, branch).mean(dim=3)
        # (image quadrant, grid quadrant), relative to how much each grid quadrant responds at all.
        means = functional.adaptive_avg_pool2d(planes, 2).flatten(1)
        means = means / means.sum(dim=0).clamp(min=1e-30)
        if means.argmax(dim=1).tolist() == list(range(len(_QUADRANTS))):
            return branch
    raise ModelError(
        f"The prediction flows through parallel branches, and the grid of {layer.label} cannot be "
        "aligned with the image, as when a model runs more than once on crops. Flips and quarter "
        "turns are supported. Bake the model without this test-time augmentation."
    )
