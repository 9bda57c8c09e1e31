"""Classify an image with the pretrained microsoft/resnet-50: `python classify.py [IMAGE]`. It needs `transformers`."""

import sys

import numpy as np
import torch
from matplotlib import cbook
from PIL import Image, ImageOps
from transformers import ResNetForImageClassification

import convforge as cf

SAMPLE = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)  # it comes with Matplotlib


def pretrained():
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()


def read(path):
    """The middle of the picture, scaled as the model was trained. It is channels-last already."""
    image = ImageOps.fit(ImageOps.exif_transpose(Image.open(path)).convert("RGB"), (256, 256)).crop((16, 16, 240, 240))
    pixels = (np.asarray(image) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(pixels[None], dtype=torch.float32).permute(0, 3, 1, 2)


def describe(model, logits):
    best = logits[0].softmax(0).topk(3)
    return "\n".join(f"{share:.1%} {model.config.id2label[int(i)]}" for share, i in zip(*best, strict=True))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = pretrained().to(device)
    cf.enable()  # or torch.compile(model, backend="convforge")
    with torch.no_grad():
        print(describe(model, model(read(sys.argv[1] if sys.argv[1:] else SAMPLE).to(device)).logits))
