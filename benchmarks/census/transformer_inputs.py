"""The inputs that transformers have in common, and the layouts that several of them share."""

import torch
from torch import Tensor

from benchmarks.census.tiny import Arguments
from benchmarks.census.transformer_sizes import (
    BATCH,
    CHANNELS,
    HEAD_WIDTH,
    IMAGE_GRID,
    TEXT_TOKENS,
    TOKENS,
    VIDEO_GRID,
    WIDTH,
)

_FRAMES, _ROWS, _COLUMNS = VIDEO_GRID

# Shapes of one sample, which each make 63 tokens. Most models cut patches of 2 by 2.
SEQUENCE = (TOKENS, CHANNELS)
PATCHES = (TOKENS, 4 * CHANNELS)
AUDIO = (CHANNELS, TOKENS)
PIXELS = (CHANNELS, *IMAGE_GRID)
IMAGE = (CHANNELS, 2 * IMAGE_GRID[0], 2 * IMAGE_GRID[1])
VOXELS = (CHANNELS, *VIDEO_GRID)
VIDEO = (CHANNELS, _FRAMES, 2 * _ROWS, 2 * _COLUMNS)
FRAMES_FIRST = (_FRAMES, CHANNELS, 2 * _ROWS, 2 * _COLUMNS)
CHANNELS_LAST = (*VIDEO[1:], CHANNELS)


def batch(*shape: int) -> Tensor:
    return torch.randn(BATCH, *shape)


def text(width: int = WIDTH) -> Tensor:
    return batch(TEXT_TOKENS, width)


def text_mask() -> Tensor:
    """The second prompt is padded by two tokens."""
    return torch.arange(TEXT_TOKENS) < torch.tensor([[TEXT_TOKENS], [TEXT_TOKENS - 2]])


def noise_levels() -> Tensor:
    return torch.tensor([0.3, 0.8])


def positions(*grid: int) -> Tensor:
    """`[tokens, axes]`: the coordinates of each cell of a grid."""
    return torch.cartesian_prod(*map(torch.arange, grid))


def text_then_image_positions() -> Tensor:
    return torch.cat([torch.zeros(TEXT_TOKENS, 3, dtype=torch.long), positions(1, *IMAGE_GRID)])


