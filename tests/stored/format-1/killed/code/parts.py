import torch


def data():
    """Made without a random generator, so that every release of torch gives the same."""
    inputs = (torch.arange(200).view(50, 4) * 37 % 11 - 5).float()
    points = torch.utils.data.TensorDataset(inputs, inputs[:, :3].argmax(1))
    return {"train": points}
