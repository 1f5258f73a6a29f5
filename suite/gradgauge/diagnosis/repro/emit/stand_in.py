"""A spec as a case, so that the oracle can judge it in place of the user's."""

from dataclasses import dataclass
from pathlib import Path

from gradgauge.case import Case, Inputs
from gradgauge.diagnosis.repro.emit import script
from gradgauge.diagnosis.repro.emit.live import Live
from gradgauge.diagnosis.repro.emit.spec import ReproSpec


@dataclass(frozen=True)
class ReproSource:
    """Its further examples are those of the spec's later calls. Its script is written into `folder`."""

    spec: ReproSpec
    folder: Path
    name: str = "the shrunk case"

    def load(self) -> Case:
        spec = self.spec
        module = script.write(spec, also=Live.HELPERS).imported_from(self.folder)
        live = Live(spec, module)
        examples = [Inputs(*live.arguments(index, spec.as_given)[:2]) for index in range(len(spec.examples))]
        dims = {each.label: each.batch_dim for each in spec.examples[0].inputs if each.batch_dim is not None}
        first, *others = examples
        loss = module.given.loss if spec.has_loss else None
        reference = getattr(module.given, "reference", None) if spec.needs_given else None
        return Case(live.model, first.args, first.kwargs, None, others, dims or None, loss, reference)
