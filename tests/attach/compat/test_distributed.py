"""What gradsift assumes of the private parts of DDP, FSDP2 and DTensor, in a group of one rank."""

import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from gradsift.attach.compat import engines, patches, shards
from tests.attach.compat.naming import uses
from tests.attach.compat.test_patches import calls_of
from tests.ranks.old_torch import allow_fsdp2_on_cpu


@pytest.fixture
def mesh():
    allow_fsdp2_on_cpu()
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=loopback):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    if dist.is_initialized():
        dist.destroy_process_group()


def parallelism(model):
    return engines.find_parallelism(list(model.modules()), list(model.parameters()), [])


@uses("_get_default_store")
def test_the_groups_store_counts(mesh):
    assert [engines.key_value_store().add("count", 2) for _ in range(2)] == [2, 4]


@uses("DESTROY_PROCESS_GROUP")
def test_the_groups_end_is_heard(mesh):
    with calls_of(patches.DESTROY_PROCESS_GROUP) as heard:
        dist.destroy_process_group()
    assert len(heard) == 1


@uses("reducer", "_join_config", "bucket_bytes_cap")
def test_a_ddp_wrapper_is_found_and_read(mesh):
    wrapper = DistributedDataParallel(nn.Linear(1, 1), bucket_cap_mb=2)
    found = parallelism(wrapper.module)
    assert (found.wrappers, found.bucket_bytes, found.uneven) == ([wrapper], 2 << 20, False)
    wrapper.join()
    assert found.uneven


@uses("_DDPSinkBackward")
def test_ddps_sink_has_its_name(mesh):
    wrapper = DistributedDataParallel(nn.Linear(1, 1), find_unused_parameters=True)
    assert wrapper(torch.ones(1)).grad_fn.name() == engines.DDP_SINK


@uses("_sync_buffers")
def test_ddp_syncs_its_buffers_in_a_patched_method(mesh):
    wrapper = DistributedDataParallel(nn.BatchNorm1d(1))
    with calls_of(*patches.collective_patches("DDP")) as heard:
        wrapper(torch.ones(2, 1))
    assert len(heard) == 1


@uses("_fully_shard", "_get_fsdp_state", "_fsdp_param_groups", "_unsharded_param")
def test_fsdp2s_gathered_copies_lead_to_its_parameters(mesh):
    model = fully_shard(nn.Linear(2, 2, bias=False), mesh=mesh)
    [sharded], used = model.parameters(), []
    assert (parallelism(model).engine, engines.class_name(model)) == ("FSDP2", "Linear")
    model.register_forward_pre_hook(lambda module, _: used.append(module.weight))
    model(torch.ones(2))
    assert used[0] is not sharded
    assert engines.gathered_copies(model.modules())[id(used[0])] is sharded


@uses("_fsdp_param_group.FSDPParamGroup")
@pytest.mark.parametrize(
    "name", ["unshard", "wait_for_unshard", "post_backward", "finalize_backward"]
)
def test_fsdp2_communicates_in_a_patched_method(mesh, name):
    model = fully_shard(nn.Linear(2, 2).double(), mesh=mesh)
    [patch] = [one for one in patches.collective_patches("FSDP2") if one.name == name]
    with calls_of(patch) as heard:
        model(torch.ones(2).double()).sum().backward()
    assert heard


@uses("_local_tensor", "norm_type")
def test_a_sharded_tensors_part_and_its_norms_order(mesh):
    whole = torch.arange(4.0)
    cut = distribute_tensor(whole, mesh, [Shard(0)])
    assert type(shards.local(cut)) is torch.Tensor and torch.equal(shards.local(cut), whole)
    assert shards.mesh_ranks(cut) == (0,)
    orders = (1, 2, torch.inf)
    assert tuple(shards.norm_order(torch.linalg.vector_norm(cut, n)) for n in orders) == orders


@uses("_checkpoint_wrapped_module")
def test_a_checkpoint_wrapper_has_its_module():
    module = nn.Linear(1, 1)
    assert engines.checkpointed(checkpoint_wrapper(module)) is module
    assert engines.checkpointed(module) is None
