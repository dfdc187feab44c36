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
# The help of their options is here, since --help imports no recipe.
OPTIONS_HELP = {
    ("images",): {
        "model": "a torchvision classifier, or timm/NAME",
        "image_size": "the side of the square that images are scaled and cut to; at most 2,048",
        "pretrained": "start from the published weights, and normalise as they expect",
        "freeze_backbone": "train only the last layer",
        "flip": "mirror training images; --no-flip turns that off",
        "skip_bad_images": "go on without images that cannot be read",
        "pixel_range": "black and white in images of more than 8 bits, as in 0,4095",
        "imagenet_statistics": "normalise by ImageNet's mean, whatever the weights expect",
    },
    ("sft", "dpo"): {
        "model": "a causal language model of transformers, by its name or its folder",
        "lora_rank": "train LoRA adapters of this rank; 0 trains all weights",
        "lora_alpha": "the adapters' scale; 0 for twice the rank",
        "max_length": "the tokens at which a row is cut; 0 for 2,048 or the model's limit",
        "chat": "make a prompt and an answer in plain text into a chat",
        "chat_template": "a .jinja file, or a model whose template to use",
        "val_fraction": "the share of rows to hold out if there are no validation files",
        "weight_decay": "that of the matrices",
        "activation_checkpointing": "save memory by computing activations twice",
        "max_new_tokens": "the length of the answers that an evaluation generates",
        "dtype": "the type to load the model in; LoRA on GPUs takes auto, the stored type",
        "beta": "for dpo: how closely the model is held to its reference",
    },
}
