"""effdet's training input: its data set, transforms, collation and anchor labeller.

The images stay uint8, in the peer's favour: it makes floats of them on the GPU. The peak memory
leaves out the workers.
"""

from argparse import Namespace
from pathlib import Path

from effdet.data import DetectionDatset
from effdet.data.loader import DetectionFastCollate
from effdet.data.parsers.parser_coco import CocoParser
from effdet.data.parsers.parser_config import CocoParserCfg
from effdet.data.transforms import transforms_coco_train
from torch.utils.data import DataLoader, RandomSampler

from keras_advrobust.utils.timing import Step

from .detectors import anchor_labeler, detector_config

IMAGES_IN_A_STEP = 256  # as in our own workload


def training_input(options: Namespace) -> Step:
    config, root = detector_config(options), Path(options.data)
    parser = CocoParser(CocoParserCfg(str(root / "annotations" / "instances_val2017.json")))
    transform = transforms_coco_train(tuple(config.image_size), "bilinear", use_prefetcher=True)
    dataset = DetectionDatset(root / "val2017", parser, transform=transform)
    loader = DataLoader(
        dataset,
        options.batch,
        sampler=RandomSampler(dataset, num_samples=10**9),  # no pause between epochs
        num_workers=options.workers,
        collate_fn=DetectionFastCollate(anchor_labeler=anchor_labeler(config)),
    )
    batches, starts = iter(loader), range(0, IMAGES_IN_A_STEP, options.batch)
    return lambda: {"images": sum(len(next(batches)[0]) for _ in starts)}
