"""The benchmark's networks in PyTorch: pretrained where the weights are small and public, and otherwise seeded."""

from __future__ import annotations

import os
import re

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # It is read on import.

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

transformers.logging.set_verbosity_error()  # It would list the weights of every head that is left off.
transformers.logging.disable_progress_bar()

CLASSES = 1000
CALIBRATION_SHAPE = (4, 3, 224, 224)


def resnet18() -> nn.Module:
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=CLASSES
    )
    return with_seeded_weights(transformers.ResNetForImageClassification(config))


def resnet50() -> nn.Module:
    return transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()


def seeded_resnet50() -> nn.Module:
    return with_seeded_weights(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=CLASSES)))


def mobilenetv2() -> nn.Module:
    config = transformers.MobileNetV2Config(num_labels=CLASSES)
    return with_seeded_weights(transformers.MobileNetV2ForImageClassification(config))


def minilm() -> nn.Module:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.BertModel.from_pretrained(name, add_pooling_layer=False).eval()


def seeded_minilm() -> nn.Module:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return with_seeded_weights(transformers.BertModel(config, add_pooling_layer=False))


def dinov2() -> nn.Module:
    return transformers.Dinov2Model.from_pretrained("facebook/dinov2-small").eval()


def whisper() -> nn.Module:
    return transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder.eval()


def convnext() -> nn.Module:
    """ConvNeXt-T. Its usual layer scale of 1e-6 would hide every block behind the residual connection."""
    config = transformers.ConvNextConfig(layer_scale_init_value=0.5, num_labels=CLASSES)
    return with_seeded_weights(transformers.ConvNextForImageClassification(config))


def regnet() -> nn.Module:
    """RegNetY-400MF: convolutions in groups of 8 channels, with squeeze and excitation."""
    config = transformers.RegNetConfig(
        depths=[1, 3, 6, 6], hidden_sizes=[48, 104, 208, 440], groups_width=8, layer_type="y", num_labels=CLASSES
    )
    return with_seeded_weights(transformers.RegNetForImageClassification(config))


def distilbert() -> nn.Module:
    return transformers.DistilBertModel.from_pretrained("distilbert/distilbert-base-uncased").eval()


def unet() -> nn.Module:
    return with_seeded_weights(UNet())


class UNet(nn.Module):
    """A small U-Net: each level of the decoder is enlarged, and concatenated with the encoder's of that size."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), classes: int = 4) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_two_convolutions, (3, *widths), widths))
        self.up = nn.ModuleList(_two_convolutions(a + b, a) for a, b in zip(widths[-2::-1], widths[::-1]))
        self.head = nn.Conv2d(widths[0], classes, 1)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        levels = [self.down[0](pixel_values)]
        for block in self.down[1:]:
            levels.append(block(nn.functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for block in self.up:
            x = block(torch.cat([levels.pop(), nn.functional.interpolate(x, scale_factor=2, mode="bilinear")], dim=1))
        return self.head(x)


def _two_convolutions(channels: int, filters: int) -> nn.Module:
    layers = [
        (nn.Conv2d(each, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU())
        for each in (channels, filters)
    ]
    return nn.Sequential(*layers[0], *layers[1])


def distilgpt2() -> nn.Module:
    return transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False).eval()


def t5_encoder() -> nn.Module:
    return transformers.T5EncoderModel.from_pretrained("google-t5/t5-small").eval()


def t5_step() -> nn.Module:
    return DecoderStep(transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")).eval()


class DecoderStep(nn.Module):
    """The logits of the next token, and the longer cache. Keys and values are stacked over the layers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: torch.Tensor, encoded: torch.Tensor, past_keys: torch.Tensor, past_values: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        own = transformers.DynamicCache(zip(past_keys, past_values))
        cache = transformers.EncoderDecoderCache(own, transformers.DynamicCache())
        logits = self.model(decoder_input_ids=input_ids, encoder_outputs=(encoded,), cache=cache, use_cache=True).logits
        return logits, torch.stack([x.keys for x in own.layers]), torch.stack([x.values for x in own.layers])


