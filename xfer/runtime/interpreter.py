"""Start another Python that imports just what this one would. It imports little itself."""

import sys


def command(module: str, *arguments: object) -> list[str]:
    """It calls the module's `main`, which finds the arguments in `sys.argv`."""
    code = (  # The collector would run all through the imports, and find nothing.
        f"import gc, sys; gc.set_threshold(50_000); sys.path[:] = {list(map(str, sys.path))!a}; "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-P", "-c", code, *map(str, arguments)]
