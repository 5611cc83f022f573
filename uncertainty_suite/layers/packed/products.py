"""Packed dense layers and convolutions (Laurent et al., Packed-Ensembles, ICLR 2023)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import keras
from keras import ops

from uncertainty_suite.core.checks import check_count, check_number
from uncertainty_suite.engine import backend
from uncertainty_suite.layers.noise import register
from uncertainty_suite.layers.packed.base import (
    Shape,
    WeightedLayer,
    repeat_rows,
    resized,
    weight_options,
)

_ELEMENTWISE_NAMES = """celu elu exponential gelu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu linear log_sigmoid mish relu relu6 selu sigmoid silu soft_shrink softplus softsign
    sparse_plus sparse_sigmoid squareplus tanh tanh_shrink"""
_ELEMENTWISE = [getattr(keras.activations, name) for name in _ELEMENTWISE_NAMES.split()]
_ELEMENTWISE_LAYERS = (keras.layers.ELU, keras.layers.LeakyReLU, keras.layers.ReLU)


@dataclass
class Grouped:
    """`finish(multiply(x, kernel), bias)` for channels that fall into `groups` on `axis`.

    `multiply` is a matrix product or a convolution, and `finish` treats each channel alone.
    A kernel has Keras's grouped layout, `(..., inputs of one group, all outputs)`.

    One product with a block-diagonal kernel would be simpler, but is unsafe. If one member
    overflows, the kernel's zeros times its infinity give every member NaN. A fused ReLU turns that
    into zeros, on which the members then agree, so the input would look certain.
    """

    multiply: Callable[[Any, Any], Any]
    finish: Callable[[Any, Any], Any]
    groups: int
    axis: int = -1

    def __call__(self, x: Any, kernel: Any, bias: Any) -> Any:
        """Use the form that `benchmarks/packed_forms.py` found fastest for such a kernel."""
        if self.groups == 1:
            return self.native(x, kernel, bias)
        if backend.groups_run_well():
            return (self.native if len(kernel.shape) > 2 else self.batched)(x, kernel, bias)
        return self.separate(x, kernel, bias)

    def native(self, x: Any, kernel: Any, bias: Any) -> Any:
        """The back end's own grouped convolution."""
        return self.finish(self.multiply(x, kernel), bias)

    def separate(self, x: Any, kernel: Any, bias: Any) -> Any:
        """One product for each group, finished at once so that the back end can fuse the two."""
        biases = [None] * self.groups if bias is None else ops.split(bias, self.groups)
        parts = ops.split(x, self.groups, self.axis), ops.split(kernel, self.groups, -1), biases
        return ops.concatenate(list(map(self.native, *parts)), self.axis)

    def batched(self, x: Any, kernel: Any, bias: Any) -> Any:
        """One batched matrix product, on the last axis."""
        inputs, outputs = kernel.shape
        rows = ops.swapaxes(ops.reshape(x, (-1, self.groups, inputs)), 0, 1)
        blocks = ops.swapaxes(ops.reshape(kernel, (inputs, self.groups, -1)), 0, 1)
        result = ops.swapaxes(ops.matmul(rows, blocks), 0, 1)
        return self.finish(ops.reshape(result, (*ops.shape(x)[:-1], outputs)), bias)


def is_elementwise(activation: Any) -> bool:
    """Whether an activation is known to treat every value alone, unlike a softmax."""
    return activation in _ELEMENTWISE or type(activation) in _ELEMENTWISE_LAYERS


def is_opaque_layer(activation: Any) -> bool:
    """Whether an activation is a layer that may have weights, such as `PReLU`."""
    return isinstance(activation, keras.Layer) and not is_elementwise(activation)


def check_alpha(alpha: object) -> float:
    """Return `alpha` as a float, if it is a positive number."""
    return float(check_number("alpha", alpha, 0, above=True))


def widened(width: int, alpha: float) -> int:
    """⌊width · alpha⌋, without the rounding error that makes 100 · 0.29 less than 29."""
    return math.floor(round(width * alpha, 6))


