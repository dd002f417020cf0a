"""Other libraries' models, and the features that they give."""

import timm
import torch
import transformers

KINDS = [{}, {"ffn": "swiglu", "registers": 2}, {"rotary_base": 100}, {"layerscale": False}]


def save_transformers_model(folder, registers=0, **settings):
    kind, more = ("Dinov2WithRegisters", {"num_register_tokens": registers}) if registers else ("Dinov2", {})
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "patch_size": 4,
        "image_size": 20,
    }
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(**sizes, **more, **settings)
    ).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "patch_size": 4,
    "image_size": 20,
}


V3 = {"num_register_tokens": 4, "intermediate_size": 256}


GATED = V3 | {"use_gated_mlp": True, "hidden_act": "silu", "intermediate_size": 96}


TRANSFORMERS = {
    "v1": ("ViTModel", {"intermediate_size": 256}),
    "v2 classifier": ("Dinov2ForImageClassification", {}),
    "v3": ("DINOv3ViTModel", V3),
    "v3 plus": ("DINOv3ViTModel", GATED),
    "v3 7b": ("DINOv3ViTModel", GATED | {"query_bias": False, "value_bias": False}),
}


def perturbed(model):
    for parameter in model.requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def from_transformers(name):
    kind, settings = TRANSFORMERS[name]
    torch.manual_seed(0)
    return perturbed(
        getattr(transformers, kind)(getattr(transformers, kind).config_class(**SIZES | settings))
    )


SQUARE, CROP = {"height": 32, "width": 32}, {"height": 24, "width": 24}


def features_in_transformers(path, images):
    inputs = transformers.AutoImageProcessor.from_pretrained(path)(images=images, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(path)(**inputs).pooler_output


def features_in_timm(path, images):
    model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([transform(image) for image in images]))
