"""What gradsift assumes of the private parts of optimizers and gradient scalers."""

import torch
from torch.optim import SGD, Adam

from gradsift.attach.compat import optimizers
from tests.attach.compat.naming import uses


def parameters():
    return [torch.ones(2, requires_grad=True)]


@uses("_optimizer_step_pre_hooks")
def test_an_optimizer_takes_hooks_once_it_is_initialized():
    assert optimizers.takes_step_hooks(SGD(parameters()))
    assert not optimizers.takes_step_hooks(SGD.__new__(SGD))


@uses("profile_hook_step")
def test_each_nested_step_has_a_frame_of_its_own():
    class Nested(SGD):
        def step(self, closure=None):
            super().step(closure)

    plain, nested, depths = SGD(parameters()), Nested(parameters()), []
    for optimizer in (plain, nested):
        optimizer.step(lambda: depths.append(tuple(map(optimizers.step_depth, (plain, nested)))))
    assert depths == [(1, 0), (0, 2)]


@uses("_post_accumulate_grad_hooks", "_in_backward_optimizers")
def test_a_parameter_shows_the_hooks_in_which_an_optimizer_may_step():
    from torch.distributed.optim import _apply_optimizer_in_backward

    plain, hooked, applied = (torch.nn.Parameter(torch.ones(1)) for _ in range(3))
    hooked.register_post_accumulate_grad_hook(print)
    _apply_optimizer_in_backward(SGD, [applied], {})
    assert [*map(optimizers.has_gradient_hook, (plain, hooked, applied))] == [False, True, True]


@uses("hooks_dict_ref")
def test_a_step_hook_can_be_moved_to_the_end():
    optimizer, order = SGD(parameters()), []
    ours = optimizer.register_step_post_hook(lambda *_: order.append("ours"))
    optimizer.register_step_post_hook(lambda *_: order.append("theirs"))
    assert not optimizers.runs_last(ours)
    optimizers.run_last(ours)
    optimizer.step()
    assert optimizers.runs_last(ours) and order == ["theirs", "ours"]


@uses("GradScaler._scale", "Node.metadata")
def test_a_scalers_factor_stays_on_the_node():
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    scaled = scaler.scale(parameters()[0].sum())
    assert optimizers.loss_scale(scaled) is None
    optimizers.mark_scaled(scaled, scaler)
    assert optimizers.loss_scale(scaled / 2) == 8


@uses("found_inf", "grad_scale")
def test_a_scaler_hands_a_fused_optimizer_its_factor_and_overflow():
    [weight] = weights = parameters()
    optimizer, seen = Adam(weights, fused=True), []
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)

    def read(*_):
        seen.append((optimizers.gradient_scale(optimizer), optimizers.overflow_flag(optimizer)))

    with optimizer.register_step_pre_hook(read):
        for factor in (1, torch.inf):
            scaler.scale(weight.sum() * factor).backward()
            scaler.step(optimizer)
            seen[-1] = tuple(map(float, seen[-1]))
            scaler.update()
    read()
    assert seen == [(8, 0), (8, 1), (1, None)]