def rotation(tokens: int = TOKENS, width: int = HEAD_WIDTH) -> tuple[Tensor, Tensor]:
    """Cosines and sines that turn adjacent pairs."""
    angles = torch.randn(tokens, width // 2).repeat_interleave(2, dim=1)
    return angles.cos(), angles.sin()


def usual_inputs(sample: tuple[int, ...]) -> Arguments:
    """A value for each argument that means the same in most models that have it."""
    image_size = torch.tensor([IMAGE[1:]] * BATCH, dtype=torch.float32)
    return {
        "hidden_states": batch(*sample),
        "controlnet_cond": batch(*sample),
        "encoder_hidden_states": text(),
        "encoder_attention_mask": text_mask(),
        "encoder_hidden_states_mask": text_mask(),
        "pooled_projections": batch(WIDTH),
        "timestep": noise_levels(),
        "img_ids": positions(1, *IMAGE_GRID).float(),
        "txt_ids": torch.zeros(TEXT_TOKENS, 3),
        "img_shapes": [[(1, *IMAGE_GRID)]] * BATCH,
        "original_size": image_size,
        "target_size": image_size,
        "crop_coords": torch.zeros(BATCH, 2),
        "num_frames": _FRAMES,
        "height": _ROWS,
        "width": _COLUMNS,
    }


def second_text() -> Arguments:
    return {"encoder_hidden_states_2": text(), "encoder_attention_mask_2": text_mask()}


def joint_mask() -> Tensor:
    """The text's mask, followed by the image's tokens."""
    return torch.cat([text_mask(), torch.ones(BATCH, TOKENS, dtype=torch.bool)], dim=1)


def four_axis_ids() -> Arguments:
    return {
        "img_ids": positions(1, *IMAGE_GRID, 1).float(),
        "txt_ids": positions(1, 1, 1, TEXT_TOKENS).float(),
    }


def ideogram_inputs() -> Arguments:
    """One packed sequence, in which `indicator` tells the text from the image."""
    from diffusers.models.transformers import transformer_ideogram4 as ideogram

    length = TEXT_TOKENS + TOKENS
    roles = [ideogram.LLM_TOKEN_INDICATOR] * TEXT_TOKENS
    roles += [ideogram.OUTPUT_IMAGE_INDICATOR] * TOKENS
    return {
        "hidden_states": batch(length, CHANNELS),
        "encoder_hidden_states": batch(length, WIDTH),
        "position_ids": text_then_image_positions().repeat(BATCH, 1, 1),
        "segment_ids": joint_mask().long(),
        "indicator": torch.tensor([roles] * BATCH),
    }


def minimax_inputs(visual: str, audio_tokens: int) -> Arguments:
    """One packed sequence of text, audio and `visual` rows, each placed by its indices."""
    counts = [TEXT_TOKENS, audio_tokens, TOKENS]
    tags = torch.tensor([1, 2, 0]).repeat_interleave(torch.tensor(counts))
    text_rows, audio_rows, visual_rows = torch.arange(len(tags)).split(counts)
    audio = {"audio_hidden_states": batch(audio_tokens, CHANNELS), "audio_indices": audio_rows}
    return {
        "timestep_indices": (tags == 0).long(),
        "token_tags": tags,
        "position_ids": torch.cat([positions(sum(counts[:2]), 1, 1), positions(*VIDEO_GRID)]),
        "text_indices": text_rows,
        f"{visual}_indices": visual_rows,
        **(audio if audio_tokens else {}),
    }


def cosmos3_inputs() -> Arguments:
    """One packed sequence with no batch: the text, then one video."""
    text_rows, video_rows = torch.arange(TEXT_TOKENS + TOKENS).split([TEXT_TOKENS, TOKENS])
    return {
        "input_ids": torch.randint(WIDTH, (TEXT_TOKENS,)),
        "text_indexes": text_rows,
        "position_ids": torch.cat([text_rows.expand(3, -1), positions(*VIDEO_GRID).T + 9], dim=1),
        "und_len": TEXT_TOKENS,
        "sequence_length": TEXT_TOKENS + TOKENS,
        "vision_tokens": [torch.randn(1, *VIDEO)],
        "vision_token_shapes": [VIDEO_GRID],
        "vision_sequence_indexes": video_rows,
        "vision_mse_loss_indexes": video_rows,
        "vision_timesteps": torch.full((TOKENS,), 300.0),
        "vision_noisy_frame_indexes": [torch.arange(_FRAMES)],
    }


def omnigen_inputs() -> Arguments:
    """The text, one token for the time, and the image, under a mask over all pairs."""
    visible = torch.cat([joint_mask(), torch.ones(BATCH, 1, dtype=torch.bool)], dim=1)
    length = visible.shape[1]
    return {
        "input_ids": torch.randint(1, WIDTH, (BATCH, TEXT_TOKENS)),
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": visible[:, None].repeat(1, length, 1).float(),
        "position_ids": torch.arange(length).repeat(BATCH, 1),
    }


def allegro_rotation() -> Arguments:
    """A table for each axis, and each token's row in it."""
    tables = tuple(rotation(length, width=4) for length in VIDEO_GRID)
    rows = tuple(axis.view(1, 1, -1) for axis in positions(*VIDEO_GRID).T)
    return {"image_rotary_emb": (tables, tuple(axis[0] for axis in rows))}


def framepack_history() -> Arguments:
    """Earlier frames at three resolutions, which add 42, 8 and 2 tokens."""
    inputs = {"image_embeds": batch(2, WIDTH), "indices_latents": torch.arange(8, 8 + _FRAMES)}
    for name, first, frames in ("history_4x", 0, 4), ("history_2x", 4, 2), ("clean", 6, 2):
        inputs[f"latents_{name}"] = batch(CHANNELS, frames, *VIDEO[2:])
        inputs[f"indices_latents_{name}"] = torch.arange(first, first + frames)
    return inputs