def detr() -> nn.Module:
    """The checkpoint's backbone is timm's, which needs torchvision. Its weights go into transformers' equal ResNet."""
    name, prefix = "facebook/detr-resnet-50", "model.backbone.conv_encoder.model."
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]), num_labels=91)
    detector = transformers.DetrForObjectDetection.from_pretrained(name, config=config)
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    backbone = {_resnet_name(key.removeprefix(prefix)): x for key, x in weights.items() if key.startswith(prefix)}
    detector.model.backbone.model.load_state_dict(backbone)
    return Fields(detector, "logits", "pred_boxes").eval()


def _resnet_name(key: str) -> str:
    """What transformers calls a weight of timm's ResNet."""
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    key = re.sub(r"^(conv|bn)1", lambda m: f"embedder.embedder.{parts[m[1]]}", key)
    key = re.sub(r"^layer(\d)", lambda m: f"encoder.stages.{int(m[1]) - 1}.layers", key)
    key = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{parts[m[1]]}", key)
    return re.sub(r"downsample\.(\d)", lambda m: f"shortcut.{parts[m[1]]}", key)


class Fields(nn.Module):
    """Some of the results of a model of images."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, pixel_values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(pixel_values)
        return tuple(result[name] for name in self.names)


def lstm() -> nn.Module:
    return with_seeded_weights(nn.LSTM(128, 256, num_layers=2))


def diffusion_unet() -> nn.Module:
    """Stable Diffusion's denoiser, at a fifth of its width and with one block to a level."""
    import diffusers

    network = diffusers.UNet2DConditionModel(
        block_out_channels=(64, 128, 256),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=256,
        attention_head_dim=2,  # Despite its name, this is the number of heads.
    )
    return with_seeded_weights(Denoiser(network))


class Denoiser(nn.Module):
    def __init__(self, unet: nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, latents: torch.Tensor, timestep: torch.Tensor, context: torch.Tensor) -> torch.Tensor:
        return self.unet(latents, timestep, context).sample


def vae_decoder() -> nn.Module:
    """Stable Diffusion's decoder, at a quarter of its width. It enlarges eight times."""
    import diffusers

    network = diffusers.AutoencoderKL(
        block_out_channels=(32, 64, 128, 128),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
    )
    return with_seeded_weights(LatentDecoder(network))


class LatentDecoder(nn.Module):
    def __init__(self, vae: nn.Module) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(latents).sample


def with_seeded_weights(network: nn.Module) -> nn.Module:
    """Give `network` random weights under which its activations stay near 1, as a trained network's do.

    With transformers' own initial weights MobileNetV2's activations vanish, so that a wrong kernel would pass a check
    of the logits. Here each batch norm takes its statistics from real activations, which holds every layer's scale.
    """
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.weight.normal_(0, layer.weight[0].numel() ** -0.5, generator=generator)
                if layer.bias is not None:
                    layer.bias.normal_(0, 0.1, generator=generator)
            elif isinstance(layer, nn.BatchNorm2d):
                layer.weight.uniform_(0.5, 1.0, generator=generator)
                # A random network whose ReLUs cut at the mean is chaotic: each layer magnifies rounding errors.
                layer.bias.normal_(0.5, 0.2, generator=generator)
                layer.momentum = 1.0
            elif isinstance(layer, nn.GroupNorm):
                layer.weight.uniform_(0.5, 1.5, generator=generator)
                layer.bias.normal_(0, 0.2, generator=generator)
            elif isinstance(layer, nn.LSTM):
                for weight in layer.parameters():
                    weight.normal_(0, layer.hidden_size**-0.5, generator=generator)
        if norms := [layer for layer in network.eval().modules() if isinstance(layer, nn.BatchNorm2d)]:
            nn.ModuleList(norms).train()
            network(torch.randn(CALIBRATION_SHAPE, generator=generator))
    return network.eval()
