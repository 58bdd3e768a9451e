"""From a tower and a language model to a VLM that answers. Three frames show the way; a useful model needs far more."""

import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from moonvit3d import Encoder, Sampling, read_frames
from moonvit3d.vlm import VideoLM

set_seed(0)
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
encoder = Encoder.from_pretrained("google/siglip2-base-patch16-224")
language_model = AutoModelForCausalLM.from_pretrained(name, dtype=encoder.model.dtype).to(encoder.model.device)
vlm = VideoLM.attach(encoder, language_model, AutoTokenizer.from_pretrained(name))

video, small, question = Path(__file__).with_name("sample.mp4"), Sampling(max_patches=24), "What is this?"
dataset = [
    {
        "messages": [
            {"role": "system", "content": "Answer briefly."},
            {"role": "user", "content": [{"type": "image", "image": frame.pixels}, {"type": "text", "text": question}]},
            {"role": "assistant", "content": answer},
        ]
    }
    for frame, answer in zip(read_frames(video, Sampling(fps=0.5)), ["A cat.", "Coffee.", "A rocket."], strict=True)
]

model, processor = vlm.model, vlm.processor
processor.sampling = small
model.requires_grad_(False).vision.projector.requires_grad_(True)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder, max_steps=30, learning_rate=5e-4, remove_unused_columns=False, save_strategy="no", report_to="none"
    )
    Trainer(model, arguments, processor.collate, dataset).train()
model.eval()

for frame in read_frames(video, Sampling(fps=0.5, start_seconds=1)):  # frames that it has not seen
    asked = {"role": "user", "content": [{"type": "image", "image": frame.pixels}, {"type": "text", "text": question}]}
    answer = vlm.chat([dataset[0]["messages"][0], asked], sampling=small, max_new_tokens=8)
    print(f"At {frame.seconds:g} s: {answer}")
