from pathlib import Path

import numpy as np
import torch
from steps.centre import Centre

import pipetrain


def data(path: Path):
    inputs = torch.from_numpy(np.load(path))
    points = torch.utils.data.TensorDataset(inputs, inputs.argmax(1))
    return pipetrain.Data(points, preprocess=Centre())
