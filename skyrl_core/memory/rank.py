"""The most that a learner rank's tensors take on a GPU, from its second update on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from skyrl_core.memory.activations import RowTraits, layer_bytes, norm_stage, splits_attention
from skyrl_core.memory.shape import Attention, Layer, ModelShape, parameters_of
from skyrl_core.mesh import Mesh

Checkpointing = Literal["full", "selective", "none"]
"""What a layer keeps for the backward pass: its input, also its attention's output, or everything."""

SYNC_BUFFER_BYTES = 2 * 2**30
"""vLLM's transfer packs the weights into two buffers on each side."""

EXPORT_FILE_BYTES = 5 * 10**9
"""The most in one file of an export. The Hub advises below 20 GB, and a transfer that breaks off repeats a file."""


@dataclass(frozen=True)
class HeldModel:
    """A model on the learner's ranks, and how they shard it."""

    shape: ModelShape
    mesh: Mesh = field(default_factory=Mesh)
    cpu_offload: bool = False
    reshard_after_forward: bool = True
    moments: int = 2
    """The numbers that the optimiser keeps for each trained weight."""
    adapter_parameters: int = 0
    """Above 0, only an adapter of this size is trained."""


@dataclass(frozen=True)
class RankSetup:
    """All that decides a rank's memory, but for the length of its rows."""

    policy: HeldModel | None
    """It is None on the ranks of a reference model."""
    ranks: int = 1
    critic: HeldModel | None = None
    frozen: tuple[HeldModel, ...] = ()
    """The reference model and the teachers."""
    checkpointing: Checkpointing = "full"
    kept_tokens: int | None = None
    """The loss reads only this many logits of each position. With None it reads all."""
    regularised: bool = False
    """The loss has a KL or an entropy term."""
    chunks_logits: bool = True
    """Otherwise the model makes a row's logits at once, and only the softmax runs in chunks."""
    logits_chunk_bytes: int = 2**28
    policy_scores: bool = False
    """The policy also makes passes without a gradient, as all other models do."""
    sends_weights: bool = False
    gradient_copies: int = 1
    frozen_bytes: int = 2
    """The size of a weight that is not trained."""
    key_copies: float = 1
    expert_load: float = 1
    has_delta_kernel: bool = False
    """This and the two before it are as in `RowTraits`."""


class RankMemory(NamedTuple):
    """One rank's bytes."""

    state: float
    """Its shards of weights, gradients and moments on the GPU."""
    working: float
    """The most that a pass adds to those: activations, gathered weights and their gradients."""
    offloaded: float
    """Its shards in host memory."""
    saved: float
    """The copy in host memory from which a checkpoint is written."""
    resting: float
    """What remains of `state` between steps, when there are no gradients."""
    weights: float
    """The part of that which is weights."""

    @property
    def peak(self) -> float:
        """The most that its tensors take on the GPU."""
        return self.state + self.working


def rank_memory(setup: RankSetup, tokens: int, forward_tokens: int | None = None) -> RankMemory:
    """Predicts a rank's memory for rows of `tokens` tokens, all of which are trained.

    A pass without a gradient has `forward_tokens`, by default as many. Both count before ranks divide the row.
    """
    trained = [(model, _shards(setup, model, is_trained=True)) for model in (setup.policy, setup.critic) if model]
    held = trained + [(model, _shards(setup, model, is_trained=False)) for model in setup.frozen]
    on_gpu = [shards for model, shards in held if not model.cpu_offload]
    resting = sum(shards.weights + shards.moments for shards in on_gpu)
    gradients = max((shards.gradients for shards in on_gpu), default=0)  # the policy's go before the critic's come

    peaks = [gradients]  # each is what comes on top of the resting state
    for model, _ in held:
        if model.shape.layers and (setup.policy_scores or model is not setup.policy):
            peaks.append(_Passes(setup, model, forward_tokens or tokens).without_gradient())
    for model, shards in trained:
        if model.shape.layers:
            peaks.append((0 if model.cpu_offload else shards.gradients) + max(_Passes(setup, model, tokens).training()))
    if setup.policy and setup.sends_weights:
        peaks.append(SYNC_BUFFER_BYTES + 4 * largest_tensor(setup.policy.shape))
    return RankMemory(
        state=resting + gradients,
        working=max(peaks) - gradients,
        offloaded=sum(sum(shards) for model, shards in held if model.cpu_offload),
        saved=sum(4 * (1 + model.moments) * _trained_parameters(setup, model) for model, _ in trained),
        resting=resting,
        weights=sum(shards.weights for shards in on_gpu),
    )