class PackedProduct(WeightedLayer):
    """What packed dense layers and convolutions share. The kernel has Keras's grouped layout."""

    plain: ClassVar[type]  # the Keras layer that this one packs, which checks the options
    size_name: ClassVar[str]
    options: ClassVar[tuple[str, ...]] = (
        "activation",
        "use_bias",
        *weight_options("kernel", "bias"),
    )
    groups = 1

    def __init__(
        self,
        size: int,
        alpha: float,
        num_estimators: int,
        gamma: int,
        first: bool,
        last: bool,
        **kwargs: Any,
    ) -> None:
        options = {key: kwargs.pop(key) for key in self.options if key in kwargs}
        super().__init__(num_estimators, **kwargs)
        size = check_count(self.size_name, size)
        self.alpha, self.gamma = check_alpha(alpha), check_count("gamma", gamma)
        self.first, self.last = bool(first), bool(last)
        self.width = size * self.num_estimators if last else widened(size, self.alpha)
        groups = check_count("groups", options.get("groups", 1))
        parts = self.num_estimators * self.gamma * groups
        if self.width % parts or not self.width:
            factor = f"num_estimators={num_estimators}" if last else f"alpha={self.alpha:g}"
            raise ValueError(
                f"Layer {self.name!r} has {self.width} outputs ({self.size_name}={size} × "
                f"{factor}), which do not divide into {parts} groups (num_estimators="
                f"{num_estimators} × gamma={gamma}{' × groups' * (groups > 1)}). "
                f"Choose sizes that give a multiple of {parts}, or use us.models.pack, which "
                "rounds widths up."
            )
        self._copy_options(self.plain(self.width, name=self.name, **options))
        setattr(self, self.size_name, size)
        if is_opaque_layer(self.activation):
            raise ValueError(
                f"The members of {self.name!r} would share the layer {self.activation.name!r}, "
                "which it was given as its activation. Apply that as a layer of its own."
            )
        if first and self.groups > 1:
            raise ValueError(
                f"Layer {self.name!r} has first=True, so every member reads all of its input, "
                f"and groups must be 1, got {self.groups}."
            )
        self._groups = 1 if first else parts

    def _window(self) -> tuple[int, ...]:
        """The kernel's spatial sizes."""
        return ()

    def _multiply(self, x: Any, kernel: Any) -> Any:
        """The plain layer's product."""
        raise NotImplementedError

    def build(self, input_shape: Shape) -> None:
        inputs = self._channels_each(input_shape, self._groups)
        channels = {self.axis: inputs * self._groups}
        self.input_spec = keras.InputSpec(min_ndim=len(self._window()) + 2, axes=channels)
        shape = (*self._window(), inputs, self.width)
        self.kernel = self._add_packed_weight("kernel", shape, None if self.first else self._groups)
        self.bias = self._add_packed_weight("bias", (self.width,)) if self.use_bias else None

    def call(self, inputs: Any) -> Any:
        # Any other activation, such as a softmax, must see one member at a time.
        at_once = is_elementwise(self.activation) and not self.last

        def finish(x: Any, bias: Any) -> Any:
            if bias is not None:
                space = len(self._window()) if self.axis == 1 else 0
                # Keras 3.14's `add` puts a bias on the last axis whenever that has its length.
                x = x + ops.reshape(bias, (1, -1, *[1] * space)) if space else ops.add(x, bias)
            return self.activation(x) if at_once else x

        product = Grouped(self._multiply, finish, self._groups, self.axis)
        bias = None if self.bias is None else ops.convert_to_tensor(self.bias)
        x = product(inputs, ops.convert_to_tensor(self.kernel), bias)
        if at_once:
            return x
        members = ops.split(x, self.num_estimators, self.axis)
        if self.last:
            return self.activation(ops.concatenate(members, 0))
        return ops.concatenate([self.activation(member) for member in members], self.axis)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if not self.last:
            return resized(input_shape, self.axis, self.width)
        rows, *rest = resized(input_shape, self.axis, self.width // self.num_estimators)
        return (rows and rows * self.num_estimators, *rest)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        return repeat_rows(previous_mask, self.num_estimators) if self.last else previous_mask

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        del config["axis"]
        keys = (self.size_name, "alpha", "gamma", "first", "last")
        return config | {key: getattr(self, key) for key in keys}


@register
class PackedDense(PackedProduct):
    """`num_estimators` independent dense layers, side by side on the last axis.

    >>> hidden = PackedDense(16, alpha=2, num_estimators=4, first=True)(ops.ones((5, 3)))
    >>> tuple(hidden.shape)
    (5, 32)
    >>> tuple(PackedDense(10, alpha=2, num_estimators=4, last=True)(hidden).shape)
    (20, 10)

    Args:
        units: The width of the plain layer. This one has ⌊units · alpha⌋ outputs.
        alpha: Multiplies the total width, so a member has alpha / num_estimators of `units`.
        num_estimators: The number of members.
        gamma: Splits each member into this many groups, which divides its weights by as much.
        first: Every member reads the whole input. For a layer that reads the network's input.
        last: Every member has `units` outputs, and the members move to the batch axis: with B
            inputs, row m·B + b is member m on input b.
        activation: A name or a function, which is applied to each member alone.
        use_bias: Whether a bias is added.
        **kwargs: Initializers, regularizers and constraints as in Keras's `Dense`; `name`; `dtype`.

    Raises:
        ValueError: If the outputs do not divide by num_estimators · gamma.
    """

    plain = keras.layers.Dense
    size_name = "units"

    def __init__(
        self,
        units: int,
        alpha: float,
        num_estimators: int,
        gamma: int = 1,
        first: bool = False,
        last: bool = False,
        activation: Any = None,
        *,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"activation": activation, "use_bias": use_bias}
        super().__init__(units, alpha, num_estimators, gamma, first, last, **kwargs)

    def _multiply(self, x: Any, kernel: Any) -> Any:
        return ops.matmul(x, kernel)


class PackedConv(PackedProduct):
    """What the packed convolutions of every rank share."""

    size_name = "filters"
    options = (
        *PackedProduct.options,
        *("kernel_size", "strides", "padding", "data_format", "dilation_rate", "groups"),
    )

    def __init__(
        self,
        filters: int,
        kernel_size: int | tuple[int, ...],
        alpha: float,
        num_estimators: int,
        gamma: int = 1,
        first: bool = False,
        last: bool = False,
        activation: Any = None,
        *,
        strides: int | tuple[int, ...] = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: int | tuple[int, ...] = 1,
        groups: int = 1,
        use_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        kwargs |= {
            "kernel_size": kernel_size,
            "activation": activation,
            "strides": strides,
            "padding": padding,
            "data_format": data_format,
            "dilation_rate": dilation_rate,
            "groups": groups,
            "use_bias": use_bias,
        }
        super().__init__(filters, alpha, num_estimators, gamma, first, last, **kwargs)
        self.axis = 1 if self.data_format == "channels_first" else -1

    def _window(self) -> tuple[int, ...]:
        return tuple(self.kernel_size)

    def _padded(self, x: Any) -> Any:
        if self.padding != "causal":
            return x
        pads = [(0, 0), (self.dilation_rate[0] * (self.kernel_size[0] - 1), 0), (0, 0)]
        return ops.pad(x, pads if self.axis == -1 else [pads[0], pads[2], pads[1]])

    def _multiply(self, x: Any, kernel: Any) -> Any:
        padding = "valid" if self.padding == "causal" else self.padding
        strides, rate = tuple(self.strides), tuple(self.dilation_rate)
        return ops.conv(self._padded(x), kernel, strides, padding, self.data_format, rate)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        kernel = keras.KerasTensor((*self._window(), input_shape[self.axis], self.width))
        shape = self._multiply(keras.KerasTensor(input_shape), kernel).shape
        return super().compute_output_shape(shape)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> None:
        """Like Keras's convolutions, this one ends a mask."""
        return


@register
class PackedConv1D(PackedConv):
    """`num_estimators` independent convolutions of sequences, side by side on the channels.

    Args:
        filters: The width of the plain layer. This one has ⌊filters · alpha⌋ channels, which must
            divide by num_estimators · gamma · groups.
        kernel_size, strides, padding, data_format, dilation_rate, use_bias: As in Keras's `Conv1D`.
        alpha, num_estimators, gamma, first, last, activation: As in `PackedDense`.
        groups: The groups of the plain layer, which each member then has too.
        **kwargs: Initializers, regularizers and constraints as in Keras; `name`; `dtype`.
    """

    plain = keras.layers.Conv1D


@register
class PackedConv2D(PackedConv):
    """`num_estimators` independent convolutions of images, side by side on the channels.

    Args:
        filters: The width of the plain layer. This one has ⌊filters · alpha⌋ channels, which must
            divide by num_estimators · gamma · groups.
        kernel_size, strides, padding, data_format, dilation_rate, use_bias: As in Keras's `Conv2D`.
        alpha, num_estimators, gamma, first, last, activation: As in `PackedDense`.
        groups: The groups of the plain layer, which each member then has too.
        **kwargs: Initializers, regularizers and constraints as in Keras; `name`; `dtype`.
    """

    plain = keras.layers.Conv2D


@register
class PackedConv3D(PackedConv):
    """`num_estimators` independent convolutions of volumes, side by side on the channels.

    Args:
        filters: The width of the plain layer. This one has ⌊filters · alpha⌋ channels, which must
            divide by num_estimators · gamma · groups.
        kernel_size, strides, padding, data_format, dilation_rate, use_bias: As in Keras's `Conv3D`.
        alpha, num_estimators, gamma, first, last, activation: As in `PackedDense`.
        groups: The groups of the plain layer, which each member then has too.
        **kwargs: Initializers, regularizers and constraints as in Keras; `name`; `dtype`.
    """

    plain = keras.layers.Conv3D
