"""A small RetinaNet finds drawn squares, and is scored by COCO's mAP.

pip install torchmetrics pycocotools
python -m ray_ddp.train --recipe examples/detector.py --num-workers 2

torchvision's detectors return losses in training and boxes in evaluation. So `step` trains, and
`forward` validates.
"""

import torch
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead

from ray_ddp import Recipe


def scene(seed):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.randint(32, (1 + seed % 2, 2), generator=generator)
    labels = torch.randint(3, (len(corners),), generator=generator)
    image = 0.2 * torch.rand(3, 48, 48, generator=generator)
    for (x, y), colour in zip(corners, labels, strict=True):
        image[colour, y : y + 16, x : x + 16] = 1
    return image, {"boxes": torch.cat([corners, corners + 16], 1).to(image), "labels": labels}


def model(info):
    backbone = nn.Sequential(
        nn.Conv2d(3, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 16, 5, 2, 2), nn.GroupNorm(4, 16)
    )
    backbone.out_channels = 16
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    head = RetinaNetHead(16, 1, 3, norm_layer=lambda channels: nn.GroupNorm(4, channels))
    return RetinaNet(
        backbone, 3, 48, 48, anchor_generator=anchors, head=head, detections_per_img=10
    )


recipe = Recipe(
    data=lambda path: ([scene(n) for n in range(256)], [scene(n) for n in range(256, 293)]),
    model=model,
    collate=lambda samples: [list(each) for each in zip(*samples, strict=True)],
    step=lambda model, batch: sum(model(*batch).values()),
    forward=lambda model, batch: (model(batch[0]), batch[1]),
    metrics={"map": MeanAveragePrecision()},
    best="max:map",
    optimizer=lambda params, lr: torch.optim.AdamW(params, lr),
    schedule="cosine",
    epochs=10,
    batch_size=16,
    lr=0.003,
)
