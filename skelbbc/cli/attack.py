from typing import Any

import click

from skelbbc.cli import options, output


@click.group("attack", cls=options.Group, subcommand_metavar="ATTACK [OPTIONS]")
def attack() -> None:
    """Attack a run's victim and its defences."""


@attack.command()
@options.run
@click.option("--model", "models", multiple=True, metavar="NAME", help="A model to attack. Repeatable.  [default: all]")
@click.option(
    "--mode",
    metavar="NAME",
    help="anything-but: any wrong class. anything-but-n: the label leaves the top N. specified: a target class.  "
    "[default: anything-but]",
)
@click.option("--top", type=options.COUNT, help="The N of anything-but-n; selects that mode.  [default: 3]")
@click.option("--target", metavar="CLASS", help="A name, or a number from 0; selects that mode.  [default: random]")
@click.option("--loss", metavar="margin|ce", help="Cross-entropy can saturate; the margin cannot.  [default: margin]")
@click.option(
    "--recipe", default="default", metavar="default|authors", help="authors: the published settings and loss."
)
@click.option("--steps", type=options.COUNT, help="The most steps for a clip.  [default: 1000]")
@click.option("--eps", metavar="SIZE", help="A budget, such as 10mm or 0.5% of body height.  [default: none]")
@click.option("--norm", metavar="linf|l2", help="The budget's norm.  [default: linf]")
@options.settings
@click.option("--on", type=click.Choice(["val", "test"]), default="test", help="The split.  [default: test]")
@click.option("--limit", type=options.COUNT, help="Take a class-balanced subset of this many clips.")
@options.moved_data
@options.own_code
@options.fast_path
@options.seed
@options.device
@options.batch_size
@options.as_json
def smart(
    mode: str | None,
    top: int | None,
    target: str | None,
    loss: str | None,
    steps: int | None,
    settings: dict[str, str],
    as_json: bool,
    **job: Any,
) -> None:
    """SMART: follows gradients while it keeps the motion's dynamics and bone lengths.

    It has no budget unless you give one, and stops each clip at its first success.
    """
    if job["norm"] and not job["eps"]:
        raise click.UsageError("--norm needs a budget: give --eps too.")
    mode = mode or ("anything-but-n" if top else "specified" if target else None)
    if top and mode != "anything-but-n":
        raise click.UsageError("--top needs the mode anything-but-n.")
    from skelbbc import runs

    chosen = options.with_flags(settings, mode=mode, top=top, target=target, loss=loss, steps=steps)
    with options.opened(job):
        document = runs.attack("smart", settings=chosen, **options.with_flags({}, **job))
    output.emit(document, as_json, output.attack_table)
