"""A real MLflow server on loopback."""

import sys


def server_command(folder, port):
    stores = [f"--backend-store-uri=sqlite:///{folder}/db", f"--artifacts-destination={folder}/a"]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    return ["env", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false", *command, "--workers=1", *stores]
