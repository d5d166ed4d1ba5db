"""A command for each attack. They differ in their help and in a few flags, most of which are settings."""

from typing import TypedDict, Unpack, cast

import click

from skelbbc.cli import options, output
from skelbbc.cli.attack_table import attack_table
from skelbbc.cli.options import Flag

_SETTINGS = "mode", "top", "loss", "steps", "restarts", "eot", "queries", "manifold", "change", "width", "dim", "mig"
_DEFAULT_BUDGET = "10mm in linf, 200mm in l2, 1m in l1, 10 in l0; for images 8/255, 128/255, 12 and 10"
_BOX_BUDGET = "10mm, or 8/255 for images"
_ACCESS = {"gradients": "the model's gradients", "scores": "only the model's scores", "labels": "only its labels"}


class _Arguments(TypedDict, total=False):
    """The flags that go to `runs.attack` as they are."""

    models: tuple[str, ...]
    recipe: str
    eps: str
    norm: str
    reach: str
    joints: str
    frames: str
    bone_cap: str
    target: str
    confident: bool
    surrogate: tuple[str, ...]
    blind: bool
    source_classes: tuple[str, ...]
    on: str
    limit: int
    data: str
    force: bool
    seed: int
    batch_size: int
    device: str


class _Details(TypedDict, total=False):
    metavar: str
    type: click.ParamType
    is_flag: bool


def _flag(name: str, text: str, default: object, **details: Unpack[_Details]) -> Flag:
    return click.option(name, help=text if default is None else f"{text}  [default: {default}]", **details)


def _gradients(steps: object, losses: str = "margin|ce", *, restarts: bool = True) -> list[Flag]:
    """The first of the `losses` is the default."""
    loss = _flag("--loss", "Cross-entropy can saturate; the margin cannot.", losses.split("|")[0], metavar=losses)
    return [
        *[loss] * bool(losses),
        _flag("--steps", "The most steps for an example, in each run.", steps, type=options.COUNT),
        *[_flag("--restarts", "Runs in all.", 1, type=options.COUNT)] * restarts,
        _flag("--eot", "Average each gradient over this many draws.", 1, type=options.COUNT),
    ]


def _queries(default: object) -> Flag:
    return _flag("--queries", "The most model calls for an example.", default, type=options.COUNT)


def _dim_and_mig(dim: str) -> list[Flag]:
    return [
        click.option(
            "--dim/--no-dim", default=None, help=f"Take gradients through a random transform.  [default: {dim}]"
        ),
        click.option("--mig/--no-mig", default=None, help="Average each over 20 points from zero.  [default: off]"),
    ]


def _threat(norms: str = "linf|l2|l1|l0", default: str = _DEFAULT_BUDGET) -> list[Flag]:
    return [
        _flag("--eps", "The budget, such as 5mm, 2px, 0.5% of body height, or 8/255.", default, metavar="SIZE"),
        _flag("--norm", "Its norm.", "linf", metavar=norms),
        *[options.reach] * ("l0" in norms),
        _flag("--joints", "Move only these, such as left_arm,head.", "all", metavar="LIST"),
        _flag("--frames", "Move only these, such as 0-9,30.", "all", metavar="LIST"),
        _flag("--bone-cap", "The most that a bone's length may change, such as 2%.", "any", metavar="FRACTION"),
    ]


_AUTHORS = _flag("--recipe", "authors: as BBC's authors ran it.", None, metavar="default|authors")
_PUBLISHED = _flag(
    "--recipe", "published: 200 steps of the whole budget, as in RobustBenchHAR.", None, metavar="default|published"
)
_SHARED = [
    _flag("--target", "Towards a class: a name, a number from 0, random or least-likely.", "any", metavar="CLASS"),
    _flag("--confident", "Go on after the first error, to the most confident one.", None, is_flag=True),
    click.option("--source-class", "source_classes", multiple=True, metavar="CLASS", help="Attack only this class."),
    click.option(
        "--surrogate",
        multiple=True,
        metavar="NAME|DIR",
        help="Query this model or run; the target model decides success. Repeat it for an ensemble.",
    ),
    _flag("--blind", "Craft on the surrogate alone, and show the target model each example once.", None, is_flag=True),
    *(options.settings, options.on, options.limit, options.force, options.moved_data, options.custom_code),
    *(options.fast_path, options.seed, options.device, options.batch_size, options.as_json),
]


