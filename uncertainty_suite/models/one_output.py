"""One of a model's several outputs, for what can read only one."""

from collections.abc import Iterator, Sequence

from uncertainty_suite.core import trees
from uncertainty_suite.core.progress import Advance
from uncertainty_suite.core.trees import Tree
from uncertainty_suite.data import Source
from uncertainty_suite.models.predictor import Chunk, Outputs, Predictor
from uncertainty_suite.models.request import Request
from uncertainty_suite.quantifiers.scoring import select_output


class OneOutput(Predictor):
    """Runs a predictor, and gives only one of its outputs.

    Args:
        whole: The predictor.
        key: The output's key or position, or one of `names`.
        names: The names of the outputs in a list.
    """

    def __init__(self, whole: Predictor, key: str | int, names: Sequence[str]) -> None:
        self._whole, self._key, self._names = whole, key, names
        self.gives_samples = whole.gives_samples

    def open_inputs(self, x: Tree, request: Request, steps: int | None = None) -> Source:
        return self._whole.open_inputs(x, request, steps)

    def run(self, source: Source, request: Request) -> Outputs:
        outputs = self._whole.run(source, request)
        places = trees.shaped_like(outputs.heads, range(len(trees.leaves(outputs.heads))))
        chosen = trees.leaves(select_output(places, self._key, self._names))

        def pick(tree: Tree) -> Tree:
            return None if tree is None else select_output(tree, self._key, self._names)

        def chunks(advance: Advance) -> Iterator[Chunk]:
            for chunk in outputs.chunks(advance):
                padding = chunk.padding and [chunk.padding[place] for place in chosen]
                yield Chunk(chunk.valid, pick(chunk.samples), pick(chunk.point), padding)

        fixed = [new for new, place in enumerate(chosen) if place in outputs.fixed]
        return Outputs(pick(outputs.heads), chunks, fixed, outputs.steps_per_row)
