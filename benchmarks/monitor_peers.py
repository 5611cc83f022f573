"""pytorch-ood behind the interface that monitors.py times."""

import sys
from unittest.mock import MagicMock

import harness

BATCH_SIZES = (128, 512, 2048, 8192)


class PytorchOod:
    """Each detector makes its own passes, at the batch size at which a plain pass is fastest."""

    def __init__(self, folder, weights, x, y, test):
        self.build(weights)
        self.dimension = weights[-2].shape[0] // 3
        times = {}
        for size in BATCH_SIZES:
            self.test = self.batches(test, y[: len(test)], size)
            self.train = self.test
            self.fit(["energy"])
            times[size] = harness.warm_seconds(self.score, 2)
        size = min(times, key=times.get)
        self.train, self.test = self.batches(x, y, size), self.batches(test, y[: len(test)], size)

    def build(self, weights):
        for unused in ("torchvision", *(f"pytorch_ood.{m}" for m in ("dataset", "model", "loss"))):
            sys.modules[unused] = MagicMock()
        import torch
        from torch import nn
        from tuning import torch_lenet

        if weights[0].ndim == 4:
            self.net = torch_lenet(list(weights))
        else:
            hidden = [nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 512), nn.ReLU()]
            self.net = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(512, 10)).eval()
            for parameter, array in zip(self.net.parameters(), weights, strict=True):
                parameter.data = torch.from_numpy(array.T.copy())
        self.encoder, self.head = self.net[:-1], self.net[-1]

    def batches(self, x, y, size):
        import torch

        x = torch.from_numpy(x).permute(0, 3, 1, 2)
        return list(zip(x.split(size), torch.from_numpy(y).split(size), strict=True))

    def makers(self):
        """For each of our monitors' names, a function that makes the peer's detector."""
        from pytorch_ood import detector as d
        from torch import nn

        net, encoder, head = self.net, self.encoder, self.head
        as_map = nn.Sequential(encoder, nn.Unflatten(1, (-1, 1, 1)))
        from_map = nn.Sequential(nn.Flatten(), head)
        ends = [i + 1 for i, layer in enumerate(net) if isinstance(layer, nn.ReLU)]
        stages = [net[start:end] for start, end in zip([0, *ends], ends, strict=False)]

        def gram():  # it takes only maps, so dense layers become maps of one position
            def lifted(stage):
                dense = any(isinstance(layer, nn.Linear) for layer in stage)
                flat = [nn.Flatten()] if isinstance(stage[0], nn.Linear) else []
                return nn.Sequential(*flat, stage, nn.Unflatten(1, (-1, 1, 1))) if dense else stage

            return d.Gram(from_map, [*map(lifted, stages)], 10, [1, 2, 3, 4, 5])

        head_only = {f"{len(net) - 1}.weight"}
        return {
            "msp": lambda: d.MaxSoftmax(net),
            "maxlogit": lambda: d.MaxLogit(net),
            "entropy": lambda: d.Entropy(net),
            "energy": lambda: d.EnergyBased(net),
            "gen": lambda: d.GEN(net),
            "klmatching": lambda: d.KLMatching(net),
            "odin": lambda: d.ODIN(net),
            "gradnorm": lambda: d.GradNorm(net, head_only.__contains__, micro_batch_size=512),
            "react": lambda: d.ReAct(as_map, from_map),
            **{f"ash_{v}": lambda v=v: d.ASH(as_map, from_map, f"ash-{v}") for v in "pbs"},
            "scale": lambda: d.SCALE(as_map, from_map),
            "dice": lambda: d.DICE(encoder, head.weight, head.bias, 0.5),
            "knn": lambda: d.KNN(encoder),
            "nnguide": lambda: d.NNGuide(encoder, head),
            "mds": lambda: d.Mahalanobis(encoder),
            "rmd": lambda: d.RMD(encoder),
            "she": lambda: d.SHE(encoder, head),
            "vim": lambda: d.ViM(encoder, self.dimension, head.weight, head.bias),
            "fdbd": lambda: d.fDBD(encoder, head),
            "nci": lambda: d.NCI(encoder, head),
            "gram": gram,
        }

    def fit(self, names):
        import torch

        self.needs_gradients = bool({"odin", "gradnorm"} & set(names))
        self.fitted = [self.makers()[name]() for name in names]
        with torch.no_grad():
            for detector in self.fitted:
                if detector.requires_fit:
                    detector.fit(self.train)

    def score(self):
        import torch

        with torch.set_grad_enabled(self.needs_gradients):
            return [torch.cat([d(x).detach() for x, _ in self.test]).numpy() for d in self.fitted]


class PytorchOodShared(PytorchOod):
    """The network runs once, and each detector is handed its logits or features."""

    def _each(self, verb, batches):
        import torch

        with torch.no_grad():
            features = torch.cat([self.encoder(x) for x, _ in batches])
            kinds = {
                "logits": self.head(features),
                "features": features,
                "feature_maps": features[..., None, None],
            }
            labels = [torch.cat([y for _, y in batches])] if verb == "fit" else []
            return [
                getattr(detector, f"{verb}_{kind}")(values, *labels)
                for detector in self.fitted
                for kind, values in kinds.items()
                if hasattr(detector, f"{verb}_{kind}") and (detector.requires_fit or not labels)
            ]

    def fit(self, names):
        self.fitted = [self.makers()[name]() for name in names]
        self._each("fit", self.train)

    def score(self):
        return self._each("predict", self.test)
