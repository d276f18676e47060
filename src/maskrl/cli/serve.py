"""`maskrl serve`: a saved policy over HTTP."""

import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import maskrl
from maskrl.cli.common import command_output, parse_flags, passed_flags, shared_options
from maskrl.errors import SettingsError, say


@click.command()
@click.argument("path", type=Path)
@click.option(
    "--port", type=click.IntRange(1, 65535), default=8000, metavar="N", help="Default: 8000."
)
@click.option("--host", default="127.0.0.1", help="Default: 127.0.0.1, for this machine alone.")
@click.option(
    "--token",
    envvar="MASKRL_TOKEN",
    help="A bearer token to require. The variable MASKRL_TOKEN keeps it out of the process list.",
)
@click.option(
    "--max-body",
    type=click.IntRange(1),
    default=2**22,
    metavar="BYTES",
    help="The largest request. Default: 4 MiB.",
)
@shared_options(["mask", "encoder", "network", "rule", "policies", "device", "vec-normalize"])
def serve(path: Path, port: int, host: str, token: str | None, max_body: int, **flags: Any) -> None:
    """Serve a policy or a team at POST /act, and pick up its newer checkpoints.

    \b
    maskrl serve runs/taxi --port 8000      then open http://127.0.0.1:8000/docs
    """
    with command_output(as_json=False):
        if not all(map(find_spec, ("fastapi", "uvicorn"))):
            raise SettingsError('Serving needs FastAPI and uvicorn: pip install "maskrl[serve]"')
        import uvicorn

        from maskrl.serving.app import make_app
        from maskrl.serving.reloading import ServedPlayer

        if token is not None and not (token and token.isascii()):
            raise SettingsError("The token is empty, or not ASCII. Give another, or none.")
        if token is None and host not in ("127.0.0.1", "localhost", "::1"):
            warnings.warn(
                f"Anyone who reaches {host} can use the policy. Set --token.", stacklevel=1
            )
        path = path.expanduser()
        served = ServedPlayer(path, partial(maskrl.load, path, **parse_flags(passed_flags(flags))))
        say(f"serving {path} on {host}, port {port}. Its routes are described at /docs.")
        with served.watching():
            app = make_app(served, token, max_body)
            uvicorn.run(app, host=host, port=port, log_level="warning", access_log=False)
