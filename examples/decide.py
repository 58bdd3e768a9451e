"""Two closed questions about the first scene of the sample video, answered without generating."""

from pathlib import Path

from moonvit3d import Sampling
from moonvit3d.vlm import Choice, VideoLM, YesNo

vlm = VideoLM.from_pretrained("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
questions = [
    YesNo("Is there a cat?"),
    Choice("What does the video show?", ["coffee", "cat", "rocket"]),
]
decisions = vlm.decide(Path(__file__).with_name("sample.mp4"), questions, sampling=Sampling(end_seconds=2))
for question, decision in zip(questions, decisions, strict=True):
    print(question.text, decision)
