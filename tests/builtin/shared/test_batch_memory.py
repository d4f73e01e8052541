import torch

from pipetrain.builtin.shared import batch_memory


def large(value):
    return batch_memory.empty((5, 2**18), torch.float32, torch.device("cpu")).fill_(value)


def test_a_buffer_is_reused_only_after_every_view_of_it_is_freed():
    row, array = large(1)[2], large(2).numpy()[3:]
    weight = torch.ones((), requires_grad=True)
    loss = (weight * large(3)).mean()
    addresses = {large(0).data_ptr() for _ in range(12)}
    loss.backward()
    assert (row.unique().item(), array.min(), weight.grad.round().item()) == (1, 2, 3)
    assert len(addresses) <= 4
