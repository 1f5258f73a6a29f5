"""The probes that each use of a model relies on."""

_TRAINING = ("first_order", "switch", "reshape", "layout", "state", "training", "autocast")

PROBES_OF_USE = {
    "training": _TRAINING,
    "derivatives": (*_TRAINING, "second_order", "forward_mode"),
    "per-sample": ("first_order", "vmap_grad", "reshape", "state"),
    "deployment": ("first_order", "reshape", "layout", "reload"),
}
