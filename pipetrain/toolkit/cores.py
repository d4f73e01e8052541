"""How much of the machine this process may use."""


def usable_cores() -> int:
    """The machine's cores, or fewer under `taskset`, a job scheduler or a container's quota."""
    from loky import cpu_count

    return int(cpu_count())
