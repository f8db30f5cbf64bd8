"""Find the convolutions that mostly multiply padding, in any model, and replace them."""

from collections import Counter

from torch import nn

from fedflower.models.tap_conv import TapConv
from fedflower.models.tracing import Call

MAX_OUTPUT_POSITIONS = 4  # on 4x4 maps, the stock convolution measures faster
MAX_INPUT_POSITIONS = 64  # gathering patches costs the square of this
MIN_CHANNEL_PAIRS = 64 * 64  # below this, there is nothing to save


def replace_convolutions(model: nn.Module, calls: list[Call]) -> None:
    times_called = Counter(call.module for call in calls)
    owners = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for call in calls:
        conv = call.module
        if type(conv) is not nn.Conv2d or times_called[conv] > 1 or owners[id(conv.weight)] != 1:
            continue
        *_, height, width = call.input_shape
        *_, rows, columns = call.output_shape
        is_plain = conv.groups == 1 and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        is_tiny = rows * columns <= MAX_OUTPUT_POSITIONS and height * width <= MAX_INPUT_POSITIONS
        if is_plain and is_tiny and conv.in_channels * conv.out_channels >= MIN_CHANNEL_PAIRS:
            model.set_submodule(call.name, TapConv(conv, (height, width), (rows, columns)))
