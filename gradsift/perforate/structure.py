"""What an applied run learns about the model from its first step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gradsift.attach.graph.structure_step import StructureStep
from gradsift.attach.model.target import Target
from gradsift.records import Branch, Model


@dataclass(frozen=True)
class Structure:
    """The model's execution order and residual branches, as a backward pass showed them."""

    model: Model
    #: Parameters that must go on requiring a gradient, as they feed a reentrant checkpoint.
    before_checkpoints: frozenset[int] = frozenset()

    @classmethod
    def of(cls, step: StructureStep, *, any_nested: bool) -> Structure:
        """`any_nested` says whether a backward pass had another inside it."""
        model, tracer = step.model(), step.graph_tracer
        if any_nested and (step.selector.left_out or not tracer.reentrant):
            # That pass was compiled or not traced, so any parameter may feed its checkpoint.
            return cls(model, frozenset(range(len(model.parameters))))
        return cls(model, frozenset(tracer.feeding_checkpoints()))

    def following(self, target: Target) -> Structure:
        """For a model that has changed. Its new layers come last, and add no residual branch."""
        known, now, present = self.model, target.describe(), _module_names(target)
        unused = {number for number, parameter in enumerate(known.parameters) if parameter.unused}
        held = set(map(target.parameter_number, target.parameters))
        layers = [layer for layer in known.layers if layer in now.layers]
        model = replace(
            now,
            parameters=tuple(replace(p, unused=n in unused) for n, p in enumerate(now.parameters)),
            layers=tuple(dict.fromkeys([*layers, *now.layers])),
            joins=known.joins and tuple(name for name in known.joins if name in present),
            branches=known.branches
            and tuple(
                Branch(branch.name, tuple(n for n in branch.parameters if n in held))
                for branch in known.branches
                if branch.name in present
            ),
        )
        return Structure(model, self.before_checkpoints & held)

    def without_removed_layers(self, target: Target) -> Structure:
        """For a saved state, which is loaded into a model that never had them."""
        layers = filter(_module_names(target).__contains__, self.model.layers)
        return replace(self, model=replace(self.model, layers=tuple(layers)))


def _module_names(target: Target) -> set[str]:
    named = zip(target.module_names, target.modules, strict=True)
    return {name for name, module in named if target.module_number(module) is not None}
