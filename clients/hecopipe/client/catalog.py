"""The models that a server offers: one base, and any runs of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hecopipe.client.model_names import model_folder, short_name
from hecopipe.client.tuned import Tuned
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.schema.serve_spec import MAX_ADAPTERS, ServeSpec

if TYPE_CHECKING:
    from hecopipe.client.cluster import Cluster
    from hecopipe.client.model import Model


@dataclass(frozen=True)
class Offer:
    """What was given as --model, checked before any process is started."""

    given: Sequence[str]
    runs: dict[str, Tuned]  # of those given, the ones that are served as adapters

    @classmethod
    def of(cls, given: Sequence[str]) -> Offer:
        for name in given:
            model_folder(name)
        runs = {name: tuned for name in given if (tuned := Tuned.find(name))}
        if len(runs) > MAX_ADAPTERS:
            raise InputError(f"up to {MAX_ADAPTERS} runs can be served together")
        if len(set(map(short_name, given))) < len(given):
            raise InputError("two of the models have the same name: rename one's folder")
        bases = {tuned.base.files or tuned.base for tuned in runs.values()}
        base_names = {tuned.base.name for tuned in runs.values()}
        others = [
            name
            for name in given
            if name not in runs and str(model_folder(name) or name) not in base_names
        ]
        if len(bases) + len(others) > 1:
            raise InputError(
                "models that are served together must be LoRA runs of one base, which "
                f"{(others or given)[-1]} is not: serve it by itself"
            )
        return cls(given, runs)

    @property
    def folder(self) -> str:
        """Return the model whose folder a local cluster should read in place."""
        tuned = next(iter(self.runs.values()), None)
        return tuned.base.name if tuned and tuned.base_paths() is not None else self.given[0]

    def load(
        self, cluster: Cluster, spec: ServeSpec, say: Callable[[str], None], *, stays: bool
    ) -> dict[str, Model]:
        """Load the models, and return them by short name. The runs' base comes last."""
        names = [*self.runs] or self.given
        models = {short_name(n): cluster.load_shared(n, spec, say, stays=stays) for n in names}
        if not all(each.is_adapter for each in models.values()):
            if len(self.given) > 1:
                with suppress(HecopipeError):
                    [*models.values()][-1].unload()
                raise InputError("the runs' base is gone or has changed: serve one run at a time")
            return models
        base_name = short_name(self.runs[names[0]].base.name)
        free_name = f"{base_name}-base" if base_name in models else base_name
        return models | {free_name: models[short_name(names[0])].base()}
