"""Run by torchrun: an attached SigLIP trains under DDP and FSDP, where one rank's batch has no media."""

import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments

from helpers import DATA, SAMPLE, TINY_SIGLIP
from moonvit3d import Encoder
from moonvit3d.vlm import VideoLM

folder, answer = Path(sys.argv[1]), {"role": "assistant", "content": "A cat."}
contents = ([{"type": "video", "path": str(SAMPLE), "num_frames": 4}], "Two and two?")
rows = [{"messages": [{"role": "user", "content": each}, answer]} for each in contents]
old = VideoLM.from_pretrained(DATA / "formats" / "pair-v1")
torch.manual_seed(0)
model = VideoLM.attach(Encoder.from_pretrained(TINY_SIGLIP), old.language_model, old.tokenizer).model
sharded = copy.deepcopy(model)


def check(name, expected):
    dist.barrier()
    saved = VideoLM.from_pretrained(folder / name)
    torch.testing.assert_close(saved.model.state_dict(), expected)
    assert not saved.model.is_untrained and saved.model.vision.tower.positions.time_table().any()
    if dist.get_rank() == 0:
        print("agreed")


options = {"per_device_train_batch_size": 1, "remove_unused_columns": False, "activation_checkpointing": True}
settings = TrainingArguments(folder, max_steps=3, learning_rate=1e-2, use_cpu=True, report_to="none", **options)
trainer = Trainer(model, settings, model.processor.collate, rows)
trainer.train()
assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
check("checkpoint-3", model.state_dict())

# accelerate offers FSDP only on GPUs, so these are the steps that Trainer would take.
mesh = init_device_mesh("cpu", (2,))
for module in (*(each for each in sharded.modules() if type(each).__name__ in sharded._no_split_modules), sharded):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(sharded.parameters(), 1e-2)
for _ in range(2):
    sharded.train()(**sharded.processor.collate([rows[dist.get_rank()]])).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
state = get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True))
sharded.save_pretrained(folder / "fsdp", state_dict=dict(state), is_main_process=dist.get_rank() == 0)
check("fsdp", state)
dist.destroy_process_group()
