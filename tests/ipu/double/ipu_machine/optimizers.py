"""PopART's optimizers, with their state under its names. Settings are pairs of a value and whether it is constant."""

import torch

from ipu_machine import Error

SGD, ADAM, ADAMW, RMSPROP, RMSPROP_CENTERED = 1, 2, 3, 5, 6


class Optimizer:
    def __init__(self, settings, weights, groups):
        """A weight that is in no group is trained all the same, with the default settings."""
        self.settings, self._weights, self._groups = settings, weights, groups
        self.kind, self.state = int(settings["optimizer_type"]), {}
        for name, weight in weights.items():
            for prefix in self._prefixes(name):
                self.state[f"{prefix}___{name}"] = torch.zeros(() if prefix == "Step" else weight.shape)

    def replace(self, settings):
        if settings.get("maxGradNorm") != self.settings.get("maxGradNorm"):
            raise Error("Clip norm settings do not match.")
        if len(settings["groups"]) != len(self.settings["groups"]):
            raise Error("the optimizers have different groups")
        for old, new in zip(self.settings["groups"], settings["groups"]):
            for key in (key for key, (value, is_constant) in old.items() if is_constant and new[key][0] != value):
                raise Error(f"Can not replace the constant {key}")
        self.settings = settings

    def step(self, gradients):
        limit = self.settings.get("maxGradNorm", float("inf"))
        norm = float(torch.stack([gradient.norm() for gradient in gradients.values()]).norm())
        for name, gradient in gradients.items():
            state = {key: self.state[f"{key}___{name}"] for key in self._prefixes(name)}
            update = {SGD: self._sgd, ADAM: self._adam, ADAMW: self._adam}.get(self.kind, self._rmsprop)
            weight, settings = self._weights[name].data, self._settings_of(name)
            gradient = gradient * (limit / norm if norm > limit else 1)
            weight -= (settings["learningRate"] * update(gradient, weight.float(), state, settings)).to(weight.dtype)

    def _settings_of(self, name):
        own = self.settings["groups"][self._groups[name]] if name in self._groups else {}
        return {key: value for key, (value, _) in {**self.settings["defaults"], **own}.items()}

    def _prefixes(self, name):
        if self.kind in (ADAM, ADAMW):
            return ["Accl1", "Accl2", "Step"]
        if self.kind == SGD:
            return ["Accl1"] * bool(self._settings_of(name)["momentum"])
        assert self.kind in (RMSPROP, RMSPROP_CENTERED), "the stand-in has no such optimizer"
        return ["Accl1", *["Accl2"] * (self.kind == RMSPROP_CENTERED), "Accl3"]

    def _sgd(self, gradient, weight, state, settings):
        gradient, scale = gradient + settings["weightDecay"] * weight, settings["lossScaling"]
        if not state:
            return gradient
        velocity = state["Accl1"].mul_(settings["momentum"]).add_((1 - settings["dampening"]) * scale * gradient)
        return gradient + settings["momentum"] * velocity / scale if settings["nesterov"] else velocity / scale

    def _adam(self, gradient, weight, state, settings):
        decay, first, second = settings["weightDecay"] * weight, settings["beta1"], settings["beta2"]
        gradient, steps = gradient + decay * (self.kind == ADAM), state["Step"].add_(1).item()
        mean = state["Accl1"].lerp_(gradient, 1 - first) / (1 - first**steps)
        square = state["Accl2"].lerp_(gradient**2, 1 - second) / (1 - second**steps)
        return mean / (square.sqrt() + settings["eps"]) + decay * (self.kind == ADAMW)

    def _rmsprop(self, gradient, weight, state, settings):
        gradient = gradient + settings["weightDecay"] * weight
        square = state["Accl1"].lerp_(gradient**2, 1 - settings["alpha"])
        if "Accl2" in state:
            square = square - state["Accl2"].lerp_(gradient, 1 - settings["alpha"]) ** 2
        return state["Accl3"].mul_(settings["momentum"]).add_(gradient / (square.sqrt() + settings["eps"]))
