"""The keywords that reach an attention function, though they are not meant for it.

Models hand their own inputs down through `**kwargs`. Any other tensor may change what attention computes.
"""

from collections.abc import Mapping
from typing import Any

import torch

from maskl._error import unsupported

# fmt: off
_HARMLESS = frozenset({
    "cache_offset", "cache_position", "cross_attention_gate", "cross_attention_mask", "cross_attention_states",
    "cu_seqlens", "cu_window_seqlens", "deepstack_visual_embeds", "feature_attention_mask",
    "full_text_row_masked_out_mask", "grid_thw", "high_res_pixel_values", "inputs_embeds", "labels", "length",
    "level_start_index", "logits_indices", "logits_processor_args", "logits_to_keep", "max_length_k", "max_length_q",
    "max_seqlen", "mm_token_type_ids", "num_items_in_batch", "num_local_patches", "object_queries_position_embeddings",
    "offset_mapping", "per_layer_inputs", "ple_input_ids", "position_embeddings", "prev_topk_indices",
    "reference_points", "rope_deltas", "second_per_grid_ts", "seq_idx", "shift_labels", "spatial_shapes",
    "special_tokens_mask", "t_cond", "timestep_embeds", "token_type_ids", "visual_pos_masks", "window_index",
})
# fmt: on
# What processors give for each kind of input, and the inputs of a model's other half.
_HARMLESS_PREFIXES = ("audio_", "decoder_", "encoder_", "image_", "images_", "input_", "pixel_", "video_")


def _holds_a_tensor(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return any(isinstance(each, torch.Tensor) for each in value)
    return isinstance(value, torch.Tensor)


def check(module: torch.nn.Module, keywords: Mapping[str, Any]) -> None:
    if keywords.get("output_attentions"):
        raise unsupported('output_attentions=True; use attn_implementation="eager" for that')
    for name, value in keywords.items():
        if name not in _HARMLESS and _holds_a_tensor(value) and not name.startswith(_HARMLESS_PREFIXES):
            raise unsupported(
                f"the tensor {name}=, which {type(module).__name__} gives its attention function; leave it out if it "
                'is your own and the model does not need it, or use attn_implementation="eager"'
            )
