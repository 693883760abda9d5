"""The cluster entrypoint, for any slots: `exec python3 -m detvis.launch model_def:Trial`."""

import os
import sys

import determined as det

from detvis.runtime import failures
from detvis.runtime.container import run_container, run_rank


def main(arguments: list[str]) -> int | str:
    info = det.get_cluster_info()
    if info is None or len(arguments) != 1:
        return (
            "Error: This is a config's entrypoint, as in `exec python3 -m detvis.launch model_def:"
            "RetinaNetTrial`. Run `det experiment create CONFIG .` or `detvis train CONFIG`."
        )
    try:
        # An entrypoint that names a launcher of its own has started the ranks already.
        return run_rank(arguments[0]) if "RANK" in os.environ else run_container(arguments[0], info)
    except Exception as error:
        failures.announce(error)
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
