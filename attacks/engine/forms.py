"""Which form of a model an attack queries, and in which precision it takes the gradients.

There are three, each slower and safer than the last: gradients in bfloat16, the fast form in float32, the model itself.
"""

from contextlib import suppress
from dataclasses import replace

from torch import nn

from skelbbc.attacks.engine.folded_check import forms_agree, is_folded
from skelbbc.attacks.engine.precision_note import Precision, PrecisionNote
from skelbbc.attacks.engine.rule import Access
from skelbbc.attacks.engine.search import Search, Setup
from skelbbc.core import bfloat16, tuning
from skelbbc.core.capabilities import can_fold, is_randomized
from skelbbc.core.examples import Batch
from skelbbc.core.freezing import fast_path, fast_path_settings, freeze
from skelbbc.core.progress import log
from skelbbc.core.trial import Trial

_LONG = 20  # steps or queries, below which finding a faster form would cost more than it saves


def queried_form(model: nn.Module) -> nn.Module:
    """In float32. `Forms` switches its gradients to bfloat16."""
    with fast_path(bfloat16=False):
        return freeze(model)


def with_sieve(setup: Setup, model: nn.Module) -> Setup:
    """A transfer asks the target `model` about every query, so its fast form is asked first."""
    suits = setup.transfer and fast_path_settings().enabled and can_fold(model) and not is_randomized(model)
    return replace(setup, sieve=queried_form(model)) if suits and setup.goal.stops and _is_long(setup) else setup


class Forms:
    """Serves one job. `model` is the one that the attack queries, as the caller gave it."""

    def __init__(self, model: nn.Module, note: PrecisionNote, title: str) -> None:
        self.model, self.note, self.title = model, note, title
        self.begun = self.tuned = self.in_bfloat16 = False

    def prepare(self, setup: Setup, batch: Batch) -> Setup:
        """Before each batch: choose the form if it is the first, and check the gradients if they are in bfloat16."""
        trial = Trial.within(setup.rule.domain, batch, setup.rule.access is Access.GRADIENTS)
        if not self.begun and fast_path_settings().enabled:
            self.begun, kept = True, self.note.read()
            with suppress(Exception):  # if the model fails on these examples, the search says why
                setup = self._tuned(setup, trial)
                self.in_bfloat16 = self._wants_bfloat16(setup, trial, kept)
            bfloat16.set_bfloat16(setup.surrogate, self.in_bfloat16)
        if self.in_bfloat16 and self._gradients_agree(setup, trial):
            self.note.write("bfloat16")
        elif self.in_bfloat16:
            self._leave_bfloat16(setup, "its gradients in bfloat16 differ from those in float32")
        return setup

    def confirm(self, search: Search) -> bool:
        """After each batch: whether the form that it queried agreed with the target model, where the attack ended."""
        setup = search.setup
        if setup.transfer:
            return setup.sieve is None or forms_agree(search, setup.sieve)
        is_changed = self.tuned or self.in_bfloat16 or is_folded(setup)
        return not is_changed or forms_agree(search, setup.surrogate, self.in_bfloat16)

    def fall_back(self, setup: Setup) -> Setup:
        """One step down, after `confirm` has refused."""
        if self.in_bfloat16 and not setup.transfer:
            self._leave_bfloat16(setup, "the model's outputs in bfloat16 differ from those in float32")
            return setup
        form, self.tuned = "tuned" if self.tuned and not setup.transfer else "folded()", False
        log.warning("%s: the model's %s form gives other outputs, so it is not used.", self.title, form)
        return replace(setup, sieve=None) if setup.transfer else replace(setup, surrogate=setup.target_model)

    def _tuned(self, setup: Setup, trial: Trial) -> Setup:
        if not (trial.inputs.is_cpu and _is_long(setup)) or bfloat16.switches_of(setup.surrogate):
            return setup
        form = tuning.tuned(setup.surrogate, trial)
        self.tuned = form is not setup.surrogate
        return replace(setup, surrogate=form)

    def _wants_bfloat16(self, setup: Setup, trial: Trial, kept: Precision | None) -> bool:
        """Unasked, it leaves out the attacks that end at the very boundary, which bfloat16 would blur."""
        rule, asked = setup.rule, fast_path_settings().bfloat16
        if not trial.gradients or asked is False or kept not in (None, "bfloat16"):
            return False
        if not (decided := asked or kept is not None):
            suits = trial.inputs.is_cpu and _is_long(setup) and not (rule.minimal or rule.external)
            if self.note.job_has_begun() or not (suits and bfloat16.cpu_is_faster_in_bfloat16()):
                return False
        if trial.inputs.is_cpu and not bfloat16.switches_of(setup.surrogate):
            tuning.add_bfloat16_switch(setup.surrogate, trial)
        if kept and not asked and trial.inputs.is_cpu and not bfloat16.cpu_is_faster_in_bfloat16():
            log.warning("%s began in bfloat16, which is slow here. --no-bfloat16 starts it again.", self.title)
        if decided:
            return bool(bfloat16.switches_of(setup.surrogate))
        return bfloat16.is_faster_in_bfloat16(setup.surrogate, trial)

    def _gradients_agree(self, setup: Setup, trial: Trial) -> bool:
        with suppress(Exception):  # some operations have no bfloat16 form
            exact = trial.run(freeze(self.model, fold=False) if setup.transfer else setup.target_model)
            rounded = trial.run(setup.surrogate, exact)
            assert exact.gradient is not None and rounded.gradient is not None
            return bfloat16.directions_agree(exact.gradient, rounded.gradient)
        return False

    def _leave_bfloat16(self, setup: Setup, cause: str) -> None:
        self.in_bfloat16, used = False, self.note.read() == "bfloat16"
        bfloat16.set_bfloat16(setup.surrogate, False)
        self.note.write("bfloat16, then float32" if used else "float32")
        tell = log.warning if used or fast_path_settings().bfloat16 else log.debug
        tell("%s: %s, so it goes on in float32.", self.title, cause)


def _is_long(setup: Setup) -> bool:
    rule = setup.rule
    return min(rule.steps * rule.restarts, rule.queries or _LONG) >= _LONG
