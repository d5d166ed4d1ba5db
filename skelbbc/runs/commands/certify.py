"""Certifying the models of a run, and keeping their certificates."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

from skelbbc.attacks.engine.attack import BATCH_SIZE
from skelbbc.core import parallel, plugins
from skelbbc.core.capabilities import has_certificate, is_certifiable
from skelbbc.core.errors import UsageError
from skelbbc.core.examples import Examples, check_counts
from skelbbc.core.files import digest, locked
from skelbbc.core.settings import with_field_names
from skelbbc.core.threats import Threat
from skelbbc.datasets import Store
from skelbbc.defenses import CertifiedGuard, Denoised
from skelbbc.defenses.draws import deviation
from skelbbc.evaluation import certificates
from skelbbc.evaluation.records import CertificateSummary
from skelbbc.runs import attack_spec
from skelbbc.runs.commands.defend import defend
from skelbbc.runs.documents import header, out_folder
from skelbbc.runs.models.defenses import plan_defense, setting_names
from skelbbc.runs.models.storage import asks_black_box, checked_model, follows, identity, load_model
from skelbbc.runs.options import JobOptions, pick_device
from skelbbc.runs.records import CertificateKey, CertificateRecord, DefensePlan, SettingValues
from skelbbc.runs.results import CERTIFICATE_FORMAT, certificate_file, certificates_of, clips_key, read_certificates
from skelbbc.runs.run import VICTIM, ModelFolder, Run
from skelbbc.viz.documents import CertificateDocument
from skelbbc.viz.report import write_certificate_report
from skelbbc.viz.tables.certificates import write_certificates


@plugins.one_command()
def certify(
    *,
    run: Run | str | Path | None = None,
    models: tuple[str, ...] = (),
    sigma: str | None = None,
    settings: Mapping[str, object] | None = None,
    draws: int = certificates.DRAWS,
    confidence: float = certificates.CONFIDENCE,
    eps: str | None = None,
    norm: str = "linf",
    on: str = "test",
    limit: int | None = None,
    out: str | Path | None = None,
    data: str | Path | None = None,
    seed: int = 0,
    batch_size: int = BATCH_SIZE,
    device: str = "auto",
) -> CertificateDocument:
    """Prove, for each example, a radius within which no attack changes the answer.

    A certified guard's proof is deterministic. Any other is for a vote over noisy copies of the input, and a model that
    is no such vote first gets a denoiser, which the run keeps as a model. The same call resumes an interrupted one.

    Args:
        run: The run, or its folder. The default is the newest under `./runs`.
        models: The names of the models to certify. The default is the run's certified guards. It is the victim if
            there are none, or if `sigma` or `settings` describe a denoiser.
        sigma: The standard deviation of a new denoiser's noise, with its unit. The default is 1/6 of body height, or
            0.25 for images.
        settings: That denoiser's other settings by name, such as `epochs`.
        draws: The noisy copies for each certificate. More prove larger radii.
        confidence: The least probability that a certificate holds.
        eps: The budget for which to give a certified accuracy. The default is 10 mm, or 8/255.
        norm: Its norm: `linf`, or for a certified guard also `l2`.
        on: The split to measure on, `test` or `val`.
        limit: Take a class-balanced subset of this many examples.
        out: A folder for `certificates.html` and `.csv`. The default is the run.
        data: Where the run's dataset is now, if it has moved.
        seed: Seeds all random choices.
        batch_size: Examples in each pass through the model.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if there is one.

    Returns:
        The document that `--json` prints. Each entry of `models` has the certified `robust_accuracy` at `eps`, its
        `curve` over all radii, and the rows of its `examples`.

    Example:
        >>> made = skelbbc.runs.train("synthetic", size="tiny", defense="none", settings={"epochs": 1})
        >>> found = certify(run=made["run"], settings={"epochs": 1, "width": 8, "draws": 1}, draws=10, limit=2)
        >>> [(name, model["count"]) for name, model in found["models"].items()]
        [('denoised', 2)]
    """
    check_counts(limit=limit, batch_size=batch_size)
    certificates.check_counts(draws, confidence)
    run = Run.open(run)
    target = out_folder(out, run.path)
    with parallel.joined(pick_device(device)):
        store, given = run.shared_data(data), dict(settings or {}) | ({"sigma": sigma} if sigma else {})
        given = with_field_names(given, setting_names(Denoised))
        threat, examples = store.domain.threat(norm, eps), attack_spec.pick_examples(run, store, on, limit)
        options = JobOptions(on=on, seed=seed, batch_size=batch_size, device=device, data=data)
        chosen = run.models(models or (() if given else _guards(run)) or (VICTIM,))
        folders = [_certifiable(run, folder, threat, given, options) for folder in chosen]
        found = {
            folder.name: _certified(run, folder, store, examples, draws, confidence, threat, options)
            for folder in folders
        }
        document: CertificateDocument = {
            **header(run),
            "units": store.domain.units,
            "classes": list(store.description.classes),
            "seed": seed,
            "split": on,
            "models": found,
        }

        def write() -> CertificateDocument:
            page = write_certificate_report(target / "certificates.html", document)
            table = write_certificates(target / "certificates.csv", document)
            return {**document, "files": {"report": str(page), "csv": str(table)}}

        return parallel.on_rank_zero(write)


def _guards(run: Run) -> tuple[str, ...]:
    return tuple(each.name for each in run.all_models() if each.finished and each.read()["kind"] == CertifiedGuard.kind)


def _certifiable(
    run: Run, folder: ModelFolder, threat: Threat, settings: SettingValues, options: JobOptions
) -> ModelFolder:
    """The model itself if it has a certificate, or else a denoiser in front of it."""
    model = load_model(run, folder.name)
    if has_certificate(model, threat):
        if settings:
            raise UsageError(f"{folder.path}: its certificate uses no noise, so --sigma and --set do not apply.")
        return folder
    if threat.norm != "linf":
        raise UsageError(
            f"{folder.path}: it has no certificate for --norm {threat.norm}. A certified guard has one for linf and "
            "l2. Smoothing gives its accuracy for linf, and each L2 radius in certificates.csv."
        )
    if certificates.can_certify(model):
        if settings:
            raise UsageError(f"{folder.path}: its noise is fixed, so --sigma and --set do not apply. Omit --model.")
        return folder
    if any(has_certificate(part, threat) for part in model.modules()):
        raise UsageError(
            f"{folder.path}: what goes around a certified guard can change its answer, so this model has no "
            "certificate. Certify the guard itself, or put the guard last, as in bbc+certified-guard."
        )
    if asks_black_box(model):
        raise UsageError(
            f"{folder.path}: a denoiser learns from gradients, and this model gives none. Add noise without one, by "
            f"`skelbbc defend smoothing --model {folder.name} --name smoothed`, and certify with --model smoothed."
        )
    plan = plan_defense(Denoised.kind, "paper", settings, options.seed, folder.name)
    denoiser = parallel.on_rank_zero(lambda: _place(run, plan, list(settings)))
    if not parallel.on_rank_zero(lambda: denoiser.finished):
        defend(
            Denoised.kind,
            run=run,
            name=denoiser.name,
            model=folder.name,
            settings=settings,
            data=options.data,
            seed=options.seed,
            device=options.device,
        )
    return denoiser


def _place(run: Run, plan: DefensePlan, given: list[str]) -> ModelFolder:
    """Of the denoiser. One that is finished serves if it has the `given` settings, whatever its others and its seed."""
    domain, parent = run.problem.domain, plan["parent"]

    def sigma_of(values: SettingValues) -> float:
        return round(deviation(domain, cast(str, values["sigma"]), domain.unit), 9)  # 5cm is 50mm

    def asked(values: SettingValues) -> SettingValues:
        return {key: sigma_of(values) if key == "sigma" else values.get(key) for key in given}

    def serves(folder: ModelFolder) -> bool:
        record = folder.read()
        if record["finished"] is None:
            return follows(record, plan)
        is_denoiser = (record["kind"], record["parent"]) == (Denoised.kind, parent)
        return is_denoiser and asked(record["settings"]) == asked(plan["settings"])

    name = Denoised.kind if parent == VICTIM else f"{parent}+{Denoised.kind}"
    if "sigma" in given:
        name += "-" + domain.format_size(sigma_of(plan["settings"])).replace(" ", "").replace("/", "-")
    usual = run.model(name)
    if not usual.record_file.exists() or serves(usual):
        return usual
    others = (folder for folder in run.all_models() if folder.name.startswith(f"{name[:57]}.") and serves(folder))
    return next(others, run.model(f"{name[:57]}.{digest(plan)[:6]}"))


def _certified(
    run: Run,
    folder: ModelFolder,
    store: Store,
    examples: Examples,
    draws: int,
    confidence: float,
    threat: Threat,
    options: JobOptions,
) -> CertificateRecord:
    model, domain = checked_model(run, folder, store, options.device, options.batch_size), store.domain
    key: CertificateKey = {
        "draws": draws,
        "confidence": confidence,
        "seed": options.seed,
        "split": options.on,
        "budget": threat.eps,
        "model": digest(identity(run, folder)),
        "clips": clips_key(store, examples),
    }
    threshold, sigma = folder.read().get("threshold"), model.sigma if is_certifiable(model) else 0.0
    if deterministic := not is_certifiable(model):
        key |= {"draws": 0, "confidence": 1.0, "seed": 0, "norm": threat.norm, "threshold": threshold}
    path = certificate_file(folder, key)
    checkpoint = path.with_suffix(".pt")
    with ExitStack() as held:
        parallel.on_rank_zero(lambda: held.enter_context(locked(path.parent)))
        if not parallel.on_rank_zero(path.exists):
            job = partial(
                certificates.certify,
                model,
                examples,
                batch_size=options.batch_size,
                checkpoint=checkpoint,
                title=f"Certifying {folder.name}",
            )
            if deterministic:
                found = job(eps=threat.eps, norm=threat.norm, threshold=threshold)
            else:
                earlier = parallel.on_rank_zero(lambda: _proved(folder, key))
                found = earlier or job(draws=draws, confidence=confidence, seed=options.seed)
            record = {
                **key,
                **certificates.summarize_certificates(found, examples.ids.tolist(), threat.eps),
                **({"proof": found.details} if isinstance(found, certificates.DeterministicCertificates) else {}),
                "sigma": sigma,
                "sigma_text": domain.format_size(sigma),
                "threat": domain.format_threat(threat),
                "finished": time.time(),
            }
            parallel.on_rank_zero(lambda: CERTIFICATE_FORMAT.write_json(path, record))
        parallel.on_rank_zero(lambda: checkpoint.unlink(missing_ok=True))
    return parallel.on_rank_zero(lambda: read_certificates(path))


def _proved(folder: ModelFolder, key: CertificateKey) -> certificates.Certificates | None:
    """Those of the same job at any budget, as the votes do not depend on it."""
    for each in certificates_of(folder):
        if all(each.get(name) == value for name, value in key.items() if name != "budget"):
            return certificates.Certificates.from_summary(cast(CertificateSummary, each))
    return None
