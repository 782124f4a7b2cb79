"""PopTorch's optimizers. Only these can read and write the state on the device."""

import torch

_OWN = {"loss_scaling": 1.0, "max_grad_norm": float("inf")}
_NAMES = {"lr": "learningRate", "weight_decay": "weightDecay"}
_SETTINGS = ("lr", "weight_decay", "momentum", "dampening", "nesterov", "eps", "alpha", "betas")


class VariableAttributes:
    def __init__(self, variables, allowed):
        self.variables, self._allowed = set(variables), list(allowed)

    def markAsVariable(self, name):
        assert name in self._allowed, f"Unknown attribute {name}"
        self.variables.add(name)


class Optimizer:
    def __init__(self, params, **settings):
        """A setting that is not passed here is compiled in as a constant."""
        super().__init__(params, **{name: value for name, value in settings.items() if name not in _OWN})
        vars(self).update({name: settings.get(name, default) for name, default in _OWN.items()})
        self.variable_attrs = VariableAttributes(settings, [*self.defaults, "loss_scaling"])
        self._state_dict = {"ipu_state": None, "ipu_param": None}
        self.ipu_state_is_dirty = self.host_state_is_dirty = False

    def state_dict(self):
        return self.get_state_dict()

    def load_state_dict(self, state):
        torch.optim.Optimizer.load_state_dict(self, state)
        self.set_state_dict(state)

    def get_state_dict(self):
        return {**self._state_dict, **torch.optim.Optimizer.state_dict(self)}

    def set_state_dict(self, state):
        if not ("ipu_state" in state and "ipu_param" in state):
            raise RuntimeError("Only IPU optimizer states can be loaded onto the IPU.")
        self._state_dict, self.ipu_state_is_dirty, self.host_state_is_dirty = state, True, False

    def has_state(self):
        return self._state_dict["ipu_state"] is not None


class SGD(Optimizer, torch.optim.SGD):
    pass


class Adam(Optimizer, torch.optim.Adam):
    pass


class AdamW(Optimizer, torch.optim.AdamW):
    pass


class RMSprop(Optimizer, torch.optim.RMSprop):
    pass


def as_dict(optimizer):
    """For the native core."""
    kinds = {torch.optim.SGD: 1, torch.optim.AdamW: 3, torch.optim.Adam: 2, torch.optim.RMSprop: 5}
    kind = next(number for cls, number in kinds.items() if isinstance(optimizer, cls))
    marked = getattr(optimizer, "variable_attrs", None)

    def is_constant(name, value):
        return name not in marked.variables if marked else name != "lr" and (name in ("betas", "alpha") or not value)

    def pairs(group):
        found = {_NAMES.get(k, k): (v, is_constant(k, v)) for k, v in group.items() if k in _SETTINGS}
        if "betas" in found:
            betas, constant = found.pop("betas")
            assert isinstance(betas, tuple), f"Expected a pair for betas but got {betas} instead"
            found.update(beta1=(betas[0], constant), beta2=(betas[1], constant))
        return found

    return {
        "optimizer_type": kind + bool(optimizer.param_groups[0].get("centered")),
        "maxGradNorm": getattr(optimizer, "max_grad_norm", float("inf")),
        "defaults": {**pairs(optimizer.defaults), "lossScaling": (getattr(optimizer, "loss_scaling", 1.0), False)},
        "groups": [pairs(group) for group in optimizer.param_groups],
    }
