"""Signs that a run could be faster with no change to what it computes."""

from __future__ import annotations

import contextlib

from gradsift.attach.model.target import Target


class PageFaultCounter:
    """The process's page faults, where the system counts them."""

    def __init__(self) -> None:
        self._last = self._now()

    def since_last(self) -> dict[str, float]:
        """Columns of `Step`."""
        before, self._last = self._last, self._now()
        if before is None or self._last is None:
            return {}
        faults, system, user = (now - then for now, then in zip(self._last, before, strict=True))
        share = {"system_share": system / (system + user)} if system + user > 0 else {}
        return {"page_faults": int(faults), **share}

    @staticmethod
    def _now() -> tuple[float, float, float] | None:
        with contextlib.suppress(ImportError):  # Windows has no such module.
            import resource

            usage = resource.getrusage(resource.RUSAGE_SELF)
            return usage.ru_minflt, usage.ru_stime, usage.ru_utime
        return None


def unfused(target: Target) -> tuple[str, ...]:
    """The optimizers that have a fused form which would take their parameters, and don't use it."""
    found = []
    for number, optimizer in enumerate(target.optimizers):
        held = target.held_by(number)
        fits = all(target.parameters[n].is_floating_point() for n in held) and not any(
            gradient.is_sparse for gradient in target.gradients(held).values()
        )
        fused = all(group.get("fused") for group in optimizer.param_groups)
        if "fused" in optimizer.defaults and fits and not fused:
            found.append(type(optimizer).__name__)
    return tuple(dict.fromkeys(found))