def _command(name: str, summary: str, access: str, threat: str, *flags: Flag) -> click.Command:
    @options.pass_run_flags
    def run(run_flags: options.RunFlags, settings: dict[str, str], as_json: bool, **given: object) -> None:
        chosen = options.with_flags(settings, **{key: given.pop(key, None) for key in _SETTINGS})
        job = cast(_Arguments, given)
        if job.get("norm") and not job.get("eps") and (name in ("smart", "basar") or job.get("recipe") == "authors"):
            raise click.UsageError("--norm needs a budget: give --eps too.")
        if name == "smart":
            _smart_mode(chosen, job)
        elif name == "ciasa" and job.get("joints") and job.get("recipe") != "authors":
            chosen.setdefault("mode", "localised")
        from skelbbc import runs

        with run_flags.opened() as opened:
            document = runs.attack(name, run=opened, settings=chosen, **job)
        output.emit(document, as_json, attack_table)

    for flag in reversed([options.run, options.models, *flags, *_SHARED]):
        flag(run)
    text = f"{summary}\n\nAccess: {_ACCESS.get(access, access)}.\n\nThreat model: {threat}."
    return click.command(name, help=text, short_help=summary)(run)


def _smart_mode(settings: dict[str, object], job: _Arguments) -> None:
    """SMART has its goal among its settings."""
    if "top" in settings and settings.setdefault("mode", "anything-but-n") != "anything-but-n":
        raise click.UsageError("--top needs the mode anything-but-n.")
    if job.get("target") not in (None, "least-likely"):
        settings.setdefault("mode", "specified")
        settings |= {} if (target := job.pop("target")) == "random" else {"target": target}


