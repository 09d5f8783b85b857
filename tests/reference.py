"""What the profiler should report, worked out in float64 with none of its code."""

import random

import numpy as np
import pandas as pd
import torch


def _flat(tensor):
    tensor = tensor.detach().to_dense().cpu()
    wide = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return wide.resolve_conj().numpy().ravel().copy()


class Reference:
    """A loop calls `gradients` just before each update, and `updated` just after it."""

    def __init__(self, model):
        self._model = model
        self._rows = []
        self._step = 0
        self._now, self._last, self._average = {}, {}, {}
        self._square, self._pairs = {}, {}

    def gradients(self, scale=1.0):
        self._now = {
            name: (_flat(p.grad) / scale, _flat(p))
            for name, p in self._model.named_parameters()
            if p.grad is not None
        }

    def forget(self, names):
        """These names now stand for other tensors."""
        for name in names:
            for history in (self._last, self._average, self._square, self._pairs):
                history.pop(name, None)

    def updated(self):
        after = dict(self._model.named_parameters())
        for name, (gradient, weight) in self._now.items():
            change = _flat(after[name]) - weight
            norm, weight_norm = np.linalg.norm(gradient), np.linalg.norm(weight)
            last = self._last.get(name, (np.zeros_like(gradient),))[0]
            both = norm * np.linalg.norm(last)
            self._average[name] = 0.99 * self._average.get(name, norm) + 0.01 * norm
            self._square[name] = 0.99 * self._square.get(name, norm**2) + 0.01 * norm**2
            repeated = snr = np.nan
            if name in self._last:
                repeated = np.mean(np.abs(gradient - last) <= np.abs(last) * 0.01)
                pairs = self._pairs.setdefault(name, [])
                pairs.append(
                    [np.vdot(gradient, last).real, np.linalg.norm(gradient - last) ** 2 / 2]
                )
                signal, noise = 0.9 ** np.arange(len(pairs))[::-1] @ np.array(pairs)
                snr = max(signal, 0) / noise if noise else np.nan
            self._rows.append(
                {
                    "step": self._step,
                    "parameter": name,
                    "size": gradient.size,
                    "grad_norm": norm,
                    "grad_norm_ema": self._average[name],
                    "weight_norm": weight_norm,
                    "cosine": np.vdot(gradient, last).real / both if both else np.nan,
                    "update_ratio": np.linalg.norm(change) / weight_norm if weight_norm else np.nan,
                    "repeated": repeated,
                    "snr": snr,
                    "fisher": self._square[name] / gradient.size,
                    "stuck": np.mean(change[gradient != 0] == 0) if norm else np.nan,
                    "density": np.mean(gradient != 0),
                    "loss_decrease": -np.vdot(gradient, change).real,
                }
            )
        self._last, self._now = self._now, {}
        self._step += 1

    def frame(self):
        return pd.DataFrame(self._rows).set_index(["step", "parameter"]).sort_index()


def by_step_and_parameter(stored):
    return stored.frame("gradients").set_index(["step", "parameter"]).sort_index()


def assert_matches(stored, reference, rtol=1e-5, leaving_out=(), atol=0.0):
    ours, theirs = (
        frame[~frame.index.get_level_values("parameter").str.endswith(leaving_out)]
        for frame in (by_step_and_parameter(stored), reference.frame().drop(columns="size"))
    )
    assert list(ours.index) == list(theirs.index)
    for column in theirs:
        # These two are differences of products, so they can be small beside their rounding.
        slack = {
            "cosine": 1e-9,
            "snr": 1e-9,
            "loss_decrease": 1e-7 * theirs[column].abs().max(),
        }.get(column, 0)
        np.testing.assert_allclose(ours[column], theirs[column], rtol, slack + atol, err_msg=column)


def everything(model, *optimizers):
    """All the state that watching a run must leave as it was, as bytes."""
    tensors = dict(model.state_dict())
    for number, optimizer in enumerate(optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {(number, index, k): v for k, v in state.items() if torch.is_tensor(v)}
    tensors["torch"] = torch.get_rng_state()
    state = {name: _flat(tensor).tobytes() for name, tensor in tensors.items()}
    return state | {"numpy": str(np.random.get_state()), "python": random.getstate()}


def seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
