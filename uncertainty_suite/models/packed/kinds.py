"""What each kind of Keras operation does with the channels. Types are matched exactly."""

import re
from typing import Any

import keras
import numpy as np

from uncertainty_suite.engine import internals
from uncertainty_suite.layers.packed.penalties import ties_values
from uncertainty_suite.layers.packed.weighted import is_elementwise
from uncertainty_suite.models.packed.graph import Step, Value

# A layer's class, or a function's in `keras.ops`, by name.
_ELEMENTWISE = re.compile(
    r"ReLU|LeakyReLU|ELU|Identity|ActivityRegularization|(Alpha|Gaussian|Bernoulli)?Dropout"
    r"|GaussianNoise|Add|Subtract|Multiply|Average|Maximum|Minimum|Rescaling"
    r"|Divide|TrueDivide|Negative|Power|Square|Sqrt|Exp|Log|Abs|Absolute|Sin|Cos|Clip|Cast"
    r"|Relu|Relu6|LeakyRelu|Elu|Selu|Gelu|Silu|Sigmoid|HardSigmoid|HardSilu|Softplus|Tanh|Mish"
)
_SPATIAL = re.compile(
    r"((Global|Adaptive)?(Max|Average)Pooling|UpSampling|Cropping|ZeroPadding|SpatialDropout"
    r"|DepthwiseConv)[123]D|Resizing|RepeatVector"
)
_SIZE_KEYS = {
    "units": re.compile(r"Dense|LSTM|GRU|SimpleRNN"),
    "filters": re.compile(r"(Separable)?Conv(LSTM)?[123]D(Transpose)?"),
    "output_dim": re.compile(r"Embedding"),
}
_FOREIGN = {"Lambda", "TFSMLayer", "JaxLayer", "FlaxLayer", "TorchModuleWrapper"}


def kind(operation: Any) -> str:
    """The class name of one of Keras's operations or ours, and "" for the user's own code."""
    cls = type(operation)
    known = internals.is_built_in(cls) or cls.__module__.startswith("uncertainty_suite.layers.")
    return cls.__name__ if known and cls.__name__ not in _FOREIGN else ""


def is_layer(operation: Any) -> bool:
    return isinstance(operation, keras.layers.Layer)


def learns(operation: Any) -> bool:
    return is_layer(operation) and bool(operation.trainable_weights)


def format_axis(layer: Any) -> int:
    """The axis of the channels, according to a layer's `data_format`."""
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1


def sized(layer: Any) -> tuple[Any, str] | None:
    """The layer, itself or wrapped, whose size sets the output's width, and that option's name."""
    if kind(layer) == "Bidirectional":
        inner = sized(layer.forward_layer)
        alike = inner and getattr(layer.backward_layer, inner[1], None) == getattr(*inner)
        return inner if alike else None
    if kind(layer) == "TimeDistributed":
        return sized(layer.layer) if format_axis(layer.layer) == -1 else None
    return next(((layer, key) for key, of in _SIZE_KEYS.items() if of.fullmatch(kind(layer))), None)


def has_sized_constants(step: Step) -> bool:
    """Whether an array among the operation's arguments or options ties it to the plain widths."""
    constants = keras.tree.flatten((step.args, step.kwargs))
    for key, option in vars(step.operation).items():
        if key.endswith("initializer"):
            constants.append(getattr(option, "value", None))
        elif key in ("scale", "offset") or (key == "noise_shape" and set(option or ()) - {None, 1}):
            constants.append(option)
    return any(np.ndim(each) for each in constants if not isinstance(each, Value))


def ties_channels(operation: Any, packed: bool) -> bool:
    """Whether a regularizer or constraint would couple the members, if it saw them all.

    A `packed` layer applies those of its weights member by member.
    """
    roles = "activity_regularizer" if packed else ("_regularizer", "_constraint")
    return any(ties_values(rule) for key, rule in vars(operation).items() if key.endswith(roles))


def keeps_channels_apart(step: Step, axis: int) -> bool:
    """Whether each channel on `axis` of the output depends on that channel of the inputs alone."""
    operation, name, x = step.operation, kind(step.operation), step.inputs[0]
    if len(x.shape) < 2 or not is_elementwise(
        getattr(operation, "activation", keras.activations.linear)
    ):
        return False
    if name == "Average" and not is_layer(operation):  # a reduction, unlike the layer
        return False
    if name == "Activation" or _ELEMENTWISE.fullmatch(name):
        return True
    if _SPATIAL.fullmatch(name):
        return x.axis(format_axis(operation)) == axis
    if name == "BatchNormalization":
        return x.axis(operation.axis) == axis
    if name == "PReLU":
        return axis not in [x.axis(each) for each in operation.shared_axes or ()]
    if name == "Concatenate":
        return x.axis(operation.axis) != axis
    if name == "Reshape" and is_layer(operation):
        return axis == -1 and x.shape[-1] == step.outputs[0].shape[-1]
    return name == "Flatten" and len(x.shape) == 2
