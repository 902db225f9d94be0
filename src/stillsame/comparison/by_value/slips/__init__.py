"""Named causes. Each is one file whose `slips(region)` guesses what the other side does there.

A guess is only named once making the same change on this side has mended what follows.
"""

from stillsame.comparison.by_value.slips import (
    activation,
    baked_branch,
    bias,
    constant,
    convolution_padding,
    epsilon,
    layout,
    mask,
    permuted_weights,
    position_offset,
    precision_cast,
    projection_order,
    rotary_base,
    rotary_layout,
    transposed_weights,
)

# These find their result among the other side's values, so they need not wait for the sides to rejoin.
QUICK = (activation,)
# Those that can rule a guess out without a run come first.
SLIPS = (
    activation,
    precision_cast,
    baked_branch,
    position_offset,
    constant,
    bias,
    epsilon,
    rotary_base,
    projection_order,
    rotary_layout,
    permuted_weights,
    layout,
    transposed_weights,
    convolution_padding,
    mask,
)
