"""The schedules. Each is a class that imports no torch, and so is its own factory."""

from pipetrain import Factories, Schedule, hookimpl
from pipetrain.builtin.core.schedules import learning_rates
from pipetrain.builtin.core.schedules.ema import Ema
from pipetrain.builtin.core.schedules.freeze import Freeze
from pipetrain.builtin.core.schedules.plateau_and_stopping import Converged, EarlyStop, Plateau


@hookimpl
def pipetrain_schedules() -> Factories[Schedule]:
    return {
        "one_cycle": learning_rates.OneCycle,
        "warmup": learning_rates.Warmup,
        "cosine": learning_rates.Cosine,
        "linear": learning_rates.Linear,
        "decay": learning_rates.Decay,
        "set_rate": learning_rates.SetRate,
        "plateau": Plateau,
        "early_stop": EarlyStop,
        "converged": Converged,
        "freeze": Freeze,
        "ema": Ema,
    }
