"""The user's model and optimizers, checked, unwrapped and named."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsift.attach.compat import engines
from gradsift.attach.compat.compiled.calls import CompiledCall
from gradsift.attach.compat.modules import compiled_original
from gradsift.attach.compat.optimizers import gradient_scale, takes_step_hooks
from gradsift.attach.device.backends import backend_of
from gradsift.attach.hooks.errors import HookErrorHandler
from gradsift.attach.model.compiled_parts import CompiledParts
from gradsift.attach.model.numbering import Numbering
from gradsift.attach.model.snapshot import Snapshot
from gradsift.errors import GradsiftError
from gradsift.records import Model, Parameter

Modules = nn.Module | Mapping[str, nn.Module]
Optimizers = Optimizer | Sequence[Optimizer]


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _roots(model: object) -> dict[str, nn.Module]:
    if isinstance(model, nn.Module):
        return {"": model}
    if isinstance(model, Mapping) and model:
        named = all(isinstance(name, str) and name for name in model)
        if named and all(isinstance(module, nn.Module) for module in model.values()):
            return dict(model)
    raise GradsiftError(
        f"model must be a torch.nn.Module or a dict of named modules, not {type(model).__name__}. "
        "The model comes first, then the optimizer."
    )


def _optimizers(given: object) -> list[Optimizer]:
    found = []
    for optimizer in given if isinstance(given, list | tuple) and given else [given]:
        # Accelerate's and Lightning's wrappers hold the real one, which is where hooks go.
        while not takes_step_hooks(optimizer) and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        if not isinstance(optimizer, Optimizer) or not takes_step_hooks(optimizer):
            raise GradsiftError(
                "optimizer must be a torch.optim.Optimizer or a list of them, "
                f"not {type(optimizer).__name__}."
            )
        found.append(optimizer)
    return list(dict.fromkeys(found))


class Target:
    """Modules and parameters are numbered here, and the stored series use these numbers.

    `refresh` follows a model that changes. The lists below then change in place, and only grow.
    """

    def __init__(self, model: Modules, optimizer: Optimizers) -> None:
        self._roots = roots = _roots(model)
        engines.refuse_deepspeed(optimizer)
        self.optimizers = _optimizers(optimizer)
        self.compiled_parts = CompiledParts()
        #: It is under `nn.DataParallel`, whose copies of the layers we never see.
        self.replicated = False
        #: The thread that last trained the model, or else the one that attached to it.
        self.thread = threading.get_ident()
        #: Whether readers of the graph take the calls that `CallFolder` has marked as one node.
        self.folded = False
        self.error_handler = HookErrorHandler()
        self._wrappers: list[nn.Module] = []
        self._modules: Numbering[nn.Module] = Numbering()
        self._parameters: Numbering[Tensor] = Numbering()
        self.module_names: list[str] = []
        self.modules = self._modules.items
        self.parameters = self._parameters.items
        #: For each parameter, the first module that owns it.
        self.owners: list[int] = []
        self._number(*self._read())
        self._compiled_at_refresh = self.compiled_parts.count
        self.name = "+".join(engines.class_name(self._unwrap(root)) for root in roots.values())

        for number, held in enumerate(self.optimizers):
            if not self.held_by(number):
                raise GradsiftError(
                    f"The optimizer ({type(held).__name__}) holds none of this model's parameters "
                    f"({self.name}). Pass the model that it trains, or a dict of named modules."
                )
        #: The parameter whose device sets the run's clock.
        self.anchor = self.parameters[self.held_by(0)[0]]
        self.parallelism = engines.find_parallelism(
            self._with_wrappers, self.parameters, list(dict.fromkeys(self._wrappers))
        )

    @property
    def compiled(self) -> bool:
        """Whether any part of the model is compiled or scripted."""
        return self.compiled_parts.count > 0

    def has_changed(self) -> bool:
        """Whether `refresh` has anything to take in. It is cheap enough for every step."""
        more_compiled = self.compiled_parts.count != self._compiled_at_refresh
        return more_compiled or not self._snapshot.is_current()

    def refresh(self) -> bool:
        """Take in the model as it is now. False if that changed nothing, or must wait."""
        modules, parameters = self._read()
        # Inside `functional_call`, other tensors stand in for the parameters.
        if any(
            not isinstance(tensor, nn.Parameter) and id(tensor) not in self._parameters.present
            for _, tensor in parameters
        ):
            return False
        before = self._outline
        anchor = next(n for n, tensor in enumerate(self.parameters) if tensor is self.anchor)
        self._number(modules, parameters)
        self.anchor = self.parameters[anchor]
        compiled, self._compiled_at_refresh = self._compiled_at_refresh, self.compiled_parts.count
        return self._outline != before or self._compiled_at_refresh != compiled

    @property
    def replacements(self) -> tuple[int, ...]:
        """For each parameter, how many times a new tensor has taken its name and its number."""
        return self._parameters.replacements

    @property
    def sharded(self) -> bool:
        return self.parallelism is not None and self.parallelism.engine == "FSDP2"

    def refresh_gathered_copies(self) -> None:
        """FSDP2 makes the copies that it computes with in a layer's first forward pass."""
        if self.sharded:
            self._gathered_copies = engines.gathered_copies(self._with_wrappers)

    def is_wrapper(self, module: nn.Module) -> bool:
        return self.parallelism is not None and any(
            module is one for one in self.parallelism.wrappers
        )

    def module_number(self, module: nn.Module | None) -> int | None:
        return self._modules.present.get(id(module))

    def parameter_number(self, tensor: Tensor) -> int | None:
        return self._parameters.present.get(id(self._gathered_copies.get(id(tensor), tensor)))

    def parameter_numbers(self, tensors: Iterable[Tensor]) -> list[int]:
        """Those of the tensors that are the model's parameters."""
        if self._gathered_copies:
            numbers = map(self.parameter_number, tensors)
        else:
            numbers = map(self._parameters.present.get, map(id, tensors))
        return [number for number in numbers if number is not None]

    def held_by(self, optimizer: int) -> list[int]:
        """The model's parameters in one optimizer now: groups can be added during training."""
        groups = self.optimizers[optimizer].param_groups
        return [number for group in groups for number in self.parameter_numbers(group["params"])]

    def parameters_in(self, layers: Iterable[str]) -> set[int]:
        modules = (self.modules[self.module_names.index(layer)] for layer in layers)
        return set(self.parameter_numbers(p for module in modules for p in module.parameters()))

    def gradients(self, numbers: Iterable[int]) -> dict[int, Tensor]:
        """The gradients that these parameters have now."""
        held = self.parameters
        return {n: one for n in numbers if (one := held[n].grad) is not None and one.numel()}

    def gradient_scale(self, optimizer: int) -> Tensor | float:
        """What its gradients are still multiplied by: a fused optimizer unscales them itself."""
        return gradient_scale(self.optimizers[optimizer])

    def notice_compiled(self, module: nn.Module) -> bool:
        """Whether a module that is being called is a compiled wrapper of one of ours."""
        original = self.own_module(compiled_original(module))
        if original is not None:
            self.compiled_parts.add(module, original)
        return original is not None

    def runs_model(self, call: CompiledCall) -> bool:
        """Whether a call of compiled code is known to run a part of the model."""
        return self.own_module(call.module) is not None or self.compiled_parts.has(call)

    def own_module(self, module: nn.Module | None) -> nn.Module | None:
        """The model's module that this is, or that it is the DDP wrapper of."""
        if isinstance(module, nn.parallel.DistributedDataParallel):
            inner = compiled_original(module.module)
            module = module.module if inner is None else inner
        return module if self.module_number(module) is not None else None

    def device_name(self) -> str:
        return backend_of(self.anchor.device).name()

    def describe(self) -> Model:
        """The model as it is now, with its layers in registration order."""
        held = {n for optimizer in range(len(self.optimizers)) for n in self.held_by(optimizer)}
        loose = set(self._parameters.present.values()) - held
        parameters = tuple(
            Parameter(
                name=names[0],
                size=0 if nn.parameter.is_lazy(tensor) else tensor.numel(),
                trainable=tensor.requires_grad and number in held,
                aliases=tuple(names[1:]),
                left_out=tensor.requires_grad and number in loose,
                dtype=str(tensor.dtype).removeprefix("torch."),
            )
            for number, (tensor, names) in enumerate(
                zip(self.parameters, self._parameters.names, strict=True)
            )
        )
        owners = {name.rpartition(".")[0] for names in self._parameters.names for name in names}
        layers = tuple(name for name in self.module_names if name in owners)
        named = zip(self.module_names, self.modules, strict=True)
        recurrent = tuple(
            name
            for name, module in named
            if isinstance(module, nn.GRU | nn.LSTM) and id(module) in self._modules.present
        )
        types = tuple(map(engines.class_name, self.modules))
        return Model(
            self.name,
            parameters,
            tuple(self.module_names),
            layers,
            recurrent=recurrent,
            types=types,
            ranks=len(self.parallelism.ranks) if self.parallelism else 1,
            engine=self.parallelism.engine if self.parallelism else None,
            compiled=self.compiled_parts.names(self.module_names, self.modules),
        )

    def _unwrap(self, module: nn.Module) -> nn.Module:
        if isinstance(module, nn.DataParallel):
            self.replicated = True
            inner: nn.Module | None = module.module
        elif isinstance(module, nn.parallel.DistributedDataParallel):
            self._wrappers.append(module)
            inner = module.module
        elif (inner := compiled_original(module)) is None:
            inner = engines.checkpointed(module)
        original = module if inner is None else self._unwrap(inner)
        self.compiled_parts.add(module, original)
        return original

    def _walk(
        self, name: str, module: nn.Module, above: tuple[int, ...]
    ) -> Iterator[tuple[str, nn.Module]]:
        module = self._unwrap(module)
        if id(module) not in above:  # A child may keep its parent as an attribute.
            yield name, module
            for child_name, child in module.named_children():
                yield from self._walk(_join(name, child_name), child, (*above, id(module)))

    def _read(self) -> tuple[list[tuple[str, nn.Module]], list[tuple[str, Tensor]]]:
        """The modules and the parameters under each of their names."""
        self._wrappers.clear()
        roots = self._roots
        modules = [pair for prefix, root in roots.items() for pair in self._walk(prefix, root, ())]
        # After an evaluation, FSDP2 leaves gathered copies in its outermost module.
        self._with_wrappers = [module for root in roots.values() for module in root.modules()]
        self._gathered_copies = engines.gathered_copies(self._with_wrappers)
        parameters = [
            (_join(name, own_name), self._gathered_copies.get(id(held), held))
            for name, module in modules
            for own_name, held in module.named_parameters(recurse=False)
        ]
        return modules, parameters

    def _number(
        self, modules: list[tuple[str, nn.Module]], parameters: list[tuple[str, Tensor]]
    ) -> None:
        self._modules.update(modules)
        self._parameters.update(parameters)
        self._rename_departed()
        self.module_names[:] = [names[0] for names in self._modules.names]
        numbers = {name: n for n, names in enumerate(self._modules.names) for name in names}
        self.owners[:] = [numbers[names[0].rpartition(".")[0]] for names in self._parameters.names]
        self._snapshot = Snapshot(self._with_wrappers, self.optimizers)
        self._outline = (
            [(name, id(item)) for name, item in (*modules, *parameters)],
            [self.held_by(optimizer) for optimizer in range(len(self.optimizers))],
        )

    def _rename_departed(self) -> None:
        """What has left the model keeps its name, unless something else has moved to that name."""
        modules, parameters = self._modules, self._parameters
        taken = {name for n in modules.present.values() for name in modules.names[n]}
        for number in modules.departed():
            modules.names[number] = [_unused(modules.names[number][0], taken)]
        taken = {name for n in parameters.present.values() for name in parameters.names[n]}
        for number in parameters.departed():
            own_name = parameters.names[number][0].rpartition(".")[2]
            name = _join(modules.names[self.owners[number]][0], own_name)
            parameters.names[number] = [_unused(name, taken)]


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += " (removed)"
    taken.add(name)
    return name
