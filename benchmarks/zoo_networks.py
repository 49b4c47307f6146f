"""The zoo's networks in PyTorch, with seeded weights.

Each has the widths and head sizes of a published model, but fewer of its repeated layers, and a small vocabulary.
"""

import torch
from torch import nn
from torch.nn.utils import parametrize

from benchmarks.networks import CLASSES, Denoiser, Fields, LatentDecoder, transformers, with_seeded_weights
from benchmarks.zoo_cases import VOCABULARY


def regnet_y():
    """RegNetY-3.2GF: groups of 24 channels."""
    config = transformers.RegNetConfig(
        depths=[2, 2, 2, 1], hidden_sizes=[72, 216, 576, 1512], groups_width=24, layer_type="y", num_labels=CLASSES
    )
    return seeded(transformers.RegNetForImageClassification, config)


def mobilevit():
    """MobileViT-S: heads of 36, 48 and 60."""
    network = seeded(transformers.MobileViTForImageClassification, transformers.MobileViTConfig(num_labels=CLASSES))
    for stage in network.mobilevit.encoder.layer[2:]:
        del stage.transformer.layer[2:]
    return network


def bit():
    """BiT-M R50: a ResNet with group norm."""
    config = transformers.BitConfig(depths=[2, 2, 2, 1], num_labels=CLASSES)
    network = seeded(transformers.BitForImageClassification, config)
    # A deployed model does not standardise its weights at each call.
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.__class__ = nn.Conv2d
    return network


def pvt():
    """PVT-Tiny: attention to keys that a strided convolution has thinned out."""
    config = transformers.PvtConfig(depths=[1, 1, 1, 1], num_labels=CLASSES)
    return seeded(transformers.PvtForImageClassification, config)


def segformer():
    """SegFormer-B0: its head resizes four levels into a concatenation."""
    config = transformers.SegformerConfig(depths=[1, 1, 1, 1], num_labels=150)
    return seeded(transformers.SegformerForSemanticSegmentation, config)


def swin():
    """Swin-T: attention in windows, every other time shifted."""
    config = transformers.SwinConfig(depths=[2, 2, 2, 1], num_labels=CLASSES)
    return seeded(transformers.SwinForImageClassification, config)


def efficientnet():
    """EfficientNet-B0."""
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0,
        depth_coefficient=1.0,
        image_size=224,
        hidden_dim=1280,
        num_block_repeats=[1, 2, 2, 2, 2, 2, 1],
        num_labels=CLASSES,
    )
    network = seeded(transformers.EfficientNetForImageClassification, config)
    network.efficientnet.pooler = nn.AdaptiveAvgPool2d(1).eval()  # OpenVINO refuses a window larger than the image.
    return network


def convnext_v2():
    """ConvNeXt V2-N, with global response norm."""
    config = transformers.ConvNextV2Config(hidden_sizes=[80, 160, 320, 640], depths=[1, 1, 2, 1], num_labels=CLASSES)
    return seeded(transformers.ConvNextV2ForImageClassification, config)


def poolformer():
    """PoolFormer-S12."""
    config = transformers.PoolFormerConfig(depths=[1, 1, 3, 1], num_labels=CLASSES)
    return seeded(transformers.PoolFormerForImageClassification, config)


def levit():
    """LeViT-256: keys of 32 and values of 64, with hard swish."""
    config = transformers.LevitConfig(
        hidden_sizes=[256, 384, 512],
        num_attention_heads=[4, 6, 8],
        key_dim=[32, 32, 32],
        depths=[2, 2, 2],
        num_labels=CLASSES,
    )
    return seeded(transformers.LevitForImageClassification, config)


def yolos():
    """YOLOS-Tiny: a ViT over 1,024 patches and 100 queries."""
    config = transformers.YolosConfig(
        hidden_size=192,
        num_attention_heads=3,
        intermediate_size=768,
        num_hidden_layers=3,
        image_size=[512, 512],
        use_mid_position_embeddings=False,
        num_labels=91,
    )
    return _detector(transformers.YolosForObjectDetection, config)


def rt_detr():
    """RT-DETR-R18: it picks the best 300 places, and its deformable attention samples a grid."""
    backbone = transformers.RTDetrResNetConfig(
        layer_type="basic", depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512], out_indices=[2, 3, 4]
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=1,
        freeze_backbone_batch_norms=False,
        num_labels=80,
    )
    return OverQueries(_detector(transformers.RTDetrForObjectDetection, config)).eval()


class OverQueries(nn.Sequential):
    """The largest of each result. Queries that are sorted by nearly equal scores have another order in each engine."""

    def forward(self, pixel_values):
        return tuple(x.amax(1) for x in super().forward(pixel_values))


def conditional_detr():
    """Conditional DETR on a ResNet-50."""
    backbone = transformers.ResNetConfig(depths=[1, 1, 1, 1], out_features=["stage4"])
    config = transformers.ConditionalDetrConfig(
        backbone_config=backbone, encoder_layers=2, decoder_layers=2, num_labels=91
    )
    return _detector(transformers.ConditionalDetrForObjectDetection, config)


def _detector(kind, config):
    return Fields(seeded(kind, config), "logits", "pred_boxes").eval()


def wav2vec2():
    """Wav2vec 2.0 Base: strided convolutions of the waveform, and one of 128 taps in 16 groups."""
    return seeded(transformers.Wav2Vec2ForCTC, transformers.Wav2Vec2Config(num_hidden_layers=2))


