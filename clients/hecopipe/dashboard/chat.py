"""The dashboard's chat box, which puts one prompt to a tuned model and to its base."""

from __future__ import annotations

import json
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path

from hecopipe.client.cluster import Cluster
from hecopipe.client.model import Model
from hecopipe.client.model_names import model_folder, short_name
from hecopipe.core.errors import HecopipeError, InputError
from hecopipe.schema.serve_spec import GenerateSpec, ServeSpec, parse

_MAX_NEW_TOKENS = 200


class Comparison:
    def __init__(self, run: str, cluster: Cluster) -> None:
        """Check the run now. Its model is loaded when the first prompt comes."""
        model_folder(run)
        try:
            summary = json.loads((Path(run).expanduser() / "summary.json").read_bytes())
            self._base_name, frozen = str(summary["model"]), summary["spec"]["frozen"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(
                f"--model {run} is not a finished run: give a `train`'s --out"
            ) from None
        self._run, self._cluster, self._spec = run, cluster, ServeSpec(frozen=frozen)
        self.names = {"tuned": short_name(run), "base": short_name(self._base_name)}
        self._models: dict[str, Model] = {}
        self._turn = threading.Lock()

    def answer(self, prompt: str) -> Generator[dict[str, str], None, None]:
        """Yield pieces of the greedy answers as {"side", "text"}, or at last an {"error"}."""
        if not self._turn.acquire(blocking=False):
            yield {"error": "another prompt is being answered: try again in a moment"}
            return
        try:
            spec = parse(GenerateSpec, {"prompt": prompt, "max_new_tokens": _MAX_NEW_TOKENS})
            for side in self.names:
                with closing(self._model(side).request(spec)) as tokens:
                    for token in tokens:
                        yield {"side": side, "text": token.text + " …" * (token.finish == "length")}
        except HecopipeError as error:
            yield {"error": str(error)}
        finally:
            self._turn.release()

    def close(self) -> None:
        """Free the nodes."""
        with suppress(HecopipeError):
            for model in self._models.values():
                model.unload()

    def _model(self, side: str) -> Model:
        if side not in self._models:
            tuned, name = (
                self._models.get("tuned"),
                self._run if side == "tuned" else self._base_name,
            )
            if tuned and tuned.is_adapter:
                self._models[side] = tuned.base()
            else:
                self._models[side] = self._cluster.load_shared(
                    name, self._spec, lambda _: None, stays=False
                )
        return self._models[side]
