import torch
from units import SPREAD


class Centre:
    def fit(self, batches):
        self.mean = torch.cat([batch.input for batch in batches]).mean(0)

    def __call__(self, batch):
        return batch._replace(input=(batch.input - self.mean) / SPREAD)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]