def hifigan():
    """SpeechT5's HiFi-GAN: transposed and dilated convolutions in one dimension."""
    config = transformers.SpeechT5HifiGanConfig(resblock_kernel_sizes=[3, 7], resblock_dilation_sizes=[[1, 3], [1, 5]])
    return seeded(transformers.SpeechT5HifiGan, config)


def conformer():
    """The conformer of w2v-BERT 2.0, on filter banks."""
    config = transformers.Wav2Vec2BertConfig(num_hidden_layers=1, vocab_size=32)
    return seeded(transformers.Wav2Vec2BertForCTC, config)


def encodec():
    """EnCodec's encoder at 24 kHz: causal convolutions, then two LSTM layers."""
    network = seeded(lambda: transformers.EncodecModel(transformers.EncodecConfig()).encoder)
    # It works out its padding from tensors, which cannot be exported. The strides divide the length, so none is extra.
    for layer in network.modules():
        if hasattr(layer, "padding_total"):
            layer.padding_total = int(layer._buffers.pop("padding_total"))
            layer._get_extra_padding_for_conv1d = lambda _: 0
    return network


def deberta():
    """DeBERTa-v3-small: attention gathers scores by relative position."""
    config = transformers.DebertaV2Config(
        vocab_size=VOCABULARY,
        hidden_size=768,
        num_attention_heads=12,
        intermediate_size=3072,
        num_hidden_layers=2,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )
    return seeded(transformers.DebertaV2Model, config)


def gpt2():
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_layer=2, use_cache=False)
    return seeded(transformers.GPT2LMHeadModel, config)


def llama():
    """SmolLM2-135M: rotary positions, three queries to a key, and a gated feed-forward layer."""
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        num_attention_heads=9,
        num_key_value_heads=3,
        intermediate_size=1536,
        num_hidden_layers=3,
        use_cache=False,
    )
    return seeded(transformers.LlamaForCausalLM, config)


def clip_text():
    """The text tower of CLIP ViT-B/32."""
    config = transformers.CLIPTextConfig(vocab_size=VOCABULARY, num_hidden_layers=3, eos_token_id=2)
    return seeded(transformers.CLIPTextModelWithProjection, config)


def mobilebert():
    config = transformers.MobileBertConfig(vocab_size=VOCABULARY, num_hidden_layers=4)
    return seeded(transformers.MobileBertModel, config)


def flan_t5():
    """The encoder of Flan-T5-small."""
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_ff=1024, num_heads=6, num_layers=3, feed_forward_proj="gated-gelu"
    )
    network = seeded(transformers.T5EncoderModel, config)
    # T5 does not scale its scores, but has small queries. With large ones each softmax would pick a single key.
    for block in network.encoder.block:
        block.layer[0].SelfAttention.q.weight.data *= config.d_kv**-0.5
    return network


def upscaler():
    return seeded(Upscaler)


class Upscaler(nn.Module):
    """SRResNet with instance norm. Two pixel shuffles enlarge an image four times."""

    def __init__(self, width=64, blocks=3):
        super().__init__()

        def normed():
            return nn.Conv2d(width, width, 3, padding=1), nn.InstanceNorm2d(width, affine=True)

        def doubling():
            return nn.Conv2d(width, 4 * width, 3, padding=1), nn.PixelShuffle(2), nn.PReLU()

        self.stem = nn.Sequential(nn.Conv2d(3, width, 9, padding=4), nn.PReLU())
        self.blocks = nn.ModuleList(nn.Sequential(*normed(), nn.PReLU(), *normed()) for _ in range(blocks))
        self.head = nn.Sequential(*doubling(), *doubling(), nn.Conv2d(width, 3, 3, padding=1), nn.Tanh())

    def forward(self, pixel_values):
        x = first = self.stem(pixel_values)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x + first)


def sd_unet():
    """The first level of Stable Diffusion 1.5's denoiser: 320 channels in heads of 40."""
    import diffusers

    network = seeded(
        diffusers.UNet2DConditionModel,
        block_out_channels=(320, 320),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=256,
    )
    return Denoiser(network).eval()


def sd_decoder():
    """The last two levels of Stable Diffusion's VAE decoder."""
    import diffusers

    network = seeded(
        diffusers.AutoencoderKL,
        block_out_channels=(128, 256),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
    )
    return LatentDecoder(network).eval()


def dit():
    """DiT-XL/2: heads of 72, and norms that the timestep and the class modulate."""
    import diffusers

    return seeded(diffusers.DiTTransformer2DModel, num_layers=1, out_channels=8)


def seeded(make, *arguments, **options):
    """The network that `make` builds, with no parameter left a constant that would hide a layer or fold away."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = make(*arguments, **options)
        for layer in list(network.modules()):
            if parametrize.is_parametrized(layer, "weight"):
                parametrize.remove_parametrizations(layer, "weight")
            if isinstance(layer, nn.Conv1d):
                layer.weight.normal_(0, layer.weight[0].numel() ** -0.5)
            elif isinstance(layer, nn.ConvTranspose1d):
                layer.weight.normal_(0, (layer.weight[:, 0].numel() / layer.stride[0]) ** -0.5)
            elif isinstance(layer, nn.BatchNorm1d):
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 1.0)
        for weight in network.parameters():
            if not weight.any():
                weight.normal_(0, 0.1)
            elif weight.numel() > 1 and weight.min() == weight.max():
                weight.uniform_(0.5, 1.0)
        return with_seeded_weights(network)
