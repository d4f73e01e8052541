"""The plugins that take part in a run: the pipeline's plugins, and the built-ins."""

from functools import cache

from pipetrain.api.domain import Domain
from pipetrain.host import Factory, Host, Plugin
from pipetrain.pipeline.plan import Plan


def plugins_of(plan: Plan) -> list[Plugin]:
    """The built-in plugins come last."""
    built_in = _built_in()
    if not (others := plan.plugins.keys() - {plugin.namespace for plugin in built_in}):
        return list(built_in)
    host = Host()
    return [*(host.plugin(name) for name in host.namespaces if name in others), *built_in]


def domains_of(plan: Plan) -> list[Domain]:
    return [domain for plugin in plugins_of(plan) for domain in plugin.domains.values()]


def task_factory(plan: Plan, name: str) -> Factory | None:
    tasks = (plugin.factories.get("tasks", {}) for plugin in plugins_of(plan))
    return next((factories[name] for factories in tasks if name in factories), None)


@cache
def _built_in() -> tuple[Plugin, ...]:
    """Cached, since finding plugins reads every distribution's metadata."""
    host = Host()
    return tuple(map(host.plugin, host.builtin_namespaces))