class _Shards(NamedTuple):
    """The bytes of one rank's part of a model."""

    weights: float
    moments: float
    gradients: float


def _shards(setup: RankSetup, model: HeldModel, *, is_trained: bool) -> _Shards:
    """Trained weights, their gradients and their moments are in fp32."""
    trained = 4 * _trained_parameters(setup, model) * is_trained
    is_frozen = bool(model.adapter_parameters) or not is_trained
    frozen = setup.frozen_bytes * model.shape.parameters / model.mesh.shards(setup.ranks) * is_frozen
    return _Shards(trained + frozen, trained * model.moments, trained * setup.gradient_copies)


def _trained_parameters(setup: RankSetup, model: HeldModel) -> float:
    return (model.adapter_parameters or model.shape.parameters) / model.mesh.shards(setup.ranks)


def largest_tensor(shape: ModelShape) -> float:
    """Returns the parameters of the largest weight, which a sync holds whole."""
    return max([shape.head_parameters, *(layer.expert_parameters * 2 / 3 for layer in shape.layers)])


class _Passes:
    """The memory of one model's passes over a row, beyond its shards.

    FSDP gathers each layer's weights in bf16 just before their turn, and those outside the layers for a whole pass.
    It sums their gradients in fp32.
    """

    def __init__(self, setup: RankSetup, model: HeldModel, row_tokens: int) -> None:
        self._setup = setup
        self._model = model
        self._shape = model.shape
        self._tokens = row_tokens / model.mesh.ranks_per_row
        self._shards = model.mesh.shards(setup.ranks)
        self._is_critic = model is setup.critic
        self._traits = RowTraits(
            model.mesh, not model.adapter_parameters, setup.key_copies, setup.expert_load, setup.has_delta_kernel
        )
        self._counts = Counter(model.shape.layers)
        self._bytes = {layer: layer_bytes(model.shape, layer, self._traits) for layer in self._counts}
        self._head = 0 if self._is_critic else model.shape.head_parameters
        self._outer = model.shape.embedding_parameters if self._is_critic else model.shape.outer_parameters
        self._layer_inputs = sum(layer.input_size for layer in model.shape.layers)

    def without_gradient(self) -> float:
        """Returns the peak of a pass that saves nothing."""
        hidden = self._shape.hidden
        in_layers = 0.0
        for layer, own in self._bytes.items():
            buffer = self._prefetched(layer)
            running = max(self._tokens * own.forward, self._tokens * 4 * hidden + buffer)
            in_layers = max(in_layers, 2 * self._gathered(layer) + buffer + running)
        at_head = self._tokens * 4 * hidden + self._logits(copies=4, width=self._shape.vocabulary)
        rest = max(in_layers + self._tokens * 2 * self._layer_inputs, at_head, 2 * self._outer * (self._shards > 1))
        return 2 * self._outer + self._never_freed() + rest

    def training(self) -> Iterator[float]:
        """Yields the memory at each point of a backward pass where it may peak."""
        shape = self._shape
        setup = self._setup
        tokens = self._tokens
        learns = self._traits.trains_all
        head_gradient = 2 * self._head * learns
        kept = {layer: tokens * self._kept(layer) for layer in self._counts}
        held = 2 * self._outer + self._never_freed() + sum(kept[layer] for layer in shape.layers)
        held += tokens * self._layer_inputs * 12

        # At the head, each chunk of logits makes a gradient of the whole weight, which is added to the others'.
        width = shape.vocabulary if setup.kept_tokens is None or setup.regularised else setup.kept_tokens * shape.hidden
        logits = self._logits(self._copies_of_logits(), width)
        norm = norm_stage(shape, shape.hidden, self._traits)
        last = self._prefetched(shape.layers[-1])
        yield held + last + tokens * (norm.saved + 4 * shape.hidden) + max(3 * head_gradient, head_gradient + logits)
        yield held + last + tokens * (norm.saved + norm.backward) + head_gradient

        # While a layer runs, the one before is gathered, and the gradients of the one after are still being summed.
        held += head_gradient
        summing = 0.0
        for index in reversed(range(len(shape.layers))):
            layer = shape.layers[index]
            own = self._bytes[layer]
            weights = 2 * self._gathered(layer)
            trained = self._gathered(layer) * learns
            prefetched = self._prefetched(shape.layers[index - 1]) if index else 0
            recomputed = own.peak - (own.saved if setup.checkpointing == "none" else 0)
            held += weights * self._model.reshard_after_forward
            yield held + prefetched + summing + self._early_gradients(layer) * learns + tokens * recomputed
            held -= kept[layer]
            yield held + prefetched + summing + 2 * trained
            held -= weights
            yield held + prefetched + self._reducing(trained)
            summing = 4 * self._in_one_buffer(layer) * learns

        if learns:
            embedding_gradient = 2 * shape.embedding_parameters * (2 if shape.is_tied and self._head else 1)
            yield 2 * self._outer + summing + head_gradient + embedding_gradient + tokens * 2 * shape.hidden
            yield self._reducing(self._outer)

    def _early_gradients(self, layer: Layer) -> float:
        """Returns the gradients that exist when a layer's activations peak.

        That of a dense MLP's last matrix does. With all experts on one rank, traces show about half of the layer's.
        """
        mesh = self._model.mesh
        if layer.experts and mesh.experts == 1:
            return self._gathered(layer)
        return 2 * layer.hidden * layer.mlp_width / mesh.tensor

    def _reducing(self, parameters: float) -> float:
        """The gradients in bf16, or later a shard of their sum, stand beside their copy in fp32."""
        return 4 * parameters + max(2 * parameters, 4 * parameters / self._shards)

    def _kept(self, layer: Layer) -> float:
        """Returns what a token keeps in a layer from the forward to the backward pass."""
        own = self._bytes[layer]
        if self._setup.checkpointing == "none":
            return own.saved
        return 2 * self._shape.hidden + (own.attention_output if self._setup.checkpointing == "selective" else 0)

    def _gathered(self, layer: Layer) -> float:
        """Returns the parameters of a layer that this rank computes with."""
        mesh = self._model.mesh
        of_others = self._divided(layer) * (1 - 1 / mesh.tensor) + layer.expert_parameters * (1 - 1 / mesh.experts)
        return layer.parameters - of_others

    def _divided(self, layer: Layer) -> int:
        """Returns the parameters of a layer that tensor parallelism divides."""
        mesh = self._model.mesh
        matrices = layer.mlp_matrices if mesh.tensor > 1 else ()
        if isinstance(layer.mixer, Attention) and splits_attention(layer.mixer, mesh):
            matrices += layer.mixer_matrices
        return parameters_of(matrices)

    def _in_one_buffer(self, layer: Layer) -> float:
        """Leaves out the matrices that tensor parallelism divides, since FSDP moves those one at a time."""
        return self._gathered(layer) - self._divided(layer) / self._model.mesh.tensor

    def _prefetched(self, layer: Layer) -> float:
        """Returns the buffer into which a layer is gathered ahead of its turn."""
        return 2 * self._in_one_buffer(layer) if self._shards > 1 and self._model.reshard_after_forward else 0

    def _never_freed(self) -> float:
        """Returns the layers that stay gathered from the forward to the backward pass."""
        if self._model.reshard_after_forward:
            return 0
        return sum(2 * self._gathered(layer) * count for layer, count in self._counts.items())

    def _copies_of_logits(self) -> float:
        """With kept tokens, a chunk is their rows of the head in bf16, and the gradient of those if it is trained."""
        if self._setup.regularised:
            return 6
        if self._setup.kept_tokens is None:
            return 3
        return 1 if self._traits.trains_all else 0.5

    def _logits(self, copies: float, width: int) -> float:
        """Returns the memory of the loss, which has several copies of a chunk's logits in fp32."""
        if self._is_critic:
            return 0
        whole = 0 if self._setup.chunks_logits else 4 * self._tokens * self._shape.vocabulary
        return whole + copies * min(self._setup.logits_chunk_bytes, 4 * self._tokens * width)
