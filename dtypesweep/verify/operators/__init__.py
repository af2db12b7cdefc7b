"""A file for each operator: how it is compared with the reference, and its cases for `check`."""

from dtypesweep.verify.case import Op, Verify
from dtypesweep.verify.operators import (
    activations,
    attention,
    conv,
    elementwise,
    fused,
    linear,
    rmsnorm,
    rotary,
    rounded_scan,
    route,
    scan,
    sums,
)

# By the name of the operator's method: what messages call it, and how a sweep verifies it.
VERIFIED: dict[str, tuple[str, Verify]] = {
    "embed": ("embedding", linear.verify_embed),
    "linear": ("linear", linear.verify),
    "round_activations": ("rounding of activations", activations.verify),
    "rmsnorm": ("rmsnorm", rmsnorm.verify),
    "conv": ("convolution", conv.verify),
    "scan": ("scan", scan.verify),
    "linear_and_conv": ("linear and convolution", fused.verify_with_conv),
    "linear_and_scan": ("linear and scan", fused.verify_with_scan),
    "rounded_scan": ("rounded scan", rounded_scan.verify),
    "rotary": ("rotary", rotary.verify),
    "attention": ("attention", attention.verify),
    "route": ("routing", route.verify),
    "activate": ("activation", elementwise.verify_activate),
    "scale_add": ("scaling", elementwise.verify_scale_add),
    "take_rows": ("gathering", elementwise.verify_take_rows),
    "add_rows": ("scattering", elementwise.verify_add_rows),
}
# By the name that `--op` takes.
CHECKED: dict[str, Op] = {
    "rmsnorm": rmsnorm.CHECK,
    "activations": activations.CHECK,
    "conv": conv.CHECK,
    "scan": scan.CHECK,
    "state": rounded_scan.CHECK,
    "rotary": rotary.CHECK,
    "attention": attention.CHECK,
    "route": route.CHECK,
    **elementwise.CHECKS,
    **sums.CHECKS,
}
