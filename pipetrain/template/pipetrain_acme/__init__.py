"""The hooks. Each gives `{name: factory}` for one stage."""

from torch import nn

import pipetrain
from pipetrain import Factories

from .data import spirals
from .losses import focal
from .models import wide
from .reporters import Spread
from .savers import BestWeights


@pipetrain.hookimpl
def pipetrain_data() -> Factories[pipetrain.Data]:
    return {"spirals": spirals}


@pipetrain.hookimpl
def pipetrain_models() -> Factories[nn.Module]:
    return {"wide": wide}


@pipetrain.hookimpl
def pipetrain_losses() -> Factories[pipetrain.Loss]:
    return {"focal": focal}


@pipetrain.hookimpl
def pipetrain_reporters() -> Factories[pipetrain.Reporter]:
    return {"spread": Spread}


@pipetrain.hookimpl
def pipetrain_savers() -> Factories[pipetrain.Saver]:
    return {"best_weights": BestWeights}
