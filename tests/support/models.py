"""Small models of awkward shapes, which tests name as `tests.support.models:NAME`."""

import timm
import torch
import torchvision
from torch import nn

TINY_VIT = {"embed_dim": 24, "depth": 1, "num_heads": 2}


def distilled(num_classes, size=32):
    return timm.create_model("deit_tiny_distilled_patch16_224", num_classes=num_classes, img_size=size, **TINY_VIT)


def tiny_vit(num_classes, size=32, **options):
    return timm.create_model("vit_tiny_patch16_224", num_classes=num_classes, img_size=size, **TINY_VIT, **options)


def dropping_vit(num_classes, size=32):
    return tiny_vit(num_classes, size, attn_drop_rate=0.1)


def torchvision_vit(num_classes, size=32):
    return torchvision.models.VisionTransformer(size, 16, 1, 2, 24, 24, num_classes=num_classes)


def swin(num_classes, size=32):
    shape = {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1)}
    return timm.create_model("swin_tiny_patch4_window7_224", num_classes=num_classes, img_size=size, **shape)


def googlenet(num_classes):
    return torchvision.models.googlenet(num_classes=num_classes, init_weights=False)


def convolutional(num_classes, channels=3):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, num_classes))


def grey(num_classes):
    return convolutional(num_classes, channels=1)


def as_wide_as_its_head(num_classes):
    hidden = nn.Linear(192, num_classes), nn.ReLU(inplace=True)
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(num_classes, num_classes))


def tied(num_classes):
    twice = nn.Linear(12, 12)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 12), twice, nn.Tanh(), twice, nn.Linear(12, num_classes))


def normed_head(num_classes):
    head = nn.utils.parametrizations.weight_norm(nn.Linear(12, num_classes))
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 12), head)


class GreyPerceptron(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.head = nn.Linear(64, 12), nn.Linear(12, num_classes)

    def forward(self, images):
        return self.head(self.body(images.reshape(-1, 64)).relu())


class Auxiliary(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.aux, self.head = nn.Linear(192, 12), nn.Linear(12, num_classes), nn.Linear(12, num_classes)

    def forward(self, images):
        features = torch.tanh(self.body(images.flatten(1)))
        return self.result(self.head(features), features)

    def result(self, logits, features):
        return {"out": logits, "aux": self.aux(features)} if self.training else logits


class AuxiliaryFirst(Auxiliary):
    def result(self, logits, features):
        return (self.aux(features), logits) if self.training else logits


class AlwaysBoth(Auxiliary):
    def result(self, logits, features):
        return logits, self.aux(features)


class WithFeatures(Auxiliary):
    def result(self, logits, features):
        return features, logits
