"""The weights of timm's other networks, which timm itself runs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError
from dinocli.model.backbone import Backbone
from dinocli.model.timm.architecture import TimmArchitecture, create

# timm writes these for any model. Others could name files, or change what the network computes.
_ARGUMENTS = ("in_chans", "num_classes", "global_pool", "img_size")


def architecture_of(config: Mapping[str, Any], source: str) -> TimmArchitecture:
    arguments = config.get("model_args") or {}
    if unknown := [key for key in arguments if key not in _ARGUMENTS]:
        raise UserError(f"{source} sets timm's {unknown[0]}, which is not supported.")
    return TimmArchitecture.named(str(config["architecture"]), arguments.get("in_chans", 3))


def network_from(config: Mapping[str, Any], tensors: Mapping[str, Tensor], source: str) -> Backbone:
    """Loaded with its classifier, which is then dropped."""
    arch, arguments = architecture_of(config, source), config.get("model_args") or {}
    with torch.random.fork_rng(devices=[]):
        theirs = create(arch.timm, arch.channels, **{"num_classes": config["num_classes"], **arguments})
        backbone, side = arch.empty(), arch.fixed_size or theirs.pretrained_cfg["input_size"][1]
        pixels = torch.randn(1, arch.channels, side, side)
    try:
        theirs.load_state_dict(tensors)
        loaded = theirs.state_dict()
        backbone.network.load_state_dict({name: loaded[name] for name in backbone.network.state_dict()})
        with torch.no_grad():
            wanted = theirs.forward_head(theirs.forward_features(pixels), pre_logits=True)
            is_same = torch.allclose(backbone.cls_tokens(pixels), wanted, atol=1e-4)
    except (RuntimeError, AssertionError) as error:
        raise UserError(
            f"{source} is not a whole {arch.timm}. {' '.join(str(error).split())[:250]}"
        ) from error
    if not is_same:
        raise UserError(f"{source} pools its features otherwise than timm's usual {arch.timm}.")
    return backbone
