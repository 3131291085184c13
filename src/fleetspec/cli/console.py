"""`fleetspec console`."""

import contextlib
import html
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from fleetspec.cli import queries
from fleetspec.cli.options import HERE, FleetPath, flag, option
from fleetspec.errors import UsageError


def register(app: typer.Typer) -> None:
    app.command()(console)


def console(
    port: Annotated[
        int, option("N", "The port on loopback. By default, any.", min=0, max=65535)
    ] = 0,
    no_browser: Annotated[bool, flag("--no-browser", "Only print the link.")] = False,
    fleet: FleetPath = HERE,
) -> None:
    """Open the console in a browser, through SSH, until Ctrl-C.

    It needs no `ingress` and no `operators`. The link holds a token for this run, which gives the
    role `admin` and signs approvals with your SSH key, so keep it to yourself.
    """
    from fleetspec.client.console import serving

    queries.warn_of_lost(loaded := queries.load(fleet))
    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(serving(loaded, port))
        except OSError as error:
            raise UsageError(f"--port {port}: {error.strerror}; choose another") from None
        print(f"The console of {loaded.name} is at {server.url}", flush=True)
        if not no_browser:
            # Every user of this machine can read a browser's command line, but not this file.
            page = Path(stack.enter_context(tempfile.TemporaryDirectory()), "console.html")
            page.write_text(f'<meta http-equiv="refresh" content="0;{html.escape(server.url)}">')
            threading.Thread(target=webbrowser.open, args=[page.as_uri()], daemon=True).start()
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()
