"""`fedflower fleet`: set up real devices, change them and see how they do."""

from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fedflower.fleet.keys import KeyPair
    from fedflower.fleet.stored import StoredFleet

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None)

FleetFolder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of `fleet init`.", show_default=False)]
Names = Annotated[list[str], typer.Argument(metavar="NAME...", help="One device or several.", show_default=False)]
_EXPIRY_WARNING_DAYS = 90


@app.callback()
def fleet() -> None:
    """Set up real devices, change them and see how they do.

    \b
    Example:
      fedflower fleet init my-fleet --host fleet.example.org --devices 4
    """


AuthorityKey = Annotated[
    Path | None, typer.Option("--ca-key", metavar="FILE", help="The authority's key, if it is no longer DIR/ca/ca.key.")
]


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
        str, typer.Option(metavar="PATH", help="Where each machine has fedflower's programs.")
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


@app.command()
def add(
    folder: FleetFolder,
    names: Names,
    dataset: Annotated[
        str | None, typer.Option(metavar="PATH", help="Where they keep their own data, if not where the others do.")
    ] = None,
    ca_key: AuthorityKey = None,
) -> None:
    """Write keys and service files for new devices, and register them.

    Each takes the lowest free partition id. Where the SuperLink cannot be reached, operator/register.sh registers them
    later.

    \b
    Example:
      fedflower fleet add my-fleet west
    """
    from fedflower.base.errors import RunError
    from fedflower.fleet import layout
    from fedflower.fleet.changes import add_devices, find_authority
    from fedflower.fleet.control import connect
    from fedflower.fleet.steps import render_device_steps
    from fedflower.fleet.stored import StoredFleet

    stored = StoredFleet.open(folder)
    authority = find_authority(stored, ca_key)
    added = add_devices(stored, _split(names), dataset)
    typer.echo("Added " + ", ".join(f"{device.name} (partition-id {device.partition_id})" for device in added) + ".")
    _sign_the_roster(stored, authority)
    try:
        with connect(stored) as control:
            for device in added:
                control.register(device.name, stored.public_key(device.name))
        typer.echo("Registered with the SuperLink.")
    except RunError as error:
        typer.echo(f"Not registered yet. {error} Then run {stored.folder / layout.OPERATOR / layout.REGISTER_SCRIPT}.")
    typer.echo(f"\n{render_device_steps(stored.spec(), stored.folder, added)}")


@app.command()
def remove(folder: FleetFolder, names: Names, ca_key: AuthorityKey = None) -> None:
    """Make devices' keys stop working, and delete their files from DIR.

    The SuperLink must be reachable. A key that DIR does not hold goes by the name or node id that `fleet status` shows.

    \b
    Example:
      fedflower fleet remove my-fleet south
    """
    from fedflower.fleet.changes import find_authority, remove_devices
    from fedflower.fleet.control import connect
    from fedflower.fleet.stored import StoredFleet

    stored = StoredFleet.open(folder)
    authority = find_authority(stored, ca_key)
    with connect(stored) as control:
        removed = remove_devices(stored, control, _split(names))
    typer.echo(f"Removed {', '.join(removed)}. The SuperLink now refuses {'its key' if len(removed) == 1 else 'them'}.")
    _sign_the_roster(stored, authority)
    left = stored.devices_at_hand()
    if [device.partition_id for device in left] != list(range(len(left))):
        chosen = ",".join(device.name for device in left)
        typer.echo(f"The partition ids have a gap. Until `fleet add` fills it, train with --set devices={chosen}")


@app.command()
def status(
    folder: FleetFolder,
    run: Annotated[
        Path | None,
        typer.Option(metavar="RUN_DIR", help="Take the rounds from this run, not from the server's latest."),
    ] = None,
) -> None:
    """Show who is online, and each device's last round, its time and its last failure or refusal.

    The rounds come from run folders, which lie on the server. Elsewhere, give a copy of one with --run.

    \b
    Example:
      fedflower fleet status my-fleet
    """
    from fedflower.fleet.control import connect
    from fedflower.fleet.keys import expiry
    from fedflower.fleet.status import add_refusals, device_statuses, latest_runs, render_statuses
    from fedflower.fleet.stored import StoredFleet
    from fedflower.runs.reader import load_run

    stored = StoredFleet.open(folder)
    with connect(stored) as control:
        runs = [load_run(run)] if run else latest_runs(stored, control)
        statuses = device_statuses(stored, control.nodes(), runs)
        add_refusals(statuses, control.failed_runs())
    typer.echo(render_statuses(statuses))
    if not runs:
        typer.echo(
            "No rounds are shown, since no run folder of this fleet can be read here. On the server, only root and "
            "the service's user can read them. Or give a copy with --run."
        )
    expires = expiry(stored.ca_certificate())
    advice = " Run `fedflower fleet renew`." if (expires - datetime.now(UTC)).days < _EXPIRY_WARNING_DAYS else ""
    typer.echo(f"The certificates in this folder expire on {expires:%Y-%m-%d}.{advice}")


@app.command()
def renew(folder: FleetFolder, ca_key: AuthorityKey = None) -> None:
    """Renew the certificates for ten years, with a new key for the server.

    The devices keep their keys, and stay connected with their old ca.crt until it expires. The units of an earlier
    release are brought up to date. The command prints what to copy where.

    \b
    Example:
      fedflower fleet renew my-fleet --ca-key /media/usb/ca.key
    """
    from fedflower.fleet import changes
    from fedflower.fleet.keys import expiry
    from fedflower.fleet.steps import render_renewal_steps
    from fedflower.fleet.stored import StoredFleet

    stored = StoredFleet.open(folder)
    old_expiry = expiry(stored.ca_certificate())
    changes.renew(stored, ca_key)
    steps = render_renewal_steps(stored.spec(), old_expiry)
    typer.echo(f"Renewed until {expiry(stored.ca_certificate()):%Y-%m-%d}.\n\n{steps}")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    operator: Annotated[Path, typer.Option(metavar="FILE", help="The hash of the operator's credential.")],
) -> None:
    """Be the fleet's SuperLink, which only the operator can give a run. The server's unit starts this.

    All other options are those of flower-superlink.

    \b
    Example:
      fedflower fleet serve --operator operator.sha256 --enable-supernode-auth --database state.db ...
    """
    from fedflower.fleet import superlink

    superlink.serve(operator, context.args)


def _sign_the_roster(stored: "StoredFleet", authority: "KeyPair | None") -> None:
    from fedflower.fleet import layout
    from fedflower.fleet.changes import update_roster

    if authority is None:
        typer.echo("The roster is as before, since the authority's key is not here. Run `fleet renew --ca-key FILE`.")
        return
    update_roster(stored, authority)
    file = layout.SERVER / layout.ROSTER
    typer.echo(f"Copy {stored.folder / file} over the server's own {file}. It counts from the next run on.")


def _split(names: list[str]) -> list[str]:
    """`a,b` as in `init --names`, or `a b`."""
    return [name.strip() for text in names for name in text.split(",")]