_BALL, _BOX = "a ball in any norm", "an L∞ box"
_COMMANDS = [
    _command(
        *("smart", "SMART: follows gradients while it keeps the dynamics and bone lengths.", "gradients"),
        "no budget unless you give one; each clip stops at its first success",
        _flag(
            "--mode",
            "anything-but: any wrong class. anything-but-n: the label leaves the top N. specified: a target class.",
            "anything-but",
            metavar="NAME",
        ),
        _flag("--top", "The N of anything-but-n; selects that mode.", 3, type=options.COUNT),
        _flag(
            "--recipe",
            "authors: as BBC's authors ran it. original: the program of SMART's own paper.",
            None,
            metavar="default|authors|original",
        ),
        *(*_gradients(1000, restarts=False), *_threat(default="none")),
    ),
    _command(
        *("ciasa", "CIASA: smooth, natural poses with the clean bone lengths.", "gradients"),
        f"{_BOX}. The authors' recipe has no budget, and takes 1000 steps",
        _flag(
            "--mode",
            "basic: one budget. localised: only --joints move. advanced: the budget grows along each limb.",
            "basic",
            metavar="NAME",
        ),
        *(_AUTHORS, *_gradients(300), *_threat("linf", "10mm")),
    ),
    _command(
        *("basar", "BASAR: walks the decision boundary, on the motion manifold.", "labels"),
        "no budget unless you give one; it seeks the nearest adversarial example",
        _queries(3000),
        click.option("--manifold/--no-manifold", default=None, help="Project onto the manifold.  [default: on]"),
        *_threat(default="none"),
    ),
    _command(
        *("bone-length", "Changes only the body's proportions, alike in every frame.", "gradients"),
        "each bone grows or shrinks by at most a fraction of its length",
        *(_flag("--change", "That fraction.", 0.1, type=click.FLOAT), *_gradients(50)),
    ),
    _command(
        *("frame", "For images: changes only a frame around them.", "gradients", "the frame takes any colours"),
        *(_flag("--width", "As a fraction of the shorter side.", 0.1, type=click.FLOAT), *_gradients(100)),
        _flag("--eps", "A budget within the frame, such as 32/255.", "none", metavar="SIZE"),
    ),
    _command(
        *("autoattack", "For images: the reference AutoAttack, from the extra `autoattack`.", "gradients"),
        "a ball in L∞, L2 or L1",
        *_threat("linf|l2|l1", "8/255 in linf, 128/255 in l2, 12 in l1")[:2],
    ),
    _command(
        "fgsm",
        "One gradient step to the edge of the budget.",
        "gradients",
        _BALL,
        *_gradients(1, restarts=False),
        *_threat(),
    ),
    _command(
        "pgd",
        "Projected gradient descent, with momentum and backtracking.",
        "gradients",
        _BALL,
        _flag("--recipe", "ccat: 1000 short steps, as CCAT's authors ran it.", None, metavar="default|ccat"),
        *_gradients(100),
        *_threat(),
    ),
    _command(
        *("apgd", "Auto-PGD. With --loss targeted, run N aims at the N-th likeliest wrong class.", "gradients", _BALL),
        *(*_gradients(100, "margin|ce|dlr|targeted"), *_threat()),
    ),
    _command(
        *("mi-fgsm", "For transfer: gradient steps with momentum, and DIM or MIG.", "gradients", _BALL),
        *(_PUBLISHED, *_dim_and_mig("off"), *_gradients(20, restarts=False), *_threat()),
    ),
    _command(
        *("tasar", "For transfer: through Bayesian heads, and the motion's dynamics.", "gradients", _BOX),
        *(_PUBLISHED, *_gradients(20, "ce|margin", restarts=False), *_threat("linf", "10mm")),
    ),
    _command(
        *("smooth-fgsm", "For transfer: mi-fgsm with smoothed gradients, our strongest.", "gradients", _BALL),
        *(_PUBLISHED, *_dim_and_mig("on"), *_gradients(20, restarts=False), *_threat()),
    ),
    _command(
        *("fmn", "The fast minimum-norm attack.", "gradients"),
        "no budget unless you give one; it seeks the nearest adversarial example in --norm",
        *(*_gradients(100, "", restarts=False), *_threat("linf|l2|l1", "none")),
    ),
    _command(
        "square",
        "Square: random search, one window at a time.",
        "scores",
        _BOX,
        _queries(5000),
        *_threat("linf", _BOX_BUDGET),
    ),
    *(
        _command(
            name,
            summary,
            "scores",
            "an L∞ box or an L2 ball",
            _queries(queries),
            *_threat("linf|l2", "10mm in linf, 200mm in l2; for images 8/255 and 128/255"),
        )
        for name, summary, queries in (
            ("bandits", "Bandits: follows a coarse guess of the gradient.", 10_000),
            ("query-limited", "PGD on gradients that are estimated from scores.", 5000),
        )
    ),
    _command(
        "simple", "Tries one coordinate after another.", "scores", _BOX, _queries(2000), *_threat("linf", _BOX_BUDGET)
    ),
    _command("geometry", "Heads for training examples of other classes.", "scores", _BALL, _queries(1000), *_threat()),
    _command("random", "Tries random points within the budget.", "scores", _BALL, _queries(5000), *_threat()),
]


class _Attacks(options.Group):
    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if ":" not in cmd_name and not cmd_name.endswith(".py"):
            return super().get_command(ctx, cmd_name)
        return _command(
            *(cmd_name, "Your own attack.", "as its class declares", f"{_BALL}; `--eps none` for no budget"),
            _flag("--recipe", "One of its class's `recipes`.", None, metavar="NAME"),
            *(*_gradients("its own", ""), _queries("any number"), *_threat()),
        )


@click.group("attack", cls=_Attacks, commands=_COMMANDS, subcommand_metavar="ATTACK|FILE.py:CLASS [OPTIONS]")
def attack() -> None:
    """Attack a run's victim and its defences."""
