"""SigLIP-base, inflated, as a timm video classifier."""

import timm
import torch

import moonvit3d.timm_models  # noqa: F401 (registers the models)

model = timm.create_model("moonvit3d_base_siglip", pretrained=True, num_classes=10).eval()
clips = torch.rand(2, 3, 8, 64, 96) * 2 - 1  # (B, C, T, H, W), normalised
with torch.no_grad():
    print("features", tuple(model.forward_features(clips).shape))
    print("logits", tuple(model(clips).shape))
