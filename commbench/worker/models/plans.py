"""The tensor- and pipeline-parallel plans that a Hugging Face decoder's config carries."""

import re
from typing import Any

from torch import nn

from commbench.core.models import Splitting

# The styles of those plans that PyTorch's own can carry out, and their earlier names.
COLUMNS, GATHERED_COLUMNS = "colwise", "colwise_gather_output"
ROWS, SPLITTING_ROWS = "rowwise", "rowwise_split_input"
EMBEDDING, PER_HEAD = "embedding_rowwise", "replicated_with_grad_allreduce"
_STYLES = {COLUMNS, GATHERED_COLUMNS, ROWS, SPLITTING_ROWS, EMBEDDING, PER_HEAD}
_RENAMED = {"colwise_rep": GATHERED_COLUMNS, "rowwise_rep": SPLITTING_ROWS}


def tensor_plan(model: Any) -> dict[str, str]:
    """The style of each module that the plan splits, by its name in `model`."""
    prefix = model.base_model_prefix
    plan = {f"{prefix}.{key}": way for key, way in (model.config.base_model_tp_plan or {}).items()}
    plan |= type(model)._tp_plan or {}
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    patterns = {name: re.sub(r"\.[0-9]+(?=\.)", ".*", name) for name in names}
    return {
        name: _RENAMED.get(plan[key], plan[key]) for name, key in patterns.items() if key in plan
    }


def pipeline_plan(model: Any) -> tuple[list[str], str, list[str]]:
    """The base model's children: those before the layers, the layers, and those after them."""
    names = list(model.config.base_model_pp_plan or ())
    children = (getattr(model.base_model, name, None) for name in names)
    place = [isinstance(child, nn.ModuleList) for child in children].index(True)
    return names[:place], names[place], names[place + 1 :]


def splitting_of(model: Any) -> Splitting:
    kind, config = type(model).__name__, getattr(model, "config", None)
    if not kind.endswith("ForCausalLM") or not getattr(config, "base_model_pp_plan", None):
        reason = f"{kind} is no decoder whose config has tensor- and pipeline-parallel plans"
        return Splitting(obstacle=reason)
    assert config
    problem = None if config.base_model_tp_plan else "its config has no tensor-parallel plan"
    if unknown := sorted(set(tensor_plan(model).values()) - _STYLES):
        problem = f"its plan has the style {unknown[0]}, which PyTorch's own API lacks"
    heads = config.num_attention_heads
    divided = {
        "the number of heads": heads,
        "the number of key-value heads": getattr(config, "num_key_value_heads", None) or heads,
    }
    return Splitting(tp_obstacle=problem, tp_divides=divided, vocabulary=config.vocab_size)
