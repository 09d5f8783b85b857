"""Lays a recurrent layer's weights out as cuDNN wants them."""

from __future__ import annotations

import torch
from torch.backends.cudnn import rnn

from gradsift.attach.compat.recurrent import Recurrence


def with_own_buffer(call: Recurrence) -> Recurrence:
    """The call of one layer of a stack, on copies of its weights that share a buffer.

    A module keeps the whole stack in one buffer. Given only a part of that, torch warns at every
    call that the weights are not contiguous.
    """
    if not call.from_stack or not torch.backends.cudnn.is_acceptable(call.x):
        return call
    weights = [weight.clone() for weight in call.weights]
    with torch.no_grad(), torch.cuda.device_of(call.x):
        if torch._use_cudnn_rnn_flatten_weight():
            torch._cudnn_rnn_flatten_weight(
                weights,
                weight_stride0=len(weights) // call.directions,
                input_size=call.x.shape[-1],
                mode=rnn.get_cudnn_mode("LSTM" if call.is_lstm else "GRU"),
                hidden_size=call.first[0].shape[-1],
                proj_size=0,
                num_layers=1,
                batch_first=call.batch_first,
                bidirectional=call.bidirectional,
            )
    return call.on([call.x, *call.first, *weights])
