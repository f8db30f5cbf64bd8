"""`fedflower site`: on a device, what may run there and what has left it."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)

Device = Annotated[
    str | None,
    typer.Option(metavar="NAME_OR_DIR", help="The device, unless it is the only one in /etc/fedflower/devices."),
]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


@app.callback()
def site() -> None:
    """On a device: see its policy and what it has sent, approve a plug-in, or erase old runs. Run these as root.

    \b
    Example:
      fedflower site status
    """


@app.command()
def status(device: Device = None) -> None:
    """Show the policy, the plug-ins that await approval, and the privacy budget that is left.

    \b
    Example:
      fedflower site status
    """
    from fedflower.site.device import InstalledDevice
    from fedflower.site.summaries import render_status

    typer.echo(render_status(InstalledDevice.find(device)))


@app.command()
def log(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="The start of a run's id, to see each of its answers.")
    ] = None,
    device: Device = None,
) -> None:
    """Show each run, its settings, what was sent and its size, and each refusal.

    \b
    Example:
      fedflower site log 3f2a
    """
    from fedflower.site.device import InstalledDevice
    from fedflower.site.summaries import render_log, render_run

    entries = InstalledDevice.find(device).log.entries()
    typer.echo(render_run(entries, run) if run else render_log(entries))


@app.command()
def approve(
    plugin: Annotated[
        str | None, typer.Argument(metavar="[MODULE:NAME]", help="Without it, those that the last refused run needs.")
    ] = None,
    device: Device = None,
    yes: Yes = False,
) -> None:
    """Show a plug-in's source, and let the device run exactly that.

    An approved plug-in can do all that the service's user can, and so can send the photos away. Read it first.

    \b
    Example:
      fedflower site approve my_rule:MyRule
    """
    from fedflower.base.text import printable
    from fedflower.fleet.policy import read_policy
    from fedflower.site.approval import Candidate, waiting_offers
    from fedflower.site.device import InstalledDevice

    installed = InstalledDevice.find(device)
    offers = waiting_offers(installed.state, read_policy(installed.policy_file).plugins)
    if not plugin and not offers:
        typer.echo("No plug-in awaits approval.")
    for spec in [plugin] if plugin else offers:
        candidate, name = Candidate.find(spec, offers.get(spec, {})), printable(spec)
        typer.echo(f"{candidate.listing()}\n{name} {candidate.origin}. Its SHA-256 is {candidate.digest}.")
        if yes or typer.confirm("It could read this site's photos, and send them away. Let it run here?", abort=True):
            candidate.approve(installed.policy_file)
            typer.echo(f"Approved {name} in {installed.policy_file}.")


@app.command()
def erase(
    older_than: Annotated[
        int, typer.Option(metavar="DAYS", min=0, max=36_500, help="Keep the runs that were active since then.")
    ] = 0,
    unfinished: Annotated[bool, typer.Option("--unfinished", help="Also runs that may still be going on.")] = False,
    device: Device = None,
    yes: Yes = False,
) -> None:
    """Erase the client state and the copies of images that old runs have left, and the caches.

    An erased run may no longer resume. The site's own photos, the log and the privacy books stay.

    \b
    Example:
      fedflower site erase --older-than 30
    """
    from fedflower.base.machine import in_bytes
    from fedflower.base.text import counted, first_few
    from fedflower.site.device import InstalledDevice
    from fedflower.site.erasing import leftovers

    found = leftovers(InstalledDevice.find(device), timedelta(days=older_than), unfinished)
    if found.unfinished:
        typer.echo(f"{first_few(found.unfinished)} may still be going on, so it and the caches stay. See --unfinished.")
    if not found.runs and not found.shared:
        typer.echo("There is nothing to erase.")
        return
    typer.echo("\n".join(map(str, found.runs + found.shared)))
    what = (
        f"{counted(len(found.runs), 'run')}{' and the caches' if found.shared else ''}, {in_bytes(found.size)} in all"
    )
    if yes or typer.confirm(f"Erase {what}?", abort=True):
        found.erase()
        typer.echo(f"Erased {what}.")


@app.command()
def serve(
    policy: Annotated[Path, typer.Option(metavar="FILE", help="The site's policy. Without it, the defaults hold.")],
    superlink: Annotated[str, typer.Option(metavar="HOST:PORT", help="The fleet's public address.")],
    root_certificates: Annotated[Path, typer.Option(metavar="FILE", help="The fleet's ca.crt.")],
    auth_supernode_private_key: Annotated[Path, typer.Option(metavar="FILE", help="The device's key.")],
    node_config: Annotated[str, typer.Option(metavar="'KEY=VALUE ...'", help="As for flower-supernode.")],
) -> None:
    """Be a device of a fleet, under the site's policy. The device's unit starts this.

    \b
    Example:
      fedflower site serve --policy policy.toml --superlink fl.example.org:443 --node-config partition-id=0 ...
    """
    from flwr.common.config import parse_config_args

    from fedflower.base.errors import InputError
    from fedflower.site import service

    try:
        parsed = parse_config_args([node_config])
    except ValueError as error:
        raise InputError(f"--node-config: {error}") from None
    service.serve(superlink, root_certificates, auth_supernode_private_key, parsed, policy.absolute())
