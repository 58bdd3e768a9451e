"""The retrieval objective: SigLIP's sigmoid loss between clips and the texts of a frozen text encoder."""

import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moonvit3d.checkpoints import TextEncoderFiles, open_checkpoint
from moonvit3d.errors import MediaError
from moonvit3d.evaluation import DEFAULT_TEMPLATE, Accuracy, score_vectors
from moonvit3d.inference.text_encoder import TextEncoder
from moonvit3d.media import open_media
from moonvit3d.model import MoonViT3D
from moonvit3d.model.heads import Projector
from moonvit3d.model.loading import resolve_dtype
from moonvit3d.preprocess import plan_input
from moonvit3d.preprocess.packing import PackInput
from moonvit3d.sampling import Sampling, record_training, resolve_sampling
from moonvit3d.training.checkpoint import RunIdentity, identify_run, settle_sampling, weights_digest
from moonvit3d.training.data import Sample, check_lines, read_pairs, write_split
from moonvit3d.training.options import Options
from moonvit3d.training.ranks import Ranks
from moonvit3d.training.stages import CachedStage, Encoded, LiveStage

SPLIT_FILE = "moonvit3d-split.csv"
_TEXTS_PER_CHUNK = 256


class RetrievalObjective:
    """Trains the vectors to find their texts. SigLIP's logit scale and bias stay frozen, like its text encoder."""

    def __init__(self, options: Options, device: torch.device, resumed: RunIdentity | None) -> None:
        pairs = read_pairs(options.data, options.held_out)
        if options.template is not None and pairs.kind != "label":
            raise ValueError(f"{options.data}: has whole texts, and --template is only for a label column. Drop it.")
        self._options, self._pairs, self.examples, self._ranks = options, pairs, pairs.training, Ranks()
        text_files = _text_encoder_files(options)
        self._scale, self._bias = text_files.scale_and_bias()
        self._model = model = MoonViT3D.from_pretrained(options.model, device=device, dtype=torch.float32)
        fingerprint, model.text_encoder_files = model.identity.fingerprint, text_files

        self._sampling = resolve_sampling(settle_sampling(options, model, resumed), model.config)
        self._record_training()

        examples, dtype = pairs.training + pairs.held_out, resolve_dtype(options.dtype, device)
        self._text_index = {text: index for index, text in enumerate(dict.fromkeys(each.text for each in examples))}
        self._text_vectors = self._encode_texts(TextEncoder(text_files, device, dtype))
        self._matches = {(example.path, example.text) for example in pairs.training}
        self._add_head(is_aligned=not options.text_model)
        if options.train == "tower":
            self._drop_projector()
        self.stage = (LiveStage if options.train == "tower" else CachedStage)(model, "vectors", dtype, options)

        lines = [[self._prompt(example.text), example.path.name] for example in pairs.training]
        media, frozen = [example.path for example in pairs.training], weights_digest(text_files.tensors().values())
        self.run = identify_run(options, model.config, fingerprint, lines, media, text_encoder_weights=frozen)

    def inputs(self, sample: Sample) -> list[PackInput]:
        budget = Sampling(max_tokens=self._options.toggle_tokens if sample.is_budgeted else None)
        return [PackInput(self.examples[sample.number].path, budget.over(self._sampling))]

    def compute_gradients(self, samples: list[Sample], encoded: Encoded) -> tuple[float, list[bool]]:
        """Scores each clip against every different text of the global batch. It is right if a match ranks first."""
        clips, examples = encoded.values, [self.examples[sample.number] for sample in samples]
        texts = list(dict.fromkeys(example.text for example in examples))
        logits = self._scale * clips @ self._vectors_of(texts).to(clips.device).T + self._bias  # (own clips, texts)
        rows = [[(example.path, text) in self._matches for text in texts] for example in self._ranks.share(examples)]
        is_match = torch.tensor(rows, dtype=torch.bool, device=clips.device).view_as(logits)

        loss = -F.logsigmoid(torch.where(is_match, logits, -logits)).sum() / len(samples)
        (loss * self._ranks.world_size).backward()  # gradients are averaged over the ranks
        return loss.item(), is_match.gather(1, logits.argmax(1, keepdim=True))[:, 0].tolist()

    @torch.no_grad()
    def score_held_out(self) -> dict[str, Accuracy]:
        """As `evaluate` scores them."""
        kind, training, examples = self._pairs
        if not examples:
            return {}
        if 2 * len(self._text_index) <= len({example.path for example in training + examples}):
            kind = "label"  # texts that repeat are classes, for which recall would be high if any one clip ranked well
        clips, size = list(dict.fromkeys(example.path for example in examples)), self._options.batch_size
        inputs = [[PackInput(clip, self._sampling)] for clip in clips]
        batches = self.stage.encode(inputs[first : first + size] for first in range(0, len(inputs), size))
        vectors = torch.tensor([row for each in batches for row in self._ranks.join_shares(each.values.tolist())])

        # Every class competes, even one that no held-out clip has.
        texts = list(self._text_index if kind == "label" else dict.fromkeys(example.text for example in examples))
        clip_rows, text_rows = ({each: row for row, each in enumerate(items)} for items in (clips, texts))
        matches = [(clip_rows[example.path], text_rows[example.text]) for example in examples]
        return score_vectors(kind, vectors, self._vectors_of(texts), matches)

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)
        if self._pairs.held_out:
            write_split(self._pairs, folder / SPLIT_FILE)

    def _vectors_of(self, texts: list[str]) -> Tensor:
        return self._text_vectors[[self._text_index[text] for text in texts]]

    def _drop_projector(self) -> None:
        """This loss does not train the projector, so it would no longer fit the tower."""
        model = self._model
        if model.config.projector != "none":
            if self._ranks.rank == 0:
                warnings.warn("The result has no projector, which would not fit the trained tower.", stacklevel=1)
            model.config = replace(model.config, projector="none")
            model.projector = Projector(model.config)

    def _prompt(self, text: str) -> str:
        return (self._model.config.text_template or "{}").replace("{}", text)

    def _encode_texts(self, encoder: TextEncoder) -> Tensor:
        """The ranks share the work, in chunks that do not depend on the number of ranks."""
        prompts = list(map(self._prompt, self._text_index))
        chunks = [prompts[first : first + _TEXTS_PER_CHUNK] for first in range(0, len(prompts), _TEXTS_PER_CHUNK)]
        return torch.cat(self._ranks.join_shares(map(encoder, self._ranks.share(chunks))))

    def _record_training(self) -> None:
        """Checks every clip's plan, and puts the sampling and the template into the model's config."""
        options, model, sampling = self._options, self._model, self._sampling

        def group_frames(_line: int, path: Path) -> int:
            with open_media(path) as source:
                grids = plan_input(source, model.config, sampling).grids()
                if (budget := options.toggle_tokens) and path in trained:
                    try:
                        plan_input(source, model.config, replace(sampling, max_tokens=budget))
                    except MediaError as error:
                        raise MediaError(str(error).replace("max_tokens=", "--toggle-tokens ")) from error
            return max(frames for frames, _, _ in grids)

        trained, held_out = ({each.path: each.line for each in examples} for examples in self._pairs[1:])
        frames = check_lines(options.data, ((line, path) for path, line in (trained | held_out).items()), group_frames)
        config = record_training(model.config, sampling, saw_groups=max(frames[: len(trained)]) > 1)
        template = options.template or config.text_template or DEFAULT_TEMPLATE
        model.config = replace(config, text_template=template if self._pairs.kind == "label" else None)

    def _add_head(self, is_aligned: bool) -> None:
        """A new head ignores motion, and leaves the vectors as they are if they match the text encoder already."""
        model, hidden, width = self._model, self._model.config.hidden_size, self._text_vectors.shape[1]
        if is_aligned and model.vector_head.projection is not None:
            return
        appearance = torch.eye(width, hidden)
        if not is_aligned:  # every rank draws the same
            nn.init.orthogonal_(appearance, generator=torch.Generator().manual_seed(self._options.seed))
        projection = nn.Linear(2 * hidden, width, bias=False, device="meta")
        projection.weight = nn.Parameter(F.pad(appearance, (0, hidden)).to(model.device))
        model.vector_head.projection, model.config = projection, replace(model.config, vector_head_size=width)


def _text_encoder_files(options: Options) -> TextEncoderFiles:
    """Reads only configs, so that a wrong choice is refused before any weights are fetched."""
    source, text_model = options.model, options.text_model
    own = open_checkpoint(source).text_encoder_files
    if own and text_model:
        raise ValueError(f"{source}: has a text encoder of its own. Leave out --text-model.")
    files = open_checkpoint(text_model).text_encoder_files if text_model else own
    if files is None:
        raise ValueError(
            f"{text_model or source}: has no text encoder. Set --text-model to a SigLIP model, such as "
            "google/siglip2-base-patch16-224."
        )
    return files
