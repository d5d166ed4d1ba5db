"""A command for each defence. They differ in their help and in a few flags, all of which are settings."""

import click

from skelbbc.cli import options, output
from skelbbc.cli.options import Flag

_AROUND = click.option("--model", metavar="NAME", help="The model to go around.  [default: victim]")
_EPOCHS = click.option("--epochs", type=options.COUNT, help="[default: as the victim's]")
_HEADS = _AROUND, options.iterations, options.heads, options.batch_size
_TRANSITION = click.option("--transition", metavar="power|exponential", help="Of the soft label.  [default: power]")


def _attack(steps: int | str) -> tuple[Flag, ...]:
    return (
        click.option("--eps", metavar="SIZE", help="The budget to train at.  [default: 10mm, or 8/255]"),
        click.option("--norm", metavar="linf|l2|l1|l0", help="Its norm.  [default: linf]"),
        click.option(
            "--steps", "attack_steps", type=options.COUNT, help=f"Of the training attack.  [default: {steps}]"
        ),
    )


def _retrained(steps: int = 3) -> tuple[Flag, ...]:
    return *_attack(steps), _EPOCHS, options.batch_size


def _sigma(default: str) -> Flag:
    return click.option("--sigma", metavar="SIZE", help=f"The noise's deviation.  [default: {default}]")


def _draws(default: int) -> Flag:
    return click.option("--draws", type=options.COUNT, help=f"For each prediction.  [default: {default}]")


_VOTES = _sigma("1/60 of body height"), _draws(50)
_HALF = click.option("--half", is_flag=True, default=None, help="Leave half of each batch clean.")
_PARTICLES = click.option("--particles", type=options.COUNT, help="Copies of the network.  [default: 10]")
_JEM_EPOCHS = click.option("--epochs", type=options.COUNT, help="[default: 20]")
_SMALL = (
    _AROUND,
    click.option("--epochs", type=options.COUNT, help="[default: as many as make `--set updates`]"),
    click.option("--labels/--no-labels", default=None, help="Without them, learn the victim's answers.  [default: on]"),
    options.batch_size,
)
_CERTIFIED = (
    click.option("--eps", metavar="SIZE", help="The budget to be certified at.  [default: 10mm]"),
    click.option("--norm", metavar="linf|l2", help="Its norm.  [default: linf]"),
    click.option("--max-loss", type=float, metavar="POINTS", help="Of the victim's clean accuracy.  [default: 1]"),
    click.option("--tau", type=float, help="The shortlist's width.  [default: the smallest within --max-loss]"),
)
_DEFENSES: dict[str, tuple[str, tuple[Flag, ...]]] = {
    "certified-guard": ("Proven robustness for any motion victim, for `certify`.", (*_CERTIFIED, *_SMALL)),
    "purifier": ("A small robust network in front of the victim.", (*_attack(1), *_SMALL)),
    "guard": ("A small robust network beside the victim.", (*_attack(1), *_SMALL)),
    "control": ("The guard's small network alone, to show what the victim adds.", (*_attack(1), *_SMALL)),
    "denoised": ("Noise, a denoiser and a vote, for `certify`.", (_sigma("1/6 of body height"), _draws(10), *_SMALL)),
    "bbc": ("Bayesian Boundary Correction: small Bayesian heads on the victim.", (options.bbc_recipe, *_HEADS)),
    "bbc-trades": ("BBC's heads, with the loss of TRADES.", (*_attack(3), *_HEADS)),
    "bbc-ccat": ("BBC's heads, with the loss of CCAT and a threshold.", (*_attack(40), _TRANSITION, *_HEADS)),
    "noise": ("Gaussian noise on each input, as in bbc+noise.", (_AROUND, _sigma("10mm, or 8/255"))),
    "flip": (
        "Rejects inputs whose class flips under noise, as in bbc+flip.",
        (_AROUND, _sigma("10mm, or 8/255"), _draws(8)),
    ),
    "smoothing": ("Randomised smoothing: noise, a filter in time, and a vote.", (_AROUND, *_VOTES)),
    "aaa": ("The same labels, with scores that mislead attacks on scores.", (_AROUND,)),
    "pgd-at": ("A new model, trained on PGD's adversarial examples.", (*_retrained(), _HALF)),
    "smart-at": ("A new model, trained on SMART's adversarial examples.", _retrained(20)),
    "trades": ("A new model, trained to answer adversarial examples as it does clean ones.", _retrained()),
    "mart": ("A new model, whose adversarial training stresses doubtful examples.", _retrained()),
    "fat": ("A new model, trained on attacks that stop soon after an error.", _retrained(10)),
    "awp": ("A new model, trained against changes to its weights too.", _retrained()),
    "rat": ("A new model: TRADES with the Taylor terms of weight noise.", _retrained()),
    "lbgat": ("A new model, whose adversarial logits follow a clean network's.", _retrained()),
    "las-at": ("A new model, trained on attacks that a second network plans.", _retrained(13)),
    "ccat": ("A new model that is unsure of adversarial examples, and rejects them.", (*_retrained(40), _TRANSITION)),
    "adv-bnn": ("A new model with Gaussian weights, trained adversarially.", (*_retrained(), _draws(50))),
    "ig-bnn": ("New particles of a posterior, trained adversarially.", (*_retrained(), _PARTICLES)),
    "jem": ("A copy of the victim, tuned as an energy model, as in jem+bbc.", (_JEM_EPOCHS, options.batch_size)),
    "smoothing-trained": (
        "Smoothing around a new model that is trained for it.",
        (*_VOTES, _EPOCHS, options.batch_size),
    ),
}
_CUSTOM = "Your own defence.", (_AROUND, *_attack("its own"), _EPOCHS, options.batch_size)


def _command(kind: str, summary: str, flags: tuple[Flag, ...]) -> click.Command:
    @options.pass_run_flags
    def run(
        run_flags: options.RunFlags,
        settings: dict[str, str],
        seed: int,
        device: str,
        as_json: bool,
        name: str | None = None,
        model: str | None = None,
        recipe: str = "paper",
        data: str | None = None,
        **setting_flags: object,
    ) -> None:
        from skelbbc import runs

        chosen = options.with_flags(settings, **setting_flags)
        with run_flags.opened() as opened:
            document = runs.defend(
                kind,
                run=opened,
                name=name,
                model=model,
                recipe=recipe,
                settings=chosen,
                data=data,
                seed=seed,
                device=device,
            )
        output.emit(document, as_json, output.clean_table)

    name = click.option("--name", metavar="NAME", help="The new model's name in the run.  [default: the defence's]")
    shared = options.settings, options.moved_data, options.custom_code, options.fast_path, options.seed, options.device
    for flag in reversed([options.run, name, *flags, *shared, options.as_json]):
        flag(run)
    return click.command(kind, help=summary, short_help=summary)(run)


class _Defenses(options.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        last = cmd_name.rpartition("+")[2]
        if ":" in last or last.endswith(".py"):
            return _command(cmd_name, *_CUSTOM)
        known = super().get_command(ctx, last)
        return known if known is None or last == cmd_name else _command(cmd_name, *_DEFENSES[last])


@click.group(
    "defend",
    cls=_Defenses,
    commands=[_command(kind, *about) for kind, about in _DEFENSES.items()],
    subcommand_metavar="DEFENCE|A+B|FILE.py:CLASS [OPTIONS]",
)
def defend() -> None:
    """Add a defence to a run. Its victim stays as it is.

    A+B puts B around the run's model A, which is made first if need be.
    """
