"""Joins SigLIP's tower to a small language model, and prepares a prompt that mixes text and video.

The new projector is random, and says so. `moonvit3d train` trains it.
"""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from moonvit3d import Encoder, Sampling
from moonvit3d.vlm import VideoLM

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
encoder = Encoder.from_pretrained("google/siglip-base-patch16-224")
language_model = AutoModelForCausalLM.from_pretrained(name, dtype=encoder.model.dtype).to(encoder.model.device)
vlm = VideoLM.attach(encoder, language_model, AutoTokenizer.from_pretrained(name))

content = [
    {"type": "text", "text": "Watch this. "},
    {"type": "video", "path": Path(__file__).with_name("sample.mp4")},
    {"type": "text", "text": "What happens?"},
]
inputs = vlm.prepare([{"role": "user", "content": content}], sampling=Sampling(num_frames=4))
print("logits", tuple(vlm.language_model(**inputs).logits.shape))
