"""Each family's image processor and vision tower. Both are transformers' own.

A tower takes a picture to float [tokens, depth, hidden size]. Depth 0 replaces the tokens'
embeddings; any more are added to the first layers' outputs (Qwen3-VL's DeepStack).
"""

from importlib import import_module
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel
from transformers.initialization import no_init_weights

from serve_app.engines.native.weights.checkpoint import Checkpoint
from serve_app.engines.native.weights.loader import Weights
from serve_app.engines.native.weights.parts import Part
from serve_app.text.media.vision import Style, VisionSettings


class Tower(nn.Module):
    """Its modules are named as in the checkpoint. The PIL processors need no torchvision."""

    processor: Any

    def inputs(self, image: Image, **options: Any) -> dict[str, Any]:
        """The keywords of `forward`, on the CPU."""
        return dict(self.processor([image], return_tensors="pt", **options))

    def encode(self, inputs: dict[str, Any]) -> Tensor:
        weight = next(self.parameters())
        tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        return self(
            **{
                name: value.to(weight.device, weight.dtype if value.is_floating_point() else None)
                for name, value in tensors.items()
            }
        )


class QwenTower(Tower):
    def __init__(self, settings: VisionSettings, config: Any) -> None:
        super().__init__()
        self.processor = _processor("qwen2_vl", "Qwen2VL", settings)
        self.visual = AutoModel.from_config(config.vision_config)

    def forward(self, pixel_values: Tensor, image_grid_thw: Tensor) -> Tensor:
        output = self.visual(pixel_values, grid_thw=image_grid_thw)
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1)


class Idefics3Tower(Tower):
    def __init__(self, settings: VisionSettings, config: Any) -> None:
        super().__init__()
        package = config.model_type
        name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[package]
        self.processor = _processor(package, name, settings)
        transformer = _modelling(package, f"{name}VisionTransformer")
        self.vision_model = transformer._from_config(config.vision_config)
        self.connector = _modelling(package, f"{name}Connector")(config)

    def forward(self, pixel_values: Tensor, **unused: Any) -> Tensor:
        """One image's tiles are all of one size, so there is no padding to mask."""
        tiles = self.vision_model(pixel_values=pixel_values[0]).last_hidden_state
        return self.connector(tiles).flatten(0, 1)[:, None]


class Gemma3Tower(Tower):
    def __init__(self, settings: VisionSettings, config: Any) -> None:
        super().__init__()
        self.processor = _processor("gemma3", "Gemma3", settings)
        self.vision_tower = AutoModel.from_config(config.vision_config)
        self.multi_modal_projector = _modelling("gemma3", "Gemma3MultiModalProjector")(config)

    def inputs(self, image: Image, **options: Any) -> dict[str, Any]:
        return super().inputs(image, do_pan_and_scan=False)  # as Gemma3Processor has it

    def forward(self, pixel_values: Tensor, **unused: Any) -> Tensor:
        patches = self.vision_tower(pixel_values=pixel_values).last_hidden_state
        return self.multi_modal_projector(patches)[0, :, None]


class Gemma4Tower(Tower):
    def __init__(self, settings: VisionSettings, config: Any) -> None:
        super().__init__()
        self.processor = _processor("gemma4", "Gemma4", settings)
        self.vision_tower = AutoModel.from_config(config.vision_config)
        embedder = _modelling("gemma4", "Gemma4MultimodalEmbedder")
        self.embed_vision = embedder(config.vision_config, config.text_config)

    def forward(self, pixel_values: Tensor, image_position_ids: Tensor, **unused: Any) -> Tensor:
        output = self.vision_tower(pixel_values=pixel_values, pixel_position_ids=image_position_ids)
        return self.embed_vision(inputs_embeds=output.last_hidden_state)[:, None]


TOWERS: dict[Style, Any] = {
    "qwen": QwenTower,
    "idefics3": Idefics3Tower,
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
}


def build_tower(settings: VisionSettings, weights: Weights) -> Tower:
    """A tower whose tensors are read, and later updated, with the language model's.

    Raises `LookupError` if the checkpoint lacks one of them.
    """
    if weights.dtype == torch.float32:  # By default, cuDNN's convolutions would keep only 10 bits.
        torch.backends.cudnn.allow_tf32 = False
    config = AutoConfig.for_model(**settings.config)
    with no_init_weights():  # so its own tensors are never touched, and take no memory
        tower = TOWERS[settings.style](settings, config)
    names = {name: _stored_name(name, weights) for name in tower.state_dict()}
    tensors = {}
    for name, own in tower.state_dict().items():
        module, _, kind = names[name].rpartition(".")
        if kind == "weight" and own.dim() == 2:  # which a checkpoint may have quantized
            tensors[name] = weights.allocate(*own.shape)
            weights.fill(tensors[name], Part.whole(module, *own.shape))
        else:
            shape = tuple(own.shape)
            tensors[name] = weights.tensor(names[name], shape, dtype=weights.dtype).view(shape)
    tower.requires_grad_(False).load_state_dict(tensors, assign=True)
    return tower.to(weights.device).eval()


def _stored_name(name: str, weights: Weights) -> str:
    """transformers 4 saved SigLIP, Gemma 3's tower, one module deeper."""
    for stored in (name, name.replace("vision_tower.", "vision_tower.vision_model.")):
        if stored in weights or not isinstance(weights.source, Checkpoint):
            return stored
    raise LookupError(f"the checkpoint has no {name}")


def _processor(package: str, name: str, settings: VisionSettings) -> Any:
    module = import_module(f"transformers.models.{package}.image_processing_pil_{package}")
    return getattr(module, f"{name}ImageProcessorPil").from_dict(settings.image_processor)


def _modelling(package: str, name: str) -> Any:
    return getattr(import_module(f"transformers.models.{package}.modeling_{package}"), name)
