from torch import nn


def pixels():
    return nn.Conv2d(3, 2, 1)
