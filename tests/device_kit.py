"""Models that a GPU treats in its own way, for the tests on a real and a simulated one."""

from torch import nn

import pipetrain


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.GRU(1, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, inputs):
        return self.layers(inputs[..., None])[0][:, -1]


class Regularised(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)

    def forward(self, inputs):
        output = super().forward(inputs)
        pipetrain.add_loss("size", output.square().mean())
        return output
