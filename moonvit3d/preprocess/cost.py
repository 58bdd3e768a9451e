"""What a group costs, from the config alone."""

from moonvit3d.config import Grid, MoonViT3DConfig

# Patches per batch. A CPU reaches full speed with a small batch, and a larger one only takes memory. A GPU needs many.
_CPU_BATCH_PATCHES = 1024
_GPU_BATCH_PATCHES = 32768


def batch_patches(device_type: str) -> int:
    """How many patches are packed into one batch. A larger group has a batch to itself."""
    return _CPU_BATCH_PATCHES if device_type == "cpu" else _GPU_BATCH_PATCHES


def _attention_width(config: MoonViT3DConfig) -> int:
    return config.num_attention_heads * config.head_size


def _tower_matrix_weights(config: MoonViT3DConfig) -> int:
    per_block = 4 * _attention_width(config) + 2 * config.intermediate_size
    return config.hidden_size * (3 * config.patch_size**2 + config.num_hidden_layers * per_block)


def _projector_matrix_weights(config: MoonViT3DConfig) -> int:
    merged, width = config.merged_size, config.token_size
    hidden = width if config.projector == "joined_norm_mlp" else merged
    return {"none": 0, "linear": merged * width}.get(config.projector, hidden * (merged + width))


def projector_flops(config: MoonViT3DConfig, rows: int, columns: int) -> int:
    return 2 * config.count_tokens(rows, columns) * _projector_matrix_weights(config)


def group_flops(config: MoonViT3DConfig, grid: Grid, frames_apart: bool = False) -> int:
    """The matrix products of the tower and projector, at two operations per multiply-add."""
    t, h, w = grid
    patches = t * h * w
    attention = 4 * patches * (h * w if frames_apart else patches) * _attention_width(config) * config.num_hidden_layers
    return 2 * patches * _tower_matrix_weights(config) + attention + projector_flops(config, h, w)


def weight_elements(config: MoonViT3DConfig) -> int:
    """The parameter count, short of biases and norms (0.1%)."""
    rows, columns = config.position_table_size
    head = 4 * config.hidden_size + 2 * config.intermediate_size if config.vector_pooling == "attention" else 0
    head += 2 * (config.vector_head_size or 0)
    return (
        _tower_matrix_weights(config) + _projector_matrix_weights(config) + (rows * columns + head) * config.hidden_size
    )


def activation_elements(config: MoonViT3DConfig, patches: int) -> int:
    """About the most values alive at once during inference on this many patches."""
    pixels = 2 * 3 * config.patch_size**2
    return patches * (pixels + 5 * config.hidden_size + 5 * _attention_width(config) + config.intermediate_size)
