"""The built-in recipes. Each module defines `recipe`, as a user's recipe file does."""

BUILT_IN = {
    "digits": "ray_ddp.recipes.digits",
    "mnist-mlp": "ray_ddp.recipes.mnist_mlp",
    "mnist-cnn": "ray_ddp.recipes.mnist_cnn",
    "cifar10-vgg11": "ray_ddp.recipes.cifar10_vgg11",
    "images": "ray_ddp.recipes.images",
    "sft": "ray_ddp.recipes.sft",
    "dpo": "ray_ddp.recipes.dpo",
}
