"""The built-in recipes without fused optimizers or channels-last, to tell the gains apart."""

import dataclasses

import torch

from ray_ddp.packaging.resolve import find_recipe


def untuned(recipe):
    def optimizer(parameters, lr):
        tuned = recipe.optimizer(parameters, lr)
        return torch.optim.SGD(parameters, **tuned.defaults | {"fused": None})

    return dataclasses.replace(recipe, optimizer=optimizer, channels_last=False)


mnist_mlp, mnist_cnn, cifar10_vgg11 = (
    untuned(find_recipe(name)[0]) for name in ("mnist-mlp", "mnist-cnn", "cifar10-vgg11")
)
