"""A trial's validation, with the boxes that `predict` will give for the saved model."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial

import torch

from detvis.nn.model_folder import Description
from detvis.settings import DetectorHyperparameters
from detvis.sources.records import BoxedImages
from detvis.stock.tiling import TrainedScale
from detvis.tasks.detection.analysis import Analysis, get_scoring_limit
from detvis.tasks.detection.canvas import resizing_of
from detvis.tasks.detection.postprocess import USUAL_THRESHOLD
from detvis.tasks.detection.search import Detect, Search, SearchResult, expand_limit
from detvis.training.batches import DetectionBatch

# Below this precision, false positives fill the limit, and raising it would only add more of them.
_MIN_PRECISION_TO_EXPAND = 0.1


class Validator:
    def __init__(
        self,
        detect: Detect,
        device: torch.device,
        truth: BoxedImages,
        hparams: DetectorHyperparameters,
        description: Description,
    ) -> None:
        trained = TrainedScale.from_keys(description.preprocessing["tiles"])
        self.search = Search(detect, device, resizing_of(hparams), trained)
        self.truth, self.limit, self.scorer = truth, int(hparams.max_detections), hparams.scorer

    def detect_batch(self, batch: DetectionBatch) -> Iterator[SearchResult]:
        """Waits for the device only if an image needs tiles."""
        search, sizes = self.search, list(map(self.truth.size, batch.items))
        if not any(search.get_tiling(size) or search.is_too_large(size) for size in sizes):
            return search.create_finder(self.limit).detect_batch(batch.images, batch.sizes, sizes)
        results = []
        for item, size, canvas in zip(batch.items, sizes, batch.images.cpu(), strict=True):
            height, width = search.get_input_size(size)
            image = self.truth.read(item) if search.get_tiling(size) else canvas[:height, :width]
            results.append(search.detect_image(image, size, self.limit))
        # Not lazily: the results may be read when the network has other weights.
        return iter(results)

    def analyze_results(self, results: Sequence[SearchResult]) -> Analysis:
        """Chooses the threshold. The network must still have the weights that gave `results`.

        An image's boxes depend on the threshold if it has two scales or reaches the limit, so those
        are computed again for the chosen one.
        """

        @cache
        def detect_again(item: int, limit: int) -> SearchResult:
            return self.search.detect_image(self.truth.read(item), self.truth.size(item), limit)

        def analyze_at(threshold: float, is_final: bool) -> Analysis:
            expanded = [
                expand_limit(result, partial(detect_again, item), self.limit, threshold)
                for item, result in enumerate(results)
            ]
            return self._analyze(expanded, threshold, is_final)

        analysis = self._analyze(results, USUAL_THRESHOLD, is_final=False)
        threshold, cutoff = analysis.threshold, max(result.cutoff for result in results)
        if cutoff < threshold and not any(result.scales for result in results):
            return analysis
        if analysis.outcomes.at(threshold).precision < _MIN_PRECISION_TO_EXPAND:
            threshold = max(threshold, min(1, math.floor(1000 * cutoff + 1) / 1000))
        else:
            threshold = analyze_at(threshold, is_final=False).threshold
        return analyze_at(threshold, is_final=True)

    def _analyze(
        self, results: Sequence[SearchResult], threshold: float, is_final: bool
    ) -> Analysis:
        """Unless `is_final`, the analysis has the best threshold of the rows at `threshold`."""
        rows = [result.get_rows(threshold) for result in results]
        limit = get_scoring_limit(self.truth, rows, self.limit)
        return Analysis(self.truth, rows, limit, threshold if is_final else None, self.scorer)
