"""`smidgen targets`."""

from __future__ import annotations

import json

import click

from smidgen.artifacts.backends import installed_backends
from smidgen.cli.terminal import json_option


@click.command("targets")
@json_option
def targets_command(as_json: bool) -> None:
    """List the targets of the installed backends."""
    targets = [
        {"name": target, "backend": name, "description": description}
        for name, backend in installed_backends().items()
        for target, description in backend.targets.items()
    ]
    if as_json:
        click.echo(json.dumps(targets, indent=2))
    elif not targets:
        click.echo("No backend is installed: add smidgen-cortex-m-backend or smidgen-arm-backend.")
    else:
        width = max(len(target["name"]) for target in targets)
        for target in targets:
            click.echo(f"{target['name']:<{width}}  {target['description']}")
