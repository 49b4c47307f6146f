"""The zoo's models and their inputs. `zoo_networks` builds them."""

from functools import partial

import numpy as np

from benchmarks.models import Case, images, latents, mosaics, noisy_latents, prompts, sentences

VOCABULARY = 4096


def signal(name, *shape):
    return lambda rng, batch: {name: rng.standard_normal((batch, *shape), dtype=np.float32)}


def labelled_latents(rng, batch):
    timestep, label = rng.integers(1000, size=(2, batch))
    return {"hidden_states": latents(rng, batch, size=32)["latents"], "timestep": timestep, "class_labels": label}


case = partial(Case, module="zoo_networks")
words = partial(prompts, tokens=128, vocabulary=VOCABULARY)
padded_words = partial(sentences, typed=False, vocabulary=VOCABULARY)

PROFILED = (
    case("regnet_y", images),
    case("mobilevit", partial(images, size=256)),
    case("bit", images),
    case("pvt", images),
    case("segformer", partial(images, size=320)),
    case("swin", images),
    case("efficientnet", images),
    case("yolos", partial(images, size=512)),
    case("rt_detr", partial(images, size=256)),
    case("wav2vec2", signal("input_values", 16000)),
    case("hifigan", signal("spectrogram", 64, 80)),
    case("deberta", padded_words),
    case("gpt2", words),
    case("llama", words),
    case("clip_text", partial(words, tokens=77)),
    case("upscaler", partial(images, size=64)),
    case("sd_unet", partial(noisy_latents, size=16)),
    case("sd_decoder", latents),
)
# Nobody profiles these, so that they show whether what was gained on the others holds for a model that is new.
HELD_OUT = (
    case("convnext_v2", images),
    case("poolformer", images),
    case("levit", images),
    case("conditional_detr", mosaics),
    case("conformer", signal("input_features", 150, 160)),
    case("encodec", signal("hidden_states", 1, 24000)),
    case("mobilebert", padded_words),
    case("flan_t5", padded_words),
    case("dit", labelled_latents),
)
SETS = {"profiled": PROFILED, "held-out": HELD_OUT, "all": (*PROFILED, *HELD_OUT)}
