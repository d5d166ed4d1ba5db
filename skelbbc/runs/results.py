"""Finding a run's stored results: the keys that they are kept under, and those that still hold for a model.

A result is reused only under a key that has all that it depends on.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import cast

from skelbbc.attacks import APGD, Attack, Goal, ResultFolder
from skelbbc.attacks.screening import ScreeningPGD
from skelbbc.core import plugins
from skelbbc.core.examples import Examples
from skelbbc.core.files import Format, digest
from skelbbc.core.models import fast_path_settings
from skelbbc.datasets import Store
from skelbbc.evaluation.stored import key_for
from skelbbc.evaluation.worst_case import Storage
from skelbbc.runs.models.storage import identity
from skelbbc.runs.records import AttackJob, CertificateKey, CertificateRecord, CodeKey, JobKey
from skelbbc.runs.run import VICTIM, ModelFolder, Run
from skelbbc.viz.documents import ModelCertificates

CERTIFICATE_FORMAT = Format("certificates", 1)
_CERTIFICATES = "certificates"


def job_key(seed: int, on: str) -> JobKey:
    """What the results of every attack depend on, whichever command runs it."""
    key: JobKey = {"seed": seed, "split": on}
    if not (path := fast_path_settings()).enabled or path.bfloat16:
        key["gradients"] = "bfloat16" if path.enabled else "plain"
    return key


def code_key(name: str) -> CodeKey:
    """Tells apart custom attacks, and the versions of their file. A built-in attack needs none."""
    if not plugins.is_custom(name):
        return {}
    name = plugins.resolved(name)
    key: CodeKey = {"class": name.rpartition(":")[2], "code": plugins.source_hash(name)}
    if imports := plugins.imports_key(name):
        key["imports"] = imports["imports"]
    return key


def attack_job(attack: Attack, goal: Goal | None, name: str, seed: int, on: str) -> AttackJob:
    """The part of an attack's key that is the same for every model. `name` is the attack as the user gave it."""
    job = {"attack": attack.describe(), **key_for(attack, {**job_key(seed, on)})}
    if goal:
        job["goal"] = goal.describe()
    return cast(AttackJob, {**job, **code_key(name)})


def clips_key(store: Store, examples: Examples) -> list[str]:
    return [store.fingerprint, digest(examples.ids.tolist())]


def storage_of(run: Run, folder: ModelFolder, store: Store, on: str, seed: int, force: bool = False) -> Storage:
    """Where an evaluation of this model keeps its results, and the earlier attacks on the same model and data."""
    model, victim = identity(run, folder), identity(run, run.model(VICTIM))

    def current(stored: Iterable[ResultFolder]) -> list[ResultFolder]:
        records = ((results, results.read_record()) for results in stored)
        wanted = model, store.fingerprint, False
        return [each for each, record in records if (record["model"], record["clips"][0], "distal" in record) == wanted]

    place = folder.attacks_folder
    evaluated = current(ResultFolder(record.parent) for record in sorted(place.glob("suite/*/attack.json")))
    key = {**job_key(seed, on), "model": model}
    return Storage(place, key, store.fingerprint, victim, current(folder.attacks()), force, folder.name, evaluated)


def attack_names(results: ResultFolder) -> list[str]:
    """What a user may call these results. An evaluation lists its screening in the place of its first APGD."""
    name = str(results.read_record()["attack"]["name"])
    return [name, APGD.name] if name == ScreeningPGD.name else [name]


def certificate_file(folder: ModelFolder, key: CertificateKey) -> Path:
    return folder.path / _CERTIFICATES / f"{digest(key)}.json"


def read_certificates(path: Path) -> CertificateRecord:
    required = "model", "split", "finished", "curve", "examples"
    return cast(CertificateRecord, CERTIFICATE_FORMAT.read_json(path, required, "Delete it, and certify again."))


def certificates_of(folder: ModelFolder) -> list[CertificateRecord]:
    """The newest first."""
    return sorted(
        map(read_certificates, folder.path.glob(f"{_CERTIFICATES}/*.json")), key=lambda each: -each["finished"]
    )


def stored_certificates(run: Run, split: str) -> dict[str, ModelCertificates]:
    """The newest of each model that has any on this split, without the rows of their examples."""
    newest: dict[str, ModelCertificates] = {}
    for folder in run.all_models():
        found = [each for each in certificates_of(folder) if each["split"] == split]
        model = digest(identity(run, folder)) if found and folder.finished else None
        if current := [each for each in found if each["model"] == model]:
            brief = {name: value for name, value in current[0].items() if name != "examples"}
            newest[folder.name] = cast(ModelCertificates, brief)
    return newest
