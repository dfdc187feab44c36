"""Each workload's name, with the function that makes it from a data folder."""

import functools

from benchmarks.workloads import chat, gpt, images, text

WORKLOADS = {
    "chat": chat.smol,
    "chat-from-config": chat.from_config,
    "text": text.banking,
    "text-without-dropout": functools.partial(text.banking, dropout=0.0),
    "gpt": gpt.shakespeare,
    "gpt-from-config": gpt.from_config,
    "mnist-mlp": images.mnist_mlp,
    "mnist-cnn": images.mnist_cnn,
    "cifar10-vgg11": images.cifar10_vgg11,
}
