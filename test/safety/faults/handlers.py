"""The processes that run handlers, and their launcher, are told to stop."""

from .catalog import fault
from .pair import Pair


@fault(2)
def signal_handlers(pair: Pair) -> str:
    function = pair.random.choice(["pg_cancel_backend", "pg_terminate_backend"])
    kind = pair.random.choice(["mqstore handler", "mqstore handler", "mqstore handler%"])
    for _ in range(10):
        pair.load.wait_for_progress(1)
        pair.primary.execute(f"SELECT {function}(pid) FROM pg_stat_activity WHERE backend_type LIKE %s", [kind])
    return f"{function}, {kind}"
