"""`fedflower fleet`: set up real devices."""

from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)


@app.callback()
def fleet() -> None:
    """Set up real devices.

    \b
    Example:
      fedflower fleet init my-fleet --host fleet.example.org --devices 4
    """


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.", show_default=False)],
    host: Annotated[str, typer.Option(metavar="NAME_OR_IP", help="Where devices reach the server.")],
    devices: Annotated[int | None, typer.Option(metavar="N", help="Make device-0, device-1 and so on.")] = None,
    names: Annotated[
        str | None, typer.Option(metavar="A,B,C", help="Name the devices, in the order of their partition ids.")
    ] = None,
    port: Annotated[int, typer.Option(metavar="N", help="The proxy's public port.")] = 443,
    superlink_port: Annotated[int, typer.Option(metavar="N", help="The SuperLink's port, on loopback only.")] = 8000,
    listen: Annotated[
        str | None, typer.Option(metavar="IP", help="The one address that the proxy listens on, in place of all.")
    ] = None,
    dataset: Annotated[str | None, typer.Option(metavar="PATH", help="Where each device keeps its own data.")] = None,
    user: Annotated[str, typer.Option(metavar="NAME", help="The account that runs the services.")] = "fedflower",
    bin_dir: Annotated[
        str, typer.Option(metavar="PATH", help="Where each machine has Flower's programs.")
    ] = "/opt/fedflower/bin",
    install_dir: Annotated[
        str, typer.Option(metavar="PATH", help="Where each machine will keep its part of DIR.")
    ] = "/etc/fedflower",
) -> None:
    """Write certificates, keys and service files for a server and its devices.

    DIR gets a folder for the server, one for each device and one for the operator. Nothing is installed or started:
    the command prints the steps that remain.

    \b
    Example:
      fedflower fleet init my-fleet --host 10.0.0.5 --names north,south,east --dataset /srv/images
    """
    from fedflower.fleet import FleetSpec, make_devices, write_fleet
    from fedflower.fleet.steps import render_steps

    device_names = None if names is None else [name.strip() for name in names.split(",")]
    spec = FleetSpec(
        host=host,
        devices=make_devices(devices, device_names, dataset),
        port=port,
        superlink_port=superlink_port,
        listen=listen,
        user=user,
        bin_dir=PurePosixPath(bin_dir),
        install_dir=PurePosixPath(install_dir),
    )
    folder = write_fleet(spec, folder)
    typer.echo(f"Wrote {folder}. No machine needs ca/ca.key: keep it offline.\n\n{render_steps(spec, folder)}")
